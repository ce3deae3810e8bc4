import type { Settings } from "../../config/settings.ts";
import type { Api } from "../../kube/api.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import { onAbort, Wakeup } from "../../system/async.ts";
import type { Random } from "../../system/backoff.ts";
import { Backoff, TokenBucket } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Lifecycle } from "../plan/lifecycle.ts";
import { endingOf, hasTerminated } from "../plan/lifecycle.ts";
import { isTerminal, LASTING_REFUSALS, writeProblem } from "../pod-api.ts";
import type { ApiPods } from "../sources/api-pods.ts";
import type { Pod } from "../spec/pod.ts";
import { isResizeCondition, type PodStatus } from "../spec/pod-status.ts";
import { fullName } from "../spec/traits.ts";
import { statusPatch } from "./patch.ts";

interface ReporterParts {
  settings: Pick<Settings, "metered">;
  clock: Clock;
  random: Random;
  log: Log;
  problems: ProblemBoard;
  api: Api;
  view: Pick<NodeView, "node" | "changed">;
  apiPods: Pick<ApiPods, "patchStatus" | "deletePod">;
}

/** A pod that starts or stops within this time costs one write, not several. */
const QUICK_MS = { usual: 1500, metered: 10_000 };
/** How long after a write the watch may still bring what came before it. */
const ECHO_MS = 10_000;
/** For a status that keeps changing, as when a readiness probe flaps. */
const WRITES = { burst: 30, refillMs: 20_000 };
/** For writing the same status again because another writer has changed it. */
const CORRECTIONS = { burst: 5, refillMs: 1_800_000 };

/** Leaves out what is copied from the server's status, which differs when another writer has been at that. */
function gistOf(status: PodStatus): number | bigint {
  const isCopied = (key: string): boolean => /^(lastTransitionTime|startedAt|finishedAt|qosClass)$/.test(key);
  return Bun.hash(JSON.stringify(status, (key, value) => (isCopied(key) ? undefined : value)));
}

/** How long to wait unless something changes, and what is wrong meanwhile. */
interface Pause {
  waitMs: number;
  problem?: Problem | undefined;
}

interface StatusSource {
  /** Undefined until the runtime has been asked. */
  status(): PodStatus | undefined;
  readonly lifecycle: Lifecycle;
  /** It runs on after its deletion, which is confirmed at once so that its successor is made. */
  readonly isLingering: boolean;
}

/** Keeps the API server's copy of one pod's status right, and deletes the object once the pod has gone. */
export class PodStatusReporter {
  readonly wakeup = new Wakeup();
  /** The pod itself, or its mirror. */
  #target: Pod | undefined;
  #written = { version: 0, atMs: 0 };
  #reported: PodStatus = {};
  #deleted = false;
  /** Stands for the last write. To write the same again is a correction. */
  #lastWrite: string | undefined;
  readonly #writes = new TokenBucket(WRITES.burst, WRITES.refillMs);
  readonly #corrections = new TokenBucket(CORRECTIONS.burst, CORRECTIONS.refillMs);

  constructor(
    private readonly parts: ReporterParts,
    private readonly handle: PodHandle,
    private readonly source: StatusSource,
  ) {}

  /** What the API server holds, for the pod or for its mirror. */
  get reported(): PodStatus {
    return this.#reported;
  }

  /** Says whether the object is a new one, or has changed. */
  setTarget(target: Pod | undefined): boolean {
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
    const { api, clock, random, log, view } = this.parts;
    onAbort(signal, () => this.#showProblem(undefined));
    onAbort(signal, view.changed.subscribe(this.wakeup.ring));
    const backoff = new Backoff(random, 1000, 300_000);
    for (;;) {
      try {
        const pause = await this.#report(signal);
        backoff.reset();
        this.#showProblem(pause.problem);
        await this.wakeup.wait(clock, Math.ceil(pause.waitMs), signal);
      } catch (error) {
        signal.throwIfAborted();
        const level = backoff.failures === LASTING_REFUSALS ? "warn" : "debug";
        log[level]("cannot report a pod's status", { pod: fullName(this.handle.pod), cause: messageOf(error) });
        const found = writeProblem(api, this.handle.pod.metadata, error);
        if (found && backoff.failures >= LASTING_REFUSALS) this.#showProblem(found);
        await api.backOff(backoff, error, signal);
      }
    }
  }

  #showProblem(found: Problem | undefined): void {
    this.parts.problems.report(`pod status ${this.handle.pod.metadata.uid}`, found);
  }

  async #report(signal: AbortSignal): Promise<Pause> {
    const { clock, api, settings } = this.parts;
    const { lifecycle } = this.source;
    const target = this.#target;
    const status = target && api.reachability.isReachable ? this.source.status() : undefined;
    if (!target || !status) return { waitMs: Infinity };
    if (this.source.isLingering) return this.#confirmDeletion(target, signal);
    const ending = endingOf(lifecycle);
    const inTransit = ending ? !isTerminal(status) : status.phase === "Pending";
    // A pod that is being deleted already gets no traffic. One that ends for another reason must show it soon.
    const mayWait = settings.metered && (!ending || target.metadata.deletionTimestamp);
    const holdUntilMs = (ending?.sinceMs ?? this.handle.createdAtMs) + QUICK_MS[mayWait ? "metered" : "usual"];
    if (inTransit && holdUntilMs > clock.monotonicMs()) return { waitMs: holdUntilMs - clock.monotonicMs() };
    const patch = statusPatch(this.#reported, status);
    if (patch) return this.#write(target, patch, status, signal);
    return hasTerminated(lifecycle) ? this.#confirmDeletion(target, signal) : { waitMs: Infinity };
  }

  async #confirmDeletion({ metadata }: Pod, signal: AbortSignal): Promise<Pause> {
    const awaited = metadata.deletionTimestamp && metadata.deletionGracePeriodSeconds !== 0 && !this.handle.manifest;
    if (awaited && !this.#deleted) {
      await this.parts.apiPods.deletePod(metadata, signal);
      this.#deleted = true;
    }
    return { waitMs: Infinity };
  }

  async #write({ metadata }: Pod, patch: unknown, status: PodStatus, signal: AbortSignal): Promise<Pause> {
    const { clock, view, apiPods } = this.parts;
    // The control plane marks pods unready whenever their Node is. Undoing that, once each time, is no correction.
    const ready = view.node?.status.conditions.find(({ type }) => type === "Ready");
    const write = `${metadata.uid} ${ready?.lastTransitionTime} ${gistOf(status)}`;
    const isCorrection = write === this.#lastWrite;
    const allowance = isCorrection ? this.#corrections : this.#writes;
    const waitMs = allowance.waitMs(clock.monotonicMs());
    if (waitMs > 0) {
      const message = `another writer keeps changing the status of the pod ${fullName(this.handle.pod)}`;
      return { waitMs, problem: isCorrection ? problem("pod-status-contested", message) : undefined };
    }
    const version = Number(await apiPods.patchStatus(metadata, patch, this.#with(status), signal));
    allowance.take(clock.monotonicMs());
    this.#lastWrite = write;
    this.#written = { version, atMs: clock.monotonicMs() };
    // Once the watch has shown the write, that is the truth. But what the server drops must not be sent for ever.
    const shown = Number(this.#target?.metadata.resourceVersion) >= version;
    if (!shown || version === Number(metadata.resourceVersion)) this.#reported = this.#with(status);
    return { waitMs: 0 };
  }

  /** The server's status once ours is merged into it. */
  #with(status: PodStatus): PodStatus {
    const held = this.#reported;
    const ours = status.conditions ?? [];
    const others = (held.conditions ?? []).filter(
      (it) => !isResizeCondition(it) && !ours.some(({ type }) => type === it.type),
    );
    return { ...held, ...status, conditions: [...others, ...ours] };
  }
}
