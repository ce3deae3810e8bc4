import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { PULL_FAILED } from "../images/puller.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Observed } from "../plan/runtime-state.ts";
import type { Progress, RetryState, Step } from "../plan/steps.ts";
import { isNeededOnce, isStart, keyOf, StepError, startKey, targetOf } from "../plan/steps.ts";

/** A step is stuck after this many tries, or after tries that have taken this long. */
const STUCK = { tries: 3, afterMs: 30_000 };
const PULL_RETRY = { firstMs: 10_000, capMs: 300_000 };
const OTHER_RETRY = { firstMs: 250, capMs: 60_000 };

/** Ids and port numbers differ from one try to the next, and each new text would cost an Event and a status. */
function gistOf(message: string): string {
  return message.replace(/[\da-f]{8,}|\d{4,}/g, "");
}

/** When a step that only waits for the runtime should long be over. A pull, a hook or a volume may take any time. */
function overdueAtMs(step: Step, beganMs: number): number | undefined {
  if (step.kind === "stop") return step.killAtMs && Math.max(beganMs, step.killAtMs) + STUCK.afterMs;
  const isBrief = ["start-sandbox", "stop-sandbox", "remove-sandbox", "remove"].includes(step.kind);
  return isBrief ? beganMs + STUCK.afterMs : undefined;
}

/** Runs one pod's steps beside its loop, so that a slow one delays no other decision. */
export class Tasks implements Progress {
  /** A step stays in here until it is reaped, so that it is not planned again from an observation made before it ended. */
  readonly busy = new Map<string, Step>();
  readonly done = new Map<string, Step>();
  readonly retries = new Map<string, RetryState>();
  /** `retryAtOnce` is set if `retryNow` comes while the step is in flight. */
  readonly #running = new Map<string, { cancel: AbortController; retryAtOnce: boolean; isOverdue: boolean }>();

  constructor(
    private readonly clock: Clock,
    private readonly handle: PodHandle,
    private readonly onChange: () => void,
  ) {}

  launch(step: Step, work: (signal: AbortSignal) => Promise<void>): void {
    const key = keyOf(step);
    const cancel = new AbortController();
    const beganMs = this.clock.monotonicMs();
    this.busy.set(key, step);
    this.#running.set(key, { cancel, retryAtOnce: false, isOverdue: false });
    const dueMs = overdueAtMs(step, beganMs);
    const stopTimer = dueMs ? this.clock.after(dueMs - beganMs, () => this.#noteOverdue(step, beganMs)) : undefined;
    work(cancel.signal)
      .then(
        () => {
          this.retries.delete(key);
          if (isNeededOnce(step)) this.done.set(key, step);
        },
        (error) => (cancel.signal.aborted ? this.retries.delete(key) : this.#fail(step, error, beganMs)),
      )
      .finally(() => {
        stopTimer?.();
        if (this.#running.get(key)?.retryAtOnce) this.retryNow(key);
        this.#running.delete(key);
        this.onChange();
      });
  }

  /** Gives the steps that have ended since the last call. */
  reap(): Step[] {
    const over = [...this.busy].filter(([key]) => !this.#running.has(key));
    for (const [key] of over) this.busy.delete(key);
    return over.map(([, step]) => step);
  }

  /** Aborts a step if it is in flight, and forgets its failures. */
  cancel(key: string): void {
    const task = this.#running.get(key);
    task?.cancel.abort("no longer wanted");
    // A call that makes something is seen through, and holds the pod until it returns.
    if (!task?.isOverdue) this.retries.delete(key);
  }

  /** Ends the back-off of one step, or of all. */
  retryNow(key?: string): void {
    for (const [each, retry] of this.retries) if (each === (key ?? each)) retry.retryAtMs = 0;
    for (const [each, task] of this.#running) if (each === (key ?? each)) task.retryAtOnce = true;
  }

  forgetFailures(key: string): void {
    this.retries.delete(key);
  }

  /** Forgets what no longer bears on the pod, given what the runtime has of it now. */
  prune({ sandboxes, runs }: Observed): void {
    const isGone = (id?: string): boolean => id !== undefined && ![...sandboxes, ...runs].some((it) => it.id === id);
    for (const [key, step] of this.done) if (isGone(targetOf(step))) this.done.delete(key);
    for (const [key, { step }] of this.retries) if (isGone(targetOf(step))) this.retries.delete(key);
    if (sandboxes[0]?.ready) this.retries.delete("start-sandbox");
    // A start whose answer was lost may have worked after all.
    for (const run of runs) if (run.state === "running") this.retries.delete(startKey(run.name));
  }

  /** A call that hangs, as in a network plugin, fails only after minutes. It is left to run, and counts as stuck. */
  #noteOverdue(step: Step, sinceMs: number): void {
    const key = keyOf(step);
    const task = this.#running.get(key);
    if (task) task.isOverdue = true;
    const reason = step.kind === "start-sandbox" ? "FailedCreatePodSandBox" : "FailedSync";
    const message = `the container runtime has not answered for ${STUCK.afterMs / 1000} s`;
    const first = { step, count: 0, retryAtMs: 0, sinceMs };
    this.retries.set(key, { ...first, ...this.retries.get(key), reason, message, stuck: true });
    this.onChange();
  }

  #fail(step: Step, error: unknown, beganMs: number): void {
    const reason = error instanceof StepError ? error.reason : "FailedSync";
    const before = this.retries.get(keyOf(step));
    const message = before && gistOf(before.message) === gistOf(messageOf(error)) ? before.message : messageOf(error);
    const count = (before?.count ?? 0) + 1;
    const { firstMs, capMs } = reason === PULL_FAILED ? PULL_RETRY : OTHER_RETRY;
    const retryAtMs = this.clock.monotonicMs() + Math.min(capMs, firstMs * 2 ** (count - 1));
    // The kubelet flips between the two reasons, and each flip would cost a write to the API server.
    const shown = reason === PULL_FAILED && count > 1 ? "ImagePullBackOff" : reason;
    const sinceMs = before?.sinceMs ?? beganMs;
    const stuck = count >= STUCK.tries || this.clock.monotonicMs() - sinceMs >= STUCK.afterMs;
    this.retries.set(keyOf(step), { step, reason: shown, message, count, retryAtMs, sinceMs, stuck });
    // The API server's authorizer may learn of a new pod a moment after its node does.
    if (reason === "FailedMount" && count === 1) return;
    // A removal that fails holds nothing back, and is shown as a problem if it lasts.
    if (step.kind.startsWith("remove") || (step.kind === "tear-down" && step.resource !== "volumes")) return;
    // A failure to start that goes on is told ever more rarely, and one to stop only once.
    const isStarting = isStart(step) || step.kind === "set-up";
    if (before?.message === message && !(isStarting && Number.isInteger(Math.log2(count)))) return;
    const name = "container" in step ? step.container.name : undefined;
    const isPlainFailure = reason === PULL_FAILED || (name && reason !== "ErrImageNeverPull");
    this.handle.recordEvent("Warning", isPlainFailure ? "Failed" : reason, message, name);
  }
}
