import { messageOf } from "../../system/errors.ts";
import { PULL_FAILED } from "../images/puller.ts";
import { type PodState, StepError } from "../managed-pod.ts";

interface Task {
  cancel: AbortController;
  done: boolean;
}

const PULL_RETRY = { firstMs: 10_000, capMs: 300_000 };
const OTHER_RETRY = { firstMs: 250, capMs: 60_000 };

/** Ids and port numbers differ from one try to the next, and each new text would cost an Event and a status. */
function gistOf(message: string): string {
  return message.replace(/[\da-f]{8,}|\d{4,}/g, "");
}

/** One pod's steps in flight. They run beside its loop, so that a slow one keeps no news from being acted on. */
export class Tasks {
  readonly #tasks = new Map<string, Task>();

  constructor(private readonly state: PodState) {}

  /** A task stays in here until it is reaped, so that it is not planned again from a look taken before it ended. */
  get busy(): ReadonlySet<string> {
    return new Set(this.#tasks.keys());
  }

  /** Forgets the tasks that are over, and gives their keys. */
  reap(): string[] {
    const over = [...this.#tasks].filter(([, { done }]) => done).map(([key]) => key);
    for (const key of over) this.#tasks.delete(key);
    return over;
  }

  cancel(matches: (key: string) => boolean): void {
    for (const [key, task] of this.#tasks) if (matches(key)) task.cancel.abort("no longer wanted");
  }

  /** When the task may next be tried, or never while it is in flight. */
  dueAtMs(key: string): number {
    return this.#tasks.has(key) ? Number.POSITIVE_INFINITY : (this.state.setbacks.get(key)?.retryAtMs ?? 0);
  }

  launch(key: string, work: (signal: AbortSignal) => Promise<void>, containerName?: string): void {
    const task: Task = { cancel: new AbortController(), done: false };
    this.#tasks.set(key, task);
    work(task.cancel.signal)
      .then(
        () => this.state.setbacks.delete(key),
        (error) => task.cancel.signal.aborted || this.#setBack(key, error, containerName),
      )
      .finally(() => {
        task.done = true;
        this.state.touch();
      });
  }

  #setBack(key: string, error: unknown, containerName: string | undefined): void {
    const { state } = this;
    const reason = error instanceof StepError ? error.reason : "FailedSync";
    const before = state.setbacks.get(key);
    const message = before && gistOf(before.message) === gistOf(messageOf(error)) ? before.message : messageOf(error);
    const count = (before?.count ?? 0) + 1;
    const { firstMs, capMs } = reason === PULL_FAILED ? PULL_RETRY : OTHER_RETRY;
    const retryAtMs = state.context.system.clock.monotonicMs() + Math.min(capMs, firstMs * 2 ** (count - 1));
    // The kubelet flips between the two reasons, and each flip would cost a write to the API server.
    const shown = reason === PULL_FAILED && count > 1 ? "ImagePullBackOff" : reason;
    state.setbacks.set(key, { reason: shown, message, count, retryAtMs });
    // The API server's authorizer may learn of a new pod a moment after its node does.
    if (reason === "FailedMount" && count === 1) return;
    // A failure that goes on is told ever more rarely.
    if (before?.message === message && !Number.isInteger(Math.log2(count))) return;
    state.tell("Warning", containerName && reason !== "ErrImageNeverPull" ? "Failed" : reason, message, containerName);
  }
}
