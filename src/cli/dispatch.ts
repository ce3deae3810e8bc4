import { type Arguments, isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { loadSettings, SETTING_FLAGS } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import { minorOf, versionBeside } from "../system/version.ts";
import { closest, quote } from "../values/invalid.ts";
import { COMMANDS } from "./commands.ts";
import { untilStopped } from "./stop-signal.ts";

const AGENT_FLAGS = { ...SETTING_FLAGS, once: "switch", write: "switch", output: "value", version: "switch" } as const;

/** kubeadm refuses a kubelet that is much older than itself, and asks before there is a cluster to ask. */
async function kubeadmVersion(system: System): Promise<string> {
  if (system.invokedAs !== "kubelet") return "";
  const command = { argv: ["kubeadm", "version", "--output=short"], maxOutputBytes: 256 };
  return (await system.run(command, AbortSignal.timeout(10_000)).catch(() => undefined))?.stdout ?? "";
}

/** In the kubelet's form, which kubeadm parses. A broken config file does not keep it from answering. */
async function version(args: Arguments, system: System): Promise<number> {
  const settings = await loadSettings(args, system).catch(() => undefined);
  const given = settings?.given.has("kubeletVersion") ? settings.kubeletVersion : undefined;
  system.stdout(`Kubernetes ${given ?? versionBeside(minorOf(await kubeadmVersion(system)))}\n`);
  return 0;
}

function unknownCommand(word: string): ConfigError {
  const meant = closest(word, [...Object.keys(COMMANDS), "--once", "--version"]);
  return new ConfigError(
    quote(word),
    "unknown command",
    meant ? `Did you mean limpet ${meant}?` : "See limpet --help.",
  );
}

/** Where the command's name stands: first, or after flags that every command takes. */
function commandAt(argv: string[]): number {
  const takesValue = (word = ""): boolean =>
    word.startsWith("--") && SETTING_FLAGS[word.slice(2).replaceAll("_", "-")] === "value";
  return argv.findIndex((word, at) => Object.hasOwn(COMMANDS, word) && !takesValue(argv[at - 1]));
}

async function help(argv: string[], name: string | undefined): Promise<string> {
  const command = await COMMANDS[name ?? ""]?.load();
  if (command) return command.HELP;
  const texts = await import("./help.ts");
  if (argv.includes("--once")) return (await import("./once.ts")).HELP;
  return argv.includes("settings") ? texts.settingsHelp() : texts.mainHelp();
}

async function runAgent(args: Arguments, system: System, flagError?: ConfigError): Promise<number> {
  const stop = untilStopped();
  return (await import("../agent/supervisor.ts")).runAgent({
    args,
    flagError,
    system,
    stop,
    wouldWork: async ({ settings, env }, signal) =>
      (await import("../doctor/once.ts")).wouldWork(settings, { ...system, env }, signal),
    finishReset: async (settings) => void (await (await import("../install/reset.ts")).reset(settings, system, false)),
  });
}

function readAgentFlags(argv: string[]): Arguments {
  const args = parseArguments(argv, AGENT_FLAGS);
  refusePositionals(args);
  const stray = ["write", "output"].find((flag) => args.flags.has(flag));
  if (stray && !isOn(args, "once") && !args.flags.has("version"))
    throw new ConfigError(`--${stray}`, "it belongs to --once", "Add --once, or leave it out.");
  return args;
}

/** A mistyped flag in the service's unit is a bad setting like any other, and gives way to the last good ones. */
async function runOnLastGoodFlags(argv: string[], system: System, error: unknown): Promise<number> {
  if (!(error instanceof ConfigError) || argv.some((word) => /^--(once|version)\b/.test(word))) throw error;
  const args = await (await import("../agent/last-good-config.ts")).lastGoodArguments(system);
  if (!args) throw error;
  return runAgent(args, system, error);
}

export async function dispatch(argv: string[], system: System): Promise<number> {
  const at = commandAt(argv);
  if (argv[0] === "help" || argv.includes("--help") || argv.includes("-h")) {
    system.stdout(await help(argv, argv[at]));
    return 0;
  }
  const command = await COMMANDS[argv[at] ?? ""]?.load();
  if (command) return command.run(argv.toSpliced(at, 1), system);
  if (/^[a-z-]+$/i.test(argv[0] ?? "") && !argv[0]?.startsWith("-")) throw unknownCommand(argv[0] ?? "");

  let args: Arguments;
  try {
    args = readAgentFlags(argv);
  } catch (error) {
    return runOnLastGoodFlags(argv, system, error);
  }
  if ((lastUse(args, "version") ?? "false") !== "false") return version(args, system);
  if (isOn(args, "once")) return (await import("./once.ts")).runOnce(args, system);
  return runAgent(args, system);
}
