/** The CNI configuration that gives pods their addresses. */
import { join } from "node:path";
import * as v from "valibot";
import type { Runtime } from "../cri/runtime.ts";
import { CALL_TIMEOUT_MS } from "../pods/runtime/runtime-facts.ts";
import type { Disk } from "../system/disk.ts";
import { type Cidr, formatCidr } from "../values/cidr.ts";
import { RUN_FOLDER } from "./network-state.ts";

/** A runtime uses the first file by name. */
export const CNI_FILE = "00-limpet.conflist";
export const USUAL_CONF_DIR = "/etc/cni/net.d";
export const CNI_NETWORK = { cniVersion: "0.4.0", name: "limpet" };
export const USUAL_MTU = 1500;
export const USUAL_BIN_DIRS = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];
const LEASES = join(RUN_FOLDER, "addresses");

/**
 * `ptp` routes every packet through the device, where the rules see it; on a bridge that takes `br_netfilter`. The rules
 * also do the work of `portmap` and `ipMasq`, which need iptables. Addresses are leased under /run, so a boot frees all.
 */
export function ptpConfig(ranges: Cidr[], mtu: number, dataDir = LEASES): object {
  const ipam = {
    type: "host-local",
    dataDir,
    ranges: ranges.map((range) => [{ subnet: formatCidr(range) }]),
    routes: ranges.map(({ family }) => ({ dst: family === 4 ? "0.0.0.0/0" : "::/0" })),
  };
  // Below 1280 the kernel takes IPv6 off a link.
  return { type: "ptp", mtu: ranges.some(({ family }) => family === 6) ? Math.max(1280, mtu) : mtu, ipam };
}

export function cniConfig(ranges: Cidr[], mtu: number): string {
  return `${JSON.stringify({ ...CNI_NETWORK, plugins: [ptpConfig(ranges, mtu)] }, undefined, 2)}\n`;
}

/** host-local keeps a file for each address, whose first line names the sandbox. */
export async function leasedSandboxIds(disk: Disk): Promise<string[]> {
  const folder = join(LEASES, CNI_NETWORK.name);
  const names = await disk.list(folder).catch((): string[] => []);
  const leases = await Promise.all(names.map((name) => disk.read(join(folder, name), 4096).then(String, () => "")));
  return leases.flatMap((lease) => lease.split(/\s/, 1));
}

const Told = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({
    PluginConfDir: v.optional(v.string()),
    PluginDirs: v.nullish(v.array(v.string())),
    Networks: v.nullish(v.array(v.object({ Config: v.object({ Name: v.string() }) }))),
  }),
);

export interface RuntimeCni {
  confDir: string;
  binDirs: string[];
  /** The names of the configurations that it has loaded. */
  networks: string[] | undefined;
}

/** Only containerd tells these. */
export async function runtimeCni(runtime: Runtime, signal: AbortSignal): Promise<RuntimeCni> {
  const { info } = await runtime.call("Status", { verbose: true }, signal, CALL_TIMEOUT_MS);
  const told = v.parse(v.fallback(Told, {}), info.cniconfig);
  return {
    confDir: told.PluginConfDir || USUAL_CONF_DIR,
    binDirs: told.PluginDirs ?? USUAL_BIN_DIRS,
    networks: told.Networks?.map(({ Config }) => Config.Name),
  };
}
