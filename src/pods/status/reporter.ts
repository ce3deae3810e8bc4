import type { Settings } from "../../config/settings.ts";
import type { Api } from "../../kube/api.ts";
import type { Reachability } from "../../kube/reachability.ts";
import { StatusError } from "../../kube/status-error.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import type { Problem } from "../../problems/problem.ts";
import { IDLE_MS, onAbort, Wakeup } from "../../system/async.ts";
import type { Random } from "../../system/backoff.ts";
import { Backoff } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Lifecycle } from "../plan/lifecycle.ts";
import { endingOf, hasTerminated } from "../plan/lifecycle.ts";
import { isTerminal } from "../pod-api.ts";
import type { ApiPods } from "../sources/api-pods.ts";
import type { Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { fullName } from "../spec/traits.ts";
import { statusPatch } from "./patch.ts";

export interface ReporterParts {
  settings: Pick<Settings, "metered">;
  clock: Clock;
  random: Random;
  log: Log;
  problems: ProblemBoard;
  api: Api;
  reachability: Reachability;
  apiPods: Pick<ApiPods, "patchStatus" | "deletePod">;
}

/** A pod that starts or stops within this time costs one write, not several. */
const QUICK_MS = { usual: 1500, metered: 10_000 };
/** How long after a write the watch may still bring what came before it. */
const ECHO_MS = 10_000;

export interface Reported {
  /** Undefined until the runtime has been asked. */
  status(): PodStatus | undefined;
  lifecycle(): Lifecycle;
}

/** Keeps the API server's copy of one pod's status right, and deletes the object once the pod has gone. */
export class StatusReporter {
  readonly wakeup = new Wakeup();
  /** The pod itself, or its mirror. */
  #target: Pod | undefined;
  #written = { version: 0, atMs: 0 };
  #reported: PodStatus = {};
  #deleted = false;

  constructor(
    private readonly parts: ReporterParts,
    private readonly handle: PodHandle,
    private readonly source: Reported,
  ) {}

  /** What the API server holds, for the pod or for its mirror. */
  get reported(): PodStatus {
    return this.#reported;
  }

  /** Says whether the object is a new one, or has changed. */
  aim(target: Pod | undefined): boolean {
    if (target === this.#target) return false;
    const overtaken =
      target?.metadata.uid === this.#target?.metadata.uid &&
      Number(target?.metadata.resourceVersion) < this.#written.version &&
      this.parts.clock.monotonicMs() - this.#written.atMs < ECHO_MS;
    if (target && !overtaken) this.#reported = target.status;
    this.#target = target;
    this.wakeup.ring();
    return true;
  }

  async run(signal: AbortSignal): Promise<never> {
    const { api, clock, random, log, problems } = this.parts;
    const report = (found?: Problem): void => problems.report(`pod status ${this.handle.pod.metadata.uid}`, found);
    onAbort(signal, () => report());
    const backoff = new Backoff(random, 1000, 300_000);
    for (;;) {
      try {
        const waitMs = await this.#report(signal);
        backoff.reset();
        report();
        await this.wakeup.wait(clock, waitMs, signal);
      } catch (error) {
        signal.throwIfAborted();
        const level = backoff.failures === 4 ? "warn" : "debug";
        log[level]("cannot report a pod's status", { pod: fullName(this.handle.pod), cause: messageOf(error) });
        // A connection's troubles are the heartbeat's to report.
        if (backoff.failures >= 4 && error instanceof StatusError && error.status !== 401) report(error.problem);
        await api.backOff(backoff, error, signal);
      }
    }
  }

  /** Says how long to wait if there is no news. */
  async #report(signal: AbortSignal): Promise<number> {
    const { clock, reachability, apiPods, settings } = this.parts;
    const target = this.#target;
    const status = target && reachability.isReachable ? this.source.status() : undefined;
    if (!target || !status) return IDLE_MS;
    const nowMs = clock.monotonicMs();
    const ending = endingOf(this.source.lifecycle());
    const inTransit = ending ? !isTerminal(status) : status.phase === "Pending";
    // A pod that is being deleted already gets no traffic. One that ends for another reason must show it soon.
    const mayWait = settings.metered && (!ending || target.metadata.deletionTimestamp);
    const holdMs = (ending?.sinceMs ?? this.handle.createdAtMs) + QUICK_MS[mayWait ? "metered" : "usual"] - nowMs;
    if (inTransit && holdMs > 0) return Math.ceil(holdMs);
    const patch = statusPatch(this.#reported, status);
    if (patch) {
      const version = Number(await apiPods.patchStatus(target.metadata, patch, this.#with(status), signal));
      this.#written = { version, atMs: clock.monotonicMs() };
      // Once the watch has shown the write, that is the truth. But what the server drops must not be sent for ever.
      const shown = Number(this.#target?.metadata.resourceVersion) >= version;
      if (!shown || version === Number(target.metadata.resourceVersion)) this.#reported = this.#with(status);
      return 0;
    }
    const { deletionTimestamp, deletionGracePeriodSeconds } = target.metadata;
    const awaited = deletionTimestamp && deletionGracePeriodSeconds !== 0 && !this.handle.manifest;
    if (awaited && hasTerminated(this.source.lifecycle()) && !this.#deleted) {
      await apiPods.deletePod(target.metadata, signal);
      this.#deleted = true;
    }
    return IDLE_MS;
  }

  /** The server's status once ours is merged into it. */
  #with(status: PodStatus): PodStatus {
    const held = this.#reported;
    const ours = status.conditions ?? [];
    const others = (held.conditions ?? []).filter(({ type }) => !ours.some((each) => each.type === type));
    return { ...held, ...status, conditions: [...others, ...ours] };
  }
}
