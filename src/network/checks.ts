/** For `--once`: the kernel, the CNI plugins, and the path from a pod to a Service. */
import { mkdtemp, rm } from "node:fs/promises";
import type { Settings } from "../config/settings.ts";
import { RuntimeClient } from "../cri/client.ts";
import { type Checklist, type CheckResult, type Finding, raise } from "../problems/checklist.ts";
import { ProblemError } from "../problems/problem.ts";
import { messageOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { type Cidr, familyOf, gatewayOf } from "../values/cidr.ts";
import { ptpConfig, runtimeCni, USUAL_BIN_DIRS, USUAL_MTU } from "./cni-config.ts";
import { iptablesProblems, nftablesProblems, overlapProblem } from "./conflicts.ts";
import { forgetUdpFlows } from "./conntrack.ts";
import { deviceAddresses } from "./device-links.ts";
import { bringLoopbackUp, setLoopbackRoutes } from "./loopback.ts";
import { heldFamilies, loadRules } from "./nftables.ts";
import { Namespace } from "./probe-pod.ts";
import { type RulesInput, rulesScript } from "./rules.ts";
import type { Address, ServicePort } from "./service-ports.ts";

/** Documentation addresses, which are used only inside the check's own namespaces. */
const EXAMPLE_IP = { 4: "192.0.2.1", 6: "2001:db8::1" };
const CONNECT_MS = 5000;
/** Emulated and very slow devices take seconds to start each plugin. */
const PATH_TIMEOUT_MS = 90_000;

function rulesFor(ranges: Cidr[], endpoints: Address[]): RulesInput {
  const ports = ranges.map(
    ({ family }): ServicePort => ({
      service: "check",
      ip: EXAMPLE_IP[family],
      port: 80,
      protocol: "TCP",
      nodePort: 30_000,
      endpoints: endpoints.filter(({ ip }) => familyOf(ip) === family),
      isLocal: true,
      affinitySeconds: 60,
    }),
  );
  const forwardsOnlyPods = ranges.map(({ family }) => family);
  return { ranges, forwardsOnlyPods, dnsAddresses: [], deviceAddresses: [], ports, pods: [] };
}

/** Loads rules of every kind that limpet writes, in a namespace where they touch nothing. */
async function checkKernel(ranges: Cidr[], system: System, signal: AbortSignal): Promise<Finding> {
  using device = new Namespace();
  const endpoints = ranges.flatMap((range) => [80, 81].map((port) => ({ ip: gatewayOf(range), port })));
  await device.enter(() => loadRules(system, rulesScript(rulesFor(ranges, endpoints)), signal));
  device.enter(() => {
    bringLoopbackUp();
    setLoopbackRoutes(ranges, Object.values(EXAMPLE_IP));
    for (const { family } of ranges) forgetUdpFlows(family, () => false);
  });
  return { detail: "nft and the kernel take limpet's rules and routes" };
}

interface Plugins {
  plugin: string;
  binDirs: string[];
}

async function findPlugins(settings: Settings, system: System, signal: AbortSignal): Promise<Plugins> {
  const runtime = new RuntimeClient(settings.containerRuntimeEndpoint ?? "", system.clock);
  // A runtime that is down fails a check of its own.
  const told = await runtimeCni(runtime, signal).catch(() => undefined);
  runtime.close();
  const binDirs = told?.binDirs ?? USUAL_BIN_DIRS;
  const find = (name: string): string | null => Bun.which(name, { PATH: binDirs.join(":") });
  const missing = ["ptp", "host-local", "loopback"].filter((name) => !find(name));
  if (missing.length === 0) return { plugin: find("ptp") ?? "", binDirs };
  throw new ProblemError(
    "pod-network-not-ready",
    `the CNI plugins ${missing.join(", ")} are not in ${binDirs.join(" or ")}`,
    "Install the reference CNI plugins there. Debian's package is containernetworking-plugins.",
  );
}

/** Builds a device with two pods out of namespaces, and calls one from the other through a Service. */
async function checkModel(ranges: Cidr[], plugins: Plugins, system: System, signal: AbortSignal): Promise<void> {
  using device = new Namespace();
  using caller = new Namespace();
  using server = new Namespace();
  const dataDir = await mkdtemp("/run/limpet-check-");
  try {
    const config = ptpConfig(ranges, USUAL_MTU, dataDir);
    const add = (pod: Namespace, id: string): Promise<string[]> =>
      device.enter(() => pod.runPlugin(system, { command: "ADD", id, ...plugins, config }, signal));
    await add(caller, "caller");
    const endpoints = (await add(server, "server")).map((ip) => ({ ip, port: 8080 }));
    for (const endpoint of endpoints) server.listen(endpoint);
    await device.enter(() => loadRules(system, rulesScript(rulesFor(ranges, endpoints)), signal));
    for (const { family } of ranges)
      if (!(await caller.connects({ ip: EXAMPLE_IP[family], port: 80 }, system, CONNECT_MS, signal)))
        throw new Error(`a test pod cannot reach another through a Service, over IPv${family}`);
  } finally {
    await rm(dataDir, { recursive: true, force: true });
  }
}

/** Joins a pod to the running agent's network, where the device's own firewall has its say, and calls DNS from it. */
async function checkLive(settings: Settings, plugins: Plugins, system: System, signal: AbortSignal): Promise<void> {
  using pod = new Namespace();
  const call = { id: `limpet-check-${process.pid}`, ...plugins, config: ptpConfig(settings.podCIDR, USUAL_MTU) };
  try {
    const families = (await pod.runPlugin(system, { command: "ADD", ...call }, signal)).map(familyOf);
    const ip = settings.clusterDNS.find((each) => families.includes(familyOf(each))) ?? "";
    if (await pod.connects({ ip, port: 53 }, system, CONNECT_MS, signal)) return;
    throw new ProblemError("pod-network-blocked", `a test pod cannot reach the device's DNS at ${ip}`);
  } finally {
    await pod.runPlugin(system, { command: "DEL", ...call }, AbortSignal.timeout(PATH_TIMEOUT_MS));
  }
}

export function checkDevice(
  list: Checklist,
  settings: Settings,
  system: System,
  agentRunning: boolean,
): Promise<CheckResult[]> {
  const ranges = settings.podCIDR;
  const failing = (error: unknown): never => {
    throw error instanceof ProblemError ? error : new ProblemError("pod-network-failed", messageOf(error));
  };
  const checkPath = async (signal: AbortSignal): Promise<Finding> => {
    const plugins = await findPlugins(settings, system, signal);
    await checkModel(ranges, plugins, system, signal);
    const overlap = overlapProblem(ranges, deviceAddresses(ranges.map(gatewayOf)));
    const conflict =
      overlap ??
      (await nftablesProblems(system, ranges, signal))[0] ??
      (await iptablesProblems(system, ranges, signal))[0];
    if (conflict) raise(conflict);
    const isLive = agentRunning && heldFamilies().length > 0;
    if (isLive) await checkLive(settings, plugins, system, signal);
    return { detail: `a test pod reaches another through a Service${isLive ? ", and the agent's DNS" : ""}` };
  };
  const checks = {
    "network-kernel": (signal: AbortSignal) => checkKernel(ranges, system, signal).catch(failing),
    "cni-plugins": async (signal: AbortSignal) => ({ detail: (await findPlugins(settings, system, signal)).plugin }),
    "service-path": (signal: AbortSignal) => checkPath(signal).catch(failing),
  };
  return list.chain(checks, undefined, PATH_TIMEOUT_MS);
}
