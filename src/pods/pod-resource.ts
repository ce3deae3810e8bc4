import type { ContainerConfig, SandboxConfig } from "../cri/messages.ts";
import type { PodRecord } from "./checkpoint/record.ts";
import type { Failure } from "./plan/lifecycle.ts";
import type { KillReason } from "./plan/runtime-state.ts";
import type { Environment } from "./spec/environment.ts";
import type { Grant } from "./spec/grant.ts";
import type { Container, FileKeyRef } from "./spec/pod.ts";
import type { PodStatus } from "./spec/pod-status.ts";
import type { Limits } from "./spec/resources.ts";

/** A run of a container that is about to be made. */
export interface NewContainer {
  container: Container;
  attempt: number;
  sandbox: SandboxConfig;
  /** What the hosts file is to call the pod. */
  hostNames: string[];
  /** Its own variables, and those that earlier resources have granted. */
  env: Environment;
}

/**
 * Something that one pod holds while it runs, such as its volumes or its devices. The planner orders `setUp` and
 * `tearDown` as steps, so a failure is tried again and shown. Both must be safe to repeat, as the agent may be killed.
 */
export interface PodResource {
  /** Completes "the ... of the pod". */
  readonly name: string;
  /** False keeps the pod from starting. */
  readonly ready?: boolean;
  /** When `setUp` is next needed. */
  readonly dueAtMs?: number;
  /** Why the pod can never run here. */
  readonly refusal?: Failure | undefined;
  /** The pod's sandbox is of no use to it any more. The pod gets a new one, if its containers may run again. */
  readonly isSandboxOutdated?: boolean;
  /** Its `setUp` needs the API server, so a failure during an outage is no problem of the pod's. */
  readonly usesApiServer?: boolean;
  /** The pod runs without something that the API server owes it, so its crashes are not held against it. */
  readonly isIncomplete?: boolean;
  /** What the hosts file calls the pod, in place of its usual names. */
  readonly hostNames?: string[];
  /** The limits of a container that has none of its own. */
  readonly inheritedLimits?: Limits;

  /** Makes the resource, or brings it up to date. */
  setUp?(signal: AbortSignal): Promise<void>;
  /** What the container is to be made with. Throws while that cannot be had. */
  forContainer?(request: NewContainer, signal: AbortSignal): Promise<Partial<Grant>[]>;
  /** Gives the sandbox's config with its own part added. It is asked for each container too, which is made with it. */
  adjustSandbox?(config: SandboxConfig, isNew: boolean, signal: AbortSignal): Promise<SandboxConfig>;
  /** The same for a container, once all grants are in its config. */
  adjustContainer?(config: ContainerConfig, container: Container, signal: AbortSignal): Promise<ContainerConfig>;
  /** The value of a variable that is in a file. Undefined if it is optional and missing. */
  readFileKey?(reference: FileKeyRef): Promise<string | undefined>;
  /** Variables that take the place of those that the Services give. */
  serviceVariables?(): Promise<Record<string, string>>;
  /** Whether an exit is followed by another run, whatever the restart policy says. It changes nothing. */
  asksForRestart?(container: Container, exitCode: number): boolean;
  /** Undoes `setUp`, however far that got, once the pod has stopped for good. */
  tearDown?(): Promise<void>;
  /** Its part of the pod's checkpoint entry. It changes nothing. */
  save?(hasFinished: boolean): Partial<PodRecord>;

  /** Called each time the runtime has been asked what it has of the pod. */
  observe?(): void | Promise<void>;
  /** Called with each status that is worked out. `isProbed` is false while its readiness rests on no probe's verdict. */
  noteStatus?(status: PodStatus, isProbed: boolean): void;
  /** What `setUp` depends on may have changed: the pod's metadata, the network or the runtime. */
  invalidate?(): void;
  /** Stops its watches when the worker ends. It leaves the device as it is. */
  close?(): void;
}

export function inheritedLimitsOf(resources: PodResource[]): Limits | undefined {
  return resources.find((each) => each.inheritedLimits)?.inheritedLimits;
}

/** What a resource may ask of its pod's worker. */
export interface ResourceHooks {
  /** Plans again, with no back-off for the steps of these keys. */
  retryNow(...keys: string[]): void;
  kill(runId: string, reason: KillReason): void;
  /** Writes the pod's checkpoint entry now, and says whether that worked. */
  store(signal: AbortSignal): Promise<boolean>;
}
