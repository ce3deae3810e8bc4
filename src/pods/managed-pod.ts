import { isIPv4 } from "node:net";
import { messageOf } from "../system/errors.ts";
import { formatTime } from "../values/time.ts";
import type { PodRecord } from "./checkpoint/store.ts";
import type { Context } from "./context.ts";
import { Layout } from "./layout.ts";
import type { Observed, Run, Sentence, Setback, Situation } from "./plan/sync-input.ts";
import { isTerminal, subjectOf } from "./pod-api.ts";
import type { Surroundings } from "./spec/environment.ts";
import type { Container, Pod } from "./spec/pod.ts";
import { allStatuses, type ContainerStatus, type PodStatus } from "./spec/pod-status.ts";
import { allContainers } from "./spec/traits.ts";
import { podIpsOf } from "./status/generate.ts";

/** A step's failure, with the reason that the container's status is to show. */
export class StepError extends Error {
  constructor(
    readonly reason: string,
    cause: unknown,
  ) {
    super(messageOf(cause));
  }
}

/** All that the parts which run one pod know of it. */
export class PodState implements Situation {
  observed: Observed = { sandboxes: [], runs: [] };
  volumesReady = false;
  ending = false;
  /** When the grace of a deletion or an eviction runs out. */
  killAtMs: number | undefined;
  /** The status that it ended with, which never changes again. */
  finalStatus: PodStatus | undefined;
  /** What the API server holds, for the pod or for its mirror. */
  serverStatus: PodStatus = {};

  readonly condemned = new Map<string, Sentence>();
  readonly released = new Set<string>();
  readonly setbacks = new Map<string, Setback>();
  /** The runs whose postStart hook has not returned. */
  readonly hooking = new Set<string>();
  /** By run id. A run is absent until its readiness probe has come to a verdict. */
  readonly readiness = new Map<string, boolean>();
  readonly layout: Layout;
  readonly startTime: string;
  readonly createdAtMs: number;

  constructor(
    readonly context: Context,
    readonly record: PodRecord,
    /** Tells the worker that something here has changed. */
    readonly touch: () => void,
  ) {
    const { pod } = record;
    this.layout = new Layout(context.settings, pod.metadata);
    this.startTime = pod.status.startTime ?? formatTime(context.nowMs());
    this.createdAtMs = context.system.clock.monotonicMs();
    if (isTerminal(pod.status)) this.finalStatus = pod.status;
  }

  get pod(): Pod {
    return this.record.pod;
  }

  get online(): boolean {
    return this.context.apiPods.link === "up";
  }

  containerNamed(name: string): Container | undefined {
    return allContainers(this.pod).find((container) => container.name === name);
  }

  hasStarted(run: Run): boolean {
    if (this.hooking.has(run.id)) return false;
    if (!this.containerNamed(run.name)?.startupProbe) return true;
    return this.record.started.includes(run.id) || this.#reported(run)?.started === true;
  }

  /** After a restart of the agent, a run is as ready as it was last reported until its probe says otherwise. */
  isReady(run: Run): boolean {
    if (!this.containerNamed(run.name)?.readinessProbe) return true;
    return this.readiness.get(run.id) ?? this.#reported(run)?.ready ?? false;
  }

  /** With no connection to show the Node's address, the last one known serves while the device still has it. */
  hostIps(): string[] {
    const known = this.context.nodeIps();
    if (known.length > 0) return known;
    const { hostIps } = this.record;
    const present = this.context.system.machine.addresses();
    if (hostIps.some((ip) => present.includes(ip))) return hostIps;
    return [present.find((ip) => isIPv4(ip) && !ip.startsWith("127.")) ?? hostIps[0] ?? "127.0.0.1"];
  }

  surroundings(): Surroundings {
    const hostIps = this.hostIps();
    return { hostIps, podIps: podIpsOf(this, hostIps), allocatable: this.context.allotment.allocatable };
  }

  /** Posts an Event about the pod or one of its containers. Warnings are logged too, for a device that is offline. */
  tell(type: "Normal" | "Warning", reason: string, message: string, containerName?: string): void {
    const { metadata, spec } = this.pod;
    const kinds = ["initContainers", "ephemeralContainers"] as const;
    const kind = kinds.find((each) => spec[each]?.some(({ name }) => name === containerName)) ?? "containers";
    this.context.events.record(
      subjectOf(metadata, containerName && `spec.${kind}{${containerName}}`),
      type,
      reason,
      message,
    );
    // A probe's or a hook's output is the container's own, and may hold anything.
    const shown = /^(Unhealthy|Failed\w+Hook)$/.test(reason) ? reason : message;
    const level = type === "Warning" && reason !== "Unhealthy" ? "warn" : "debug";
    this.context.log[level](shown, { pod: `${metadata.namespace}/${metadata.name}`, container: containerName, reason });
  }

  #reported(run: Run): ContainerStatus | undefined {
    return allStatuses(this.serverStatus).find(({ containerID }) => containerID?.endsWith(`://${run.id}`));
  }
}
