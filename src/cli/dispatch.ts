import { type Arguments, isOn, parseArguments, refusePositionals } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { loadSettings, SETTING_FLAGS } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import { minorOf, versionBeside } from "../system/version.ts";
import { closest, quote } from "../values/invalid.ts";

type Command = (argv: string[], system: System) => Promise<number>;

/** Each is loaded when it is asked for, so the agent pays no memory for the others. */
const COMMANDS: Record<string, () => Promise<Command>> = {
  join: async () => (await import("./join.ts")).runJoin,
  wait: async () => (await import("./wait.ts")).runWait,
  status: async () => (await import("./status.ts")).runStatus,
  install: async () => (await import("./install.ts")).runInstall,
  gateway: async () => (await import("./gateway.ts")).runGateway,
  upgrade: async () => (await import("./upgrade.ts")).runUpgrade,
  uninstall: async () => (await import("./uninstall.ts")).runUninstall,
};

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

export async function dispatch(argv: string[], system: System): Promise<number> {
  const at = commandAt(argv);
  const command = COMMANDS[argv[at] ?? ""];
  const hasOwnHelp = ["install", "uninstall", "upgrade", "gateway"].includes(argv[at] ?? "");
  if (argv[0] === "help" || (!hasOwnHelp && argv.some((word) => word === "--help" || word === "-h"))) {
    system.stdout((await import("./help.ts")).helpText());
    return 0;
  }
  if (command) return (await command())(argv.toSpliced(at, 1), system);
  if (/^[a-z-]+$/i.test(argv[0] ?? "") && !argv[0]?.startsWith("-")) throw unknownCommand(argv[0] ?? "");

  const args = parseArguments(argv, AGENT_FLAGS);
  refusePositionals(args);
  if (args.flags.has("version")) return version(args, system);
  if (isOn(args, "once")) return (await import("./once.ts")).runOnce(args, system);
  const stray = ["write", "output"].find((flag) => args.flags.has(flag));
  if (stray) throw new ConfigError(`--${stray}`, "it belongs to --once", "Add --once, or leave it out.");
  return (await import("./run.ts")).runAgent(args, system);
}
