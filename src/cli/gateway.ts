import { isIP } from "node:net";
import { type Arguments, type FlagSpec, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { at, ConfigError, checked } from "../config/config-error.ts";
import { integer, oneOf } from "../config/scalars.ts";
import type { PortRange } from "../gateway/cluster/port-table.ts";
import { messageOf } from "../system/errors.ts";
import { createLog } from "../system/log.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { quote } from "../values/invalid.ts";
import { isDnsSubdomain, parseNodeName } from "../values/names.ts";
import { untilStopped } from "./stop-signal.ts";

const SHARED: FlagSpec = { "advertise-address": "value", port: "value", "port-range": "value" };
const RUN_FLAGS: FlagSpec = { ...SHARED, kubeconfig: "value", "logging-format": "value", v: "value" };
const MANIFEST_FLAGS: FlagSpec = { ...SHARED, image: "value", node: "value" };
const COLLECT_EVERY_MS = 60_000;

export const HELP = `limpet gateway carries kubectl logs and exec to devices behind NAT. It runs in the cluster.

Usage:
  limpet gateway --advertise-address ADDRESS [--kubeconfig PATH]    Run the gateway
  limpet gateway manifest --image REF --advertise-address ADDRESS [--node NAME]
                                                                    Print what the cluster needs to run it

Example:
  limpet gateway manifest --image registry.example/limpet:${VERSION} --advertise-address cp-1.example --node cp-1 |
    kubectl apply -f -
  Then give each device: --gateway limpet-system/limpet-gateway:8099

  --advertise-address ADDRESS   Where the API server dials the gateway: a name, or else an IP address
  --port PORT                   For devices, the health routes and metrics (8099)
  --port-range FIRST-LAST       One port for each device (20000-29999)
  --kubeconfig PATH             Its context's namespace holds the state (the pod's service account)
  --logging-format text|json    Format of log lines (text)
  --v N                         4 or more adds debug lines (0)
  --image REF                   For manifest: the image, from the release's archive
  --node NAME                   For manifest: the node that ADDRESS leads to
`;

const IP_WARNING =
  "the advertised address is an IP address, which kube-proxy on a device will take for the device's own. " +
  "NodePorts there may stop working. Advertise a name, unless no device runs kube-proxy";

function given(args: Arguments, flag: string): string | undefined {
  const value = lastUse(args, flag);
  if (value?.trim() !== "") return value;
  throw new ConfigError(`--${flag}`, "it is empty", "Give a value.");
}

function required(args: Arguments, flag: string): string {
  const value = given(args, flag);
  if (value) return value;
  throw new ConfigError(`--${flag}`, "it is missing", "Give it. See limpet gateway --help.");
}

function parseAddress(text: string): string {
  const address = text.toLowerCase().replace(/^\[(.*)\]$/, "$1");
  const isName = isDnsSubdomain(address) && !/^[\d.]+$/.test(address);
  if (isName || (isIP(address) && !/^[0.:]+$|%/.test(address))) return address;
  const remedy = "Give the name or IP address at which the API server reaches the gateway's host, without a port.";
  throw new ConfigError("--advertise-address", `${quote(text)} is not a host's address`, remedy);
}

function parseRange(text: string): PortRange {
  const [first = 0, last = 0] = /^(\d{1,5})-(\d{1,5})$/.exec(text)?.slice(1).map(Number) ?? [];
  if (first >= 1 && first <= last && last <= 65535) return { first, last };
  throw new ConfigError("--port-range", `${quote(text)} is not a range of ports`, "Write it like 20000-29999.");
}

function sharedOptions(args: Arguments): { advertiseAddress: string; port: number; range: PortRange } {
  const port = checked("--port", integer(1, 65535), lastUse(args, "port") ?? "8099");
  const range = parseRange(lastUse(args, "port-range") ?? "20000-29999");
  return { advertiseAddress: parseAddress(required(args, "advertise-address")), port, range };
}

async function printManifest(args: Arguments, system: System): Promise<number> {
  const options = sharedOptions(args);
  for (const [flag, port] of Object.entries({ port: options.port, "port-range": options.range.first })) {
    if (port < 1024)
      throw new ConfigError(`--${flag}`, `the pod is not root, so it cannot open port ${port}`, "Use ports from 1024.");
  }
  const image = required(args, "image");
  if (/\s/.test(image)) throw new ConfigError("--image", "it has a space", "Write it like registry.example/limpet:1.");
  const name = given(args, "node");
  const node = name && at("--node", () => parseNodeName(name));
  system.stdout((await import("../gateway/cluster/manifest.ts")).manifestText({ ...options, image, node }));
  if (isIP(options.advertiseAddress)) system.stderr(`limpet: warning: ${IP_WARNING}.\n`);
  if (!node) system.stderr("limpet: warning: without --node, the pod may run where the address does not lead.\n");
  return 0;
}

async function serve(args: Arguments, system: System): Promise<number> {
  const options = { ...sharedOptions(args), kubeconfig: given(args, "kubeconfig") };
  const log = createLog(system.clock, system.stderr, {
    format: checked("--logging-format", oneOf("text", "json"), lastUse(args, "logging-format") ?? "text"),
    debug: checked("--v", integer(0, 10), lastUse(args, "v") ?? "0") >= 4,
    journal: false,
  });
  const { signal, stopped } = untilStopped();
  process.on("unhandledRejection", (error) => log.error("a task failed unattended", { cause: messageOf(error) }));
  await (await import("../gateway/cluster/gateway.ts")).startGateway(options, system, log, signal);
  log.info("limpet gateway started", { version: VERSION, address: options.advertiseAddress, port: options.port });
  if (isIP(options.advertiseAddress)) log.warn(IP_WARNING);
  setInterval(() => Bun.gc(true), COLLECT_EVERY_MS);
  log.info("stopping", { signal: await stopped });
  return 0;
}

/** `limpet gateway` and `limpet gateway manifest`. */
export async function run(argv: string[], system: System): Promise<number> {
  const isManifest = parseArguments(argv, { ...RUN_FLAGS, ...MANIFEST_FLAGS }).positionals[0] === "manifest";
  const args = parseArguments(argv, isManifest ? MANIFEST_FLAGS : RUN_FLAGS);
  refusePositionals(args, isManifest ? 1 : 0);
  return (isManifest ? printManifest : serve)(args, system);
}
