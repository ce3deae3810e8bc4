import type { Settings } from "../config/settings.ts";
import type { EventSink } from "../kube/events.ts";
import type { ResourceMonitor } from "../node/resource-monitor.ts";
import type { Clock } from "../system/clock.ts";
import type { Log } from "../system/log.ts";
import { formatTime } from "../values/time.ts";
import type { PodRecord } from "./checkpoint/record.ts";
import { Layout } from "./layout.ts";
import type { Observed } from "./plan/runtime-state.ts";
import { podIpsOf } from "./plan/runtime-state.ts";
import { subjectOf } from "./pod-api.ts";
import type { DownwardValues } from "./spec/environment.ts";
import type { Pod } from "./spec/pod.ts";
import { withResourcesOf } from "./spec/resources.ts";
import { fullName } from "./spec/traits.ts";

export interface ManagedPodParts {
  settings: Pick<Settings, "rootDir" | "podLogsDir" | "metered">;
  clock: Clock;
  log: Log;
  events: EventSink;
  resources: ResourceMonitor;
  nodeIps(): string[];
  nowMs(): number;
  isDateKnown(): boolean;
}

/** Why a pod keeps its old resources. A deferred resize is admitted once there is room. */
export interface PendingResize {
  reason: "Deferred" | "Infeasible";
  message: string;
}

const NOT_OBSERVED: Observed = { sandboxes: [], runs: [] };

/** How the parts that run a pod see it. Only its worker changes it. */
export type PodHandle = Readonly<Omit<ManagedPod, "want" | "allocate" | "setObserved" | "fixStartTime">>;

/** One pod on this device: its spec, what the runtime has of it, and where its files and Events go. */
export class ManagedPod {
  /** As its source last gave it. */
  wanted: Pod;
  /** The wanted pod, with the resources that it has been allocated. This is what runs, is counted and is stored. */
  pod: Pod;
  /** Set while `wanted` has been judged, and not admitted. */
  pendingResize: PendingResize | undefined;
  /** The file of a static pod. */
  readonly manifest: string | undefined;
  /** The Node's addresses, as they were when last known. */
  lastHostIps: string[];
  observed: Observed = NOT_OBSERVED;
  readonly layout: Layout;
  readonly createdAtMs: number;
  #startTime: string | undefined;
  readonly #guessedStartTime: string;

  constructor(
    private readonly parts: ManagedPodParts,
    { pod, manifest, hostIps }: Pick<PodRecord, "pod" | "manifest" | "hostIps">,
  ) {
    this.wanted = pod;
    this.pod = pod;
    this.manifest = manifest;
    this.lastHostIps = hostIps;
    this.layout = new Layout(parts.settings, pod.metadata);
    this.createdAtMs = parts.clock.monotonicMs();
    this.#startTime = pod.status.startTime ?? undefined;
    this.#guessedStartTime = formatTime(parts.nowMs());
  }

  get hasBeenObserved(): boolean {
    return this.observed !== NOT_OBSERVED;
  }

  get isResizePending(): boolean {
    return this.wanted !== this.pod;
  }

  want(pod: Pod): void {
    this.wanted = pod;
    this.pod = withResourcesOf(this.pod, pod);
    if (!this.isResizePending) this.pendingResize = undefined;
  }

  allocate(): void {
    this.pod = this.wanted;
    this.pendingResize = undefined;
  }

  setObserved(observed: Observed): void {
    this.observed = observed;
    if (this.parts.nodeIps().length > 0) this.lastHostIps = this.parts.nodeIps();
  }

  /** Keeps the start time as it is from now on, if the date is known. */
  fixStartTime(): void {
    this.#startTime = this.startTime;
  }

  /** When it was admitted. Undefined while that is known only by a clock that may be years off. */
  get startTime(): string | undefined {
    const { clock, nowMs, isDateKnown } = this.parts;
    if (this.#startTime || !isDateKnown()) return this.#startTime;
    return formatTime(nowMs() - (clock.monotonicMs() - this.createdAtMs));
  }

  get shownStartTime(): string {
    return this.startTime ?? this.#guessedStartTime;
  }

  /** Without a date to trust, only the time since this agent took it up counts. */
  get ageMs(): number {
    const { clock, nowMs, isDateKnown } = this.parts;
    return isDateKnown() ? nowMs() - Date.parse(this.shownStartTime) : clock.monotonicMs() - this.createdAtMs;
  }

  downwardValues(): DownwardValues {
    const hostIps = this.#hostIps();
    return {
      hostIps,
      podIps: podIpsOf(this.pod, this.observed, hostIps),
      allocatable: this.parts.resources.allocatable,
    };
  }

  /** About the pod or one of its containers. Warnings are logged too, for a device that is offline. */
  recordEvent(type: "Normal" | "Warning", reason: string, message: string, containerName?: string): void {
    const { metadata, spec } = this.pod;
    const kinds = ["initContainers", "ephemeralContainers"] as const;
    const kind = kinds.find((each) => spec[each]?.some(({ name }) => name === containerName)) ?? "containers";
    const subject = subjectOf(metadata, containerName && `spec.${kind}{${containerName}}`);
    this.parts.events.record(subject, type, reason, message);
    // A probe's or a hook's output is the container's own, and may hold anything.
    const shown = /^(Unhealthy|ProbeWarning|Failed\w+Hook)$/.test(reason) ? reason : message;
    const level = type === "Warning" && !/^(Unhealthy|ProbeWarning)$/.test(reason) ? "warn" : "debug";
    this.parts.log[level](shown, { pod: fullName(this.pod), container: containerName, reason });
  }

  /** For what the pod's status tells too. An Event costs over a kilobyte, so a metered link is spared these. */
  recordRoutineEvent(reason: string, message: string, containerName: string): void {
    if (!this.parts.settings.metered) this.recordEvent("Normal", reason, message, containerName);
  }

  /** A device that boots with its link down may have no address at all. */
  #hostIps(): string[] {
    return [this.parts.nodeIps(), this.lastHostIps].find((ips) => ips.length > 0) ?? ["127.0.0.1"];
  }
}
