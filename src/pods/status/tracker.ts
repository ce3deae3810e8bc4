import type { Settings } from "../../config/settings.ts";
import type { Clock } from "../../system/clock.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { SyncInput } from "../plan/sync-input.ts";
import { isTerminal } from "../pod-api.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { type Dates, withServerTimes } from "./dates.ts";
import { type StatusInput, statusOf } from "./generate.ts";

interface TrackerParts {
  settings: Pick<Settings, "metered">;
  clock: Clock;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
  nowMs(): number;
  isDateKnown(): boolean;
}

/** Works out a pod's status, and remembers what the next one needs: when conditions changed, and a final status. */
export class StatusTracker {
  #last: PodStatus = {};
  /** Set while the times in `#last` are by a clock that may be wrong: when the device booted by it, if that is known. */
  #undated: { bootMs: number | undefined } | undefined;

  constructor(
    private readonly parts: TrackerParts,
    private readonly handle: PodHandle,
    private readonly resize: Pick<StatusInput, "actuatedPod">,
  ) {}

  get isFinal(): boolean {
    return isTerminal(this.#last);
  }

  /** The status that was last committed. */
  get last(): PodStatus {
    const dates = this.#dates();
    return dates && this.#undated ? withServerTimes(this.#last, this.#undated.bootMs, dates) : this.#last;
  }

  /** This changes nothing. */
  compute(input: SyncInput, reported: PodStatus, isReady: StatusInput["isReady"]): PodStatus {
    if (this.isFinal) return this.last;
    return statusOf(input, {
      runtimeName: this.parts.runtimeMonitor.facts?.name ?? "",
      hostIps: this.handle.downwardValues().hostIps,
      startTime: this.handle.shownStartTime,
      nowMs: this.parts.nowMs(),
      dates: this.#dates(),
      earlier: [reported, this.last],
      isReady,
      metered: this.parts.settings.metered,
      actuatedPod: this.resize.actuatedPod,
      pendingResize: this.handle.pendingResize,
      generation: this.handle.wanted.metadata.generation,
    });
  }

  /** Takes what `compute` gave. Once that is Succeeded or Failed, the status never changes. */
  commit(status: PodStatus): void {
    if (this.parts.isDateKnown()) this.#undated = undefined;
    else if (!this.isFinal) this.#undated = { bootMs: this.#bootMs() };
    this.#last = status;
  }

  /** Takes the API server's status or a stored one, if it is the first final one. */
  adoptIfFinal(status: PodStatus): void {
    if (this.isFinal || !isTerminal(status)) return;
    this.#last = status;
    this.#undated = { bootMs: undefined };
  }

  #bootMs(): number {
    return this.parts.nowMs() - this.parts.clock.uptimeMs();
  }

  #dates(): Dates | undefined {
    if (!this.parts.isDateKnown()) return undefined;
    const createdMs = Date.parse(this.handle.pod.metadata.creationTimestamp ?? "") || 0;
    return { createdMs, bootMs: this.#bootMs(), nowMs: this.parts.nowMs() };
  }
}
