/** What the runtime has of one pod. */

import type { ContainerState } from "../../cri/messages.ts";
import type { Pod } from "../spec/pod.ts";
import type { ContainerUser } from "../spec/pod-status.ts";

/** How a run ended that the runtime has forgotten. */
export const LOST_REASON = "ContainerStatusUnknown";
export const LOST_EXIT_CODE = 137;

export interface Sandbox {
  id: string;
  attempt: number;
  ready: boolean;
  ips: string[];
}

/** One run of a container. */
export interface Run {
  id: string;
  name: string;
  /** Orders a container's runs, as the device's clock cannot. It is also the restart count. */
  attempt: number;
  sandboxId: string;
  state: ContainerState;
  /** By the device's clock, and 0 for what has not happened. */
  startedAtMs: number;
  finishedAtMs: number;
  /** When the device booted, by that clock as it was when the run was seen. Unknown for one recalled from a status. */
  deviceBootMs?: number;
  /** When it started or, once it has, exited, in monotonic time. */
  sinceMs: number;
  exitCode: number;
  reason: string;
  message: string;
  image: string;
  imageRef: string;
  /** The spec's image when it was made. Unknown for a run that another agent made. */
  specImage: string | undefined;
  /** For a run that a kubelet made: its folder for the pod, and the file for a termination message. */
  kubelet?: { folder: string; terminationFile: string | undefined } | undefined;
  /** The devices that it was given, as JSON. */
  devices?: string | undefined;
  /** Whom its first process ran as, if the runtime tells. */
  user?: ContainerUser | undefined;
  /** The signal with which it is stopped, if the runtime tells. */
  stopSignal?: string | undefined;
  /** The paths of its mounts that are read-only all the way down. */
  recursiveMounts?: string[] | undefined;
  /** How many short runs came straight before it. */
  crashes: number;
  graceSeconds: number | undefined;
  logPath: string;
  /** The runtime no longer has it. It is remembered so that it is not taken for a container that never ran. */
  lost: boolean;
  /** It has exited because its start was cut short, and that was provably before its program could run. */
  interrupted: boolean;
}

/** What the runtime has of a pod, newest first. */
export interface Observed {
  sandboxes: Sandbox[];
  runs: Run[];
}

/** Why a run must stop though its pod goes on. */
export interface KillReason {
  message: string;
  graceSeconds?: number | undefined;
  /** Whatever the pod's restart policy, an exit with 0 is then no success. */
  neverSucceeds?: boolean;
}

export const SHUTDOWN_KILL: KillReason = { message: "The node is shutting down", neverSucceeds: true };

export function currentSandbox({ sandboxes }: Observed): Sandbox | undefined {
  return sandboxes[0]?.ready ? sandboxes[0] : undefined;
}

export function isAlive(run: Run): boolean {
  return run.state === "running" || run.state === "unknown";
}

/** It was made but its program never ran, for no fault of its own. Such a run does not count as one. */
export function neverRan(run: Run): boolean {
  return run.state === "created" || run.interrupted;
}

export function runsOf({ runs }: Observed, name: string): Run[] {
  return runs.filter((run) => run.name === name && !neverRan(run));
}

/** The API server takes one address of each family. That of the Node's first address comes first. */
export function podIpsOf({ spec }: Pod, observed: Observed, hostIps: string[]): string[] {
  if (spec.hostNetwork) return hostIps;
  const ips = currentSandbox(observed)?.ips ?? [];
  const isIpv6 = (ip = ""): boolean => ip.includes(":");
  const first = isIpv6(hostIps[0]);
  return [first, !first].flatMap((family) => ips.find((ip) => isIpv6(ip) === family) ?? []);
}
