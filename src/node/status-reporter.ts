import type { Settings } from "../config/settings.ts";
import type { Api, Call } from "../kube/api.ts";
import { NodeSchema } from "../kube/objects.ts";
import { isNotFound, StatusError } from "../kube/status-error.ts";
import { MAX_TRANSFER_MS } from "../kube/transfer-deadline.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { Wakeup } from "../system/async.ts";
import { Backoff, TokenBucket } from "../system/backoff.ts";
import type { Pulse } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import { isReady, type NodeView, nodePath } from "./node-view.ts";
import type { Observer } from "./observer.ts";
import type { ShownProblem } from "./problem-condition.ts";
import { statusPatch } from "./status.ts";

export interface ReporterParts {
  settings: Settings;
  system: Pick<System, "clock" | "random">;
  api: Api;
  view: NodeView;
  observer: Observer;
  problems: ProblemBoard;
  shownProblem: Pick<ShownProblem, "current">;
  nowMs(): number;
  /** Another device writes this Node too. Answering each of its writes would run up both data bills. */
  isContested(): boolean;
}

/** The longest back-off, with the longest Retry-After. */
const MAX_PAUSE_MS = 330_000;

export function statusCall(name: string, status: unknown): Call {
  return { method: "PATCH", path: `${nodePath(name)}/status`, patch: "strategic-merge", body: { status } };
}

/** Sends the Node's status when it differs from the Node in view, and now and then when it does not. */
export class StatusReporter {
  readonly #wakeup = new Wakeup();
  readonly #writes = new TokenBucket(10, 5000);
  readonly look = this.#wakeup.ring;
  #reportDueMs: number;
  #viewSuspect = false;

  constructor(private readonly parts: ReporterParts) {
    this.#reportDueMs = this.#nextReportMs();
    for (const topic of [parts.view.changed, parts.observer.resources.pressureChanged]) topic.subscribe(this.look);
  }

  /** Sends a report even if nothing has changed. */
  reportNow(): void {
    this.#reportDueMs = 0;
    this.look();
  }

  /** After an outage the Node may have been marked Unknown, and the watch may be slow to say so. */
  rereadNode(): void {
    this.#viewSuspect = true;
    this.look();
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { settings, system, api, problems } = this.parts;
    const backoff = new Backoff(system.random, 500, 30_000);
    for (;;) {
      try {
        await this.#turn(signal, pulse);
        problems.report("status", undefined);
        backoff.reset();
        pulse(settings.nodeStatusUpdateFrequency);
        await this.#wakeup.wait(system.clock, settings.nodeStatusUpdateFrequency, signal);
      } catch (error) {
        signal.throwIfAborted();
        if (isNotFound(error)) this.#viewSuspect = true;
        // The heartbeat reports connection problems.
        else
          problems.report("status", error instanceof StatusError && error.status !== 401 ? error.problem : undefined);
        pulse(MAX_PAUSE_MS);
        await api.backOff(backoff, error, signal);
      }
    }
  }

  async #turn(signal: AbortSignal, pulse: Pulse): Promise<void> {
    const { settings, system, api, view, observer, nowMs, isContested } = this.parts;
    // Only a hung disk or mount makes this slow.
    pulse(settings.nodeStatusUpdateFrequency);
    const observed = await observer.observe();
    pulse(2 * MAX_TRANSFER_MS);
    if (this.#viewSuspect) await view.refresh(signal);
    this.#viewSuspect = false;
    if (!view.node) return;
    const problem = this.parts.shownProblem.current;
    const { changed, status } = statusPatch(settings, { ...observed, problem }, view.node.status, nowMs());
    const urgent = changed && !(isContested() && isReady(view.node));
    const dueMs = this.#reportDueMs;
    if (!urgent && system.clock.monotonicMs() < dueMs) return;
    if (!this.#writes.take(system.clock.monotonicMs())) return;
    const call = statusCall(view.name, status);
    this.#reportDueMs = this.#nextReportMs();
    try {
      if (changed) view.observe(await api.call(call, NodeSchema, signal));
      else await api.write(call, signal);
    } catch (error) {
      this.#reportDueMs = Math.min(dueMs, this.#reportDueMs);
      throw error;
    }
  }

  #nextReportMs(): number {
    const { system, settings } = this.parts;
    return system.clock.monotonicMs() + settings.nodeStatusReportFrequency * (0.96 + system.random() * 0.04);
  }
}
