/** What the Node's status should say, and the patch that makes it so. Pure. */

import type { Settings } from "../config/settings.ts";
import type { Condition, Node } from "../kube/objects.ts";
import type { Problem } from "../problems/problem.ts";
import type { MachineFacts, MachineUsage } from "../system/machine.ts";
import { minorOf, versionBeside } from "../system/version.ts";
import { parseMilliQuantity } from "../values/quantity.ts";
import { formatTime } from "../values/time.ts";
import { featuresPatch } from "./declared-features.ts";
import type { Pressure } from "./pressure.ts";
import { problemConditionPatch } from "./problem-condition.ts";
import type { Resources } from "./resources.ts";
import { extendedResourceList, toResourceList } from "./resources.ts";
import type { RuntimeReport } from "./runtime.ts";

export interface Observation {
  facts: MachineFacts;
  usage: MachineUsage;
  capacity: Resources;
  allocatable: Resources;
  pressure: Pressure;
  ips: string[];
  /** Undefined until the API server has told its own. */
  kubeletVersion: string | undefined;
  runtime: RuntimeReport | undefined;
  /** The state folder takes no writes. As DiskPressure, that keeps new pods away and evicts none. */
  cannotStorePods?: boolean;
  /** The Node has not been limpet's before. */
  isTakingOver?: boolean | undefined;
  /** The root cause to show, or null for none. Undefined leaves the Node as it is. */
  problem?: Problem | null | undefined;
}

type Verdict = Required<Pick<Condition, "type" | "status" | "reason" | "message">>;
type Status = Node["status"];

const PRESSURES = {
  memory: ["MemoryPressure", "KubeletHasSufficientMemory", "KubeletHasInsufficientMemory", "memory"],
  disk: ["DiskPressure", "KubeletHasNoDiskPressure", "KubeletHasDiskPressure", "disk space"],
  pids: ["PIDPressure", "KubeletHasSufficientPID", "KubeletHasInsufficientPID", "process IDs"],
} as const;

function readiness(runtime: RuntimeReport | undefined, held: Status | undefined): Verdict {
  const condition = runtime?.condition ?? { state: "ready" };
  const wasReady = held?.conditions.some(({ type, status }) => type === "Ready" && status === "True");
  if (condition.state === "ready" || (condition.state === "unknown" && wasReady)) {
    return { type: "Ready", status: "True", reason: "KubeletReady", message: "limpet is posting ready status" };
  }
  const message = condition.state === "not-ready" ? condition.message : "the container runtime has not answered yet";
  return { type: "Ready", status: "False", reason: "KubeletNotReady", message };
}

function verdicts({ pressure, runtime, cannotStorePods }: Observation, held: Status | undefined): Verdict[] {
  const pressures = (["memory", "disk", "pids"] as const).map((resource): Verdict => {
    const [type, fine, short, what] = PRESSURES[resource];
    if (resource === "disk" && cannotStorePods && !pressure.disk) {
      return { type, status: "True", reason: short, message: "the state folder cannot be written" };
    }
    return pressure[resource]
      ? { type, status: "True", reason: short, message: `short of ${what}` }
      : { type, status: "False", reason: fine, message: `enough ${what}` };
  });
  return [...pressures, readiness(runtime, held)];
}

function sameQuantity(a: unknown, b: unknown): boolean {
  return a === b || (typeof a === "string" && typeof b === "string" && parseMilliQuantity(a) === parseMilliQuantity(b));
}

/** The entries of `wanted` that `held` lacks or has otherwise. Entries that others added are no difference. */
function differing<T>(
  wanted: Record<string, T>,
  held: Record<string, unknown> | undefined,
  same = Object.is,
): Record<string, T> | undefined {
  const entries = Object.entries(wanted).filter(([key, value]) => !same(value, held?.[key]));
  return entries.length > 0 ? Object.fromEntries(entries) : undefined;
}

/** What a kubelet reports and limpet may not. The scheduler and the API server would go on believing it. */
const KUBELETS_FIELDS = {
  images: null,
  runtimeHandlers: null,
  features: null,
  declaredFeatures: null,
  volumesInUse: null,
};

/** Whether a kubelet wrote this status. Its version alone cannot tell, since `--kubelet-version` may be anything. */
function isKubelets({ nodeInfo, conditions }: Status, isTakingOver = false): boolean {
  const version = String(nodeInfo.kubeletVersion ?? "");
  if (isTakingOver && version !== "" && !version.includes("+limpet.")) return true;
  return Boolean(nodeInfo.kubeProxyVersion) || conditions.some(({ message }) => message?.startsWith("kubelet "));
}

/** Zeroes what a kubelet offered and limpet cannot give. An administrator may since have added resources, which stay. */
function resourcesLeftOver(held: Status, capacity: Resources, wasKubelets: boolean): Record<string, string> {
  const names = Object.keys(held.capacity).filter(
    (name) => !Object.hasOwn(capacity, name) && (name.startsWith("hugepages-") || wasKubelets),
  );
  return Object.fromEntries(names.map((name) => [name, "0"]));
}

/** The gateway that a status of limpet's advertises. Only then is a host name its first address too. */
export function advertisedGateway({ addresses, daemonEndpoints }: Status): RuntimeReport["gateway"] {
  const address = addresses.find(({ type }) => type === "Hostname")?.address;
  const port = daemonEndpoints?.kubeletEndpoint?.Port;
  const isGateways = addresses.length > 2 && addresses[0]?.type === "InternalIP" && addresses[0].address === address;
  return isGateways && address && port ? { address, port } : undefined;
}

/**
 * The strategic merge patch from `held` to what is observed, or with no `held` the whole status. It always moves Ready's
 * `lastHeartbeatTime`, which the control plane counts as a heartbeat; `changed` says whether it does more.
 */
export function statusPatch(
  settings: Settings,
  observed: Observation,
  held: Status | undefined,
  nowMs: number,
): { changed: boolean; status: Record<string, unknown> } {
  const { facts, usage, capacity, allocatable, ips, runtime } = observed;
  const now = formatTime(nowMs);
  const problem = problemConditionPatch(observed.problem, held?.conditions, nowMs);
  let changed = problem?.isChange ?? false;
  const conditions: object[] = verdicts(observed, held).map((verdict) => {
    const old = held?.conditions.find(({ type }) => type === verdict.type);
    if (!differing(verdict, old)) return { type: verdict.type, lastHeartbeatTime: now };
    changed = true;
    const lastTransitionTime = (old?.status === verdict.status && old?.lastTransitionTime) || now;
    return { ...verdict, lastHeartbeatTime: now, lastTransitionTime };
  });
  if (problem) conditions.push(problem.entry);

  // The API server dials the first address of the type that it prefers, which is one of these two.
  const first = runtime?.gateway ? [runtime.gateway.address] : [];
  const addresses = [
    ...[...new Set([...first, ...ips])].map((address) => ({ type: "InternalIP", address })),
    ...[...new Set([...first, settings.nodeName])].map((address) => ({ type: "Hostname", address })),
  ];
  const keepAddresses =
    held &&
    (ips.length === 0 ||
      (settings.cloudProvider && held.addresses.length > 0) ||
      Bun.deepEquals(addresses, held.addresses));
  const Port = runtime?.gateway?.port ?? runtime?.servingPort ?? 0;
  const heldVersion = String(held?.nodeInfo.kubeletVersion ?? "");
  const kubeletVersion = observed.kubeletVersion ?? versionBeside(minorOf(heldVersion));
  const wasKubelets = held !== undefined && isKubelets(held, observed.isTakingOver);
  const isNewAgent = wasKubelets || (heldVersion !== "" && heldVersion !== kubeletVersion);
  const leftOver = held && resourcesLeftOver(held, capacity, wasKubelets);
  const nodeInfo = {
    machineID: facts.machineId,
    systemUUID: facts.systemUuid,
    bootID: facts.bootId,
    kernelVersion: facts.kernelVersion,
    osImage: facts.osImage,
    operatingSystem: "linux",
    architecture: facts.architecture,
    kubeletVersion,
    ...(runtime
      ? runtime.version && { containerRuntimeVersion: runtime.version }
      : { containerRuntimeVersion: "none" }),
  };
  // If a figure could not be read, the Node keeps its last value.
  const measured = !held || (usage.memoryBytes && usage.disk);
  const rest = {
    capacity: differing(
      {
        ...extendedResourceList("capacity", runtime?.devices, held),
        ...leftOver,
        ...(measured && toResourceList(capacity)),
      },
      held?.capacity,
      sameQuantity,
    ),
    allocatable: differing(
      {
        ...extendedResourceList("allocatable", runtime?.devices, held),
        ...leftOver,
        ...(measured && toResourceList(allocatable)),
      },
      held?.allocatable,
      sameQuantity,
    ),
    addresses: keepAddresses ? undefined : [...addresses, ...(held ? [{ $patch: "replace" }] : [])],
    daemonEndpoints:
      Port === (held?.daemonEndpoints?.kubeletEndpoint?.Port ?? 0) ? undefined : { kubeletEndpoint: { Port } },
    nodeInfo: differing(nodeInfo, held?.nodeInfo),
    ...(isNewAgent && { ...KUBELETS_FIELDS, nodeInfo: { ...nodeInfo, kubeProxyVersion: "", swap: null } }),
    ...featuresPatch(
      runtime?.features,
      held,
      minorOf(kubeletVersion),
      isNewAgent || Boolean(differing(nodeInfo, held?.nodeInfo)),
    ),
    ...(runtime?.images &&
      (isNewAgent || !Bun.deepEquals(runtime.images, held?.images ?? [])) && { images: runtime.images }),
  };
  return { changed: changed || Object.values(rest).some(Boolean), status: { conditions, ...rest } };
}
