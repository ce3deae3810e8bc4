import { type Arguments, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { at, ConfigError, checked, readConfigFile } from "../config/config-error.ts";
import { duration } from "../config/kinds.ts";
import { proxyFromEnvironment } from "../config/proxy-settings.ts";
import { loadSettings, SETTING_FLAGS } from "../config/settings.ts";
import { BOOTSTRAP_TOKEN, type BootstrapToken, parseBootstrapToken, parsePin } from "../identity/discovery.ts";
import { type JoinRequest, join } from "../join/join.ts";
import type { System } from "../system/system.ts";
import { decodeText } from "../values/yaml.ts";
import { untilStopped } from "./stop-signal.ts";

const JOIN_FLAGS = {
  token: "value",
  "token-file": "value",
  "discovery-token-ca-cert-hash": "value",
  "node-name": "value",
  timeout: "value",
} as const;

export const HELP = `Usage: sudo limpet join HOST:PORT --token TOKEN --discovery-token-ca-cert-hash sha256:HEX [settings]

Gets a node certificate, writes the kubeconfig, and stores the settings given (limpet help settings).
The arguments are those that \`kubeadm token create --print-join-command\` prints. It is safe to repeat.

  --token TOKEN, --token-file PATH           The bootstrap token; "-" reads it from standard input
  --discovery-token-ca-cert-hash sha256:HEX  The CA to trust; may be repeated
  --node-name NAME                           The Node's name (that of an earlier join, else the host name)
  --timeout DURATION                         How long to wait for approval (15m)
`;

const MAX_STDIN_BYTES = 4096;
const HOW = "`kubeadm token create --print-join-command` prints it.";

/** One line, so that a token typed at a terminal needs no end-of-file. */
async function readStdinLine(): Promise<string> {
  let bytes = Buffer.alloc(0);
  for await (const chunk of Bun.stdin.stream()) {
    bytes = Buffer.concat([bytes, chunk]);
    if (bytes.length > MAX_STDIN_BYTES || /\S\s*\n/.test(bytes.toString())) break;
  }
  return decodeText(bytes);
}

async function readToken(args: Arguments, system: System): Promise<BootstrapToken> {
  const [inline, file] = [lastUse(args, "token"), lastUse(args, "token-file")];
  if (inline && file) throw new ConfigError("--token", "--token-file is given too", "Keep one of them.");
  if (inline === "-" || file === "-")
    return at("standard input", parseBootstrapToken.bind(null, await readStdinLine()));
  if (inline) return at("--token", () => parseBootstrapToken(inline));
  if (!file)
    throw new ConfigError(
      "--token",
      "it is missing",
      `Give it, or --token-file, or --token - for standard input. ${HOW}`,
    );
  // A token in the wrong place must not be repeated in an error.
  if (BOOTSTRAP_TOKEN.test(file))
    throw new ConfigError("--token-file", "it was given a token", "Use --token for that.");
  const text = decodeText(await readConfigFile(system.disk, "--token-file", file));
  return at(`--token-file ${file}`, () => parseBootstrapToken(text));
}

function parseServer(address: string | undefined): URL {
  const url = URL.parse(address?.includes("://") ? address : `https://${address ?? ""}`);
  if (url?.protocol === "https:" && !url.username && !BOOTSTRAP_TOKEN.test(address ?? "")) return url;
  throw new ConfigError("join", "it needs the API server's address as HOST:PORT", HOW);
}

/** Takes what `kubeadm token create --print-join-command` prints after `kubeadm join`. */
async function readJoinRequest(args: Arguments, system: System): Promise<JoinRequest> {
  refusePositionals(args, 1);
  const server = parseServer(args.positionals[0]);
  const flag = "--discovery-token-ca-cert-hash";
  const hashes = args.flags.get(flag.slice(2))?.flatMap((use) => use.split(",")) ?? [];
  if (hashes.length === 0)
    throw new ConfigError(flag, "it is missing, and without it any server could pose as the cluster", HOW);
  return {
    endpoint: {
      server,
      ca: undefined,
      serverName: undefined,
      insecure: false,
      proxy: proxyFromEnvironment(server, system.env),
    },
    pins: hashes.map((hash) => at(flag, () => parsePin(hash))),
    timeoutMs: checked("--timeout", duration(1000, 7 * 86_400_000).schema, lastUse(args, "timeout") ?? "15m"),
    token: await readToken(args, system),
  };
}

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { ...SETTING_FLAGS, ...JOIN_FLAGS });
  const kubeadmName = args.flags.get("node-name");
  if (kubeadmName) args.flags.set("hostname-override", kubeadmName);
  const settings = await loadSettings(args, system);
  const request = await readJoinRequest(args, system);
  await join(request, args, settings, system, untilStopped(1).signal);
  return 0;
}
