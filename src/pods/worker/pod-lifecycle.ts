import type { Clock } from "../../system/clock.ts";
import type { PodHandle } from "../managed-pod.ts";
import { asksForHandover } from "../plan/handover.ts";
import type { Failure, Lifecycle, LifecycleRequest } from "../plan/lifecycle.ts";
import * as life from "../plan/lifecycle.ts";
import { neverRan } from "../plan/runtime-state.ts";
import { recordEnding } from "./events.ts";

interface LifecycleHooks {
  /** Whether a container of the pod has ever run here. */
  hasRun(): boolean;
  /** The pod's steps must be planned again. */
  replan(): void;
  /** Other pods may wait for this. */
  stateChanged(): void;
}

/** Holds one pod's state, and turns what happens to the pod into requests to change it. */
export class PodLifecycle {
  #current: Lifecycle;

  constructor(
    private readonly clock: Clock,
    private readonly handle: PodHandle,
    first: Lifecycle,
    private readonly hooks: LifecycleHooks,
  ) {
    this.#current = first;
  }

  get current(): Lifecycle {
    return this.#current;
  }

  /** If it were deleted, it would run on until its successor can start. */
  get mayLinger(): boolean {
    const { pod, manifest } = this.handle;
    return !manifest && asksForHandover(pod) && this.hooks.hasRun() && !life.endingOf(this.#current);
  }

  get isLingering(): boolean {
    return Boolean(this.handle.pod.metadata.deletionTimestamp) && this.mayLinger;
  }

  /** Takes the state that the planner has come to. */
  advance(next: Lifecycle): void {
    const before = this.#current;
    this.#current = next;
    recordEnding(this.handle, before, next);
    if (before.state !== next.state) this.hooks.stateChanged();
  }

  request(asked: LifecycleRequest): void {
    this.hooks.replan();
    this.advance(life.request(this.#current, asked, this.clock.monotonicMs()));
  }

  suspend(mayHaveRun: boolean, maxSeconds: number): void {
    const { pod, observed } = this.handle;
    const hasBegun = mayHaveRun || observed.runs.some((run) => !neverRan(run));
    this.request(life.shutdownRequest(pod, this.#current, hasBegun, maxSeconds));
  }

  /** Goes on with an ending that an earlier agent stored. */
  resumeEnding(failure: Failure): void {
    this.#move({ type: "terminate", failure, graceSeconds: life.isEvicted({ failure }) ? 0 : undefined });
  }

  /** A pod that is deleted, or that has a final status, ends. */
  endIfOver(hasFinalStatus: boolean): void {
    const { pod } = this.handle;
    if (hasFinalStatus) this.#move({ type: "terminate" });
    if (!pod.metadata.deletionTimestamp || this.isLingering) return;
    // Confirming the deletion of a pod that lingers sets its grace period to 0.
    const hasLingered = asksForHandover(pod) && pod.metadata.deletionGracePeriodSeconds === 0;
    const graceSeconds = hasLingered ? pod.spec.terminationGracePeriodSeconds : life.graceSecondsOf(pod);
    this.#move({ type: "terminate", graceSeconds });
  }

  /** For what is no news: it comes from the checkpoint or from the pod's source. */
  #move(asked: LifecycleRequest): void {
    this.#current = life.request(this.#current, asked, this.clock.monotonicMs());
    this.hooks.replan();
  }
}
