import type { Settings } from "../config/settings.ts";
import type { Api, Call } from "../kube/api.ts";
import { type Node, NodeSchema } from "../kube/objects.ts";
import { isNotFound, StatusError } from "../kube/status-error.ts";
import { MAX_TRANSFER_MS } from "../kube/transfer-deadline.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import { Wakeup } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import type { Pulse } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import type { LeaseRenewal } from "./heartbeat.ts";
import { type NodeView, nodePath } from "./node-view.ts";
import type { NodeObserver } from "./observer.ts";
import { ShownProblem } from "./problem-condition.ts";
import { INSTANCE_ANNOTATION } from "./registration.ts";
import { type Observation, statusPatch } from "./status.ts";
import { StatusPace } from "./status-pace.ts";

export interface NodeStatusReporterParts {
  settings: Settings;
  system: Pick<System, "clock" | "random">;
  api: Api;
  view: NodeView;
  observer: NodeObserver;
  problems: ProblemBoard;
  nowMs(): number;
}

/** The longest back-off, with the longest Retry-After. */
const MAX_PAUSE_MS = 600_000;

export function statusCall(name: string, status: unknown): Call {
  return { method: "PATCH", path: `${nodePath(name)}/status`, patch: "strategic-merge", body: { status } };
}

/** Sends the Node's status when it differs from the Node in view, and now and then when it does not. */
export class NodeStatusReporter {
  readonly #wakeup = new Wakeup();
  readonly #pace: StatusPace;
  readonly #shownProblem: ShownProblem;
  /** Compares the status with the Node now, in place of at the next period. */
  readonly reconcile = this.#wakeup.ring;
  #reportDueMs: number;
  #reportsOwed = 0;
  #viewMayBeStale = false;
  /** The Node was found without limpet's annotation, and this agent has not written its status yet. */
  #isTakingOver: boolean | undefined;

  constructor(private readonly parts: NodeStatusReporterParts) {
    const { settings, view, observer } = parts;
    this.#pace = new StatusPace(settings.metered);
    this.#shownProblem = new ShownProblem(settings.metered ? 3_600_000 : 1_800_000);
    this.#reportDueMs = this.#nextReportMs();
    observer.resources.pressureChanged.subscribe(this.reconcile);
    view.changed.subscribe(() => {
      if (view.node) this.#isTakingOver ??= !view.node.metadata.annotations[INSTANCE_ANNOTATION];
      this.reconcile();
    });
  }

  /** After an outage the Node may have been marked Unknown, and the watch may be slow to say so. */
  rereadNode(): void {
    this.#viewMayBeStale = true;
    this.reconcile();
  }

  afterRenewal({ gapMs, failures, wentBack }: LeaseRenewal): void {
    const { settings, system, problems } = this.parts;
    const shown = this.#shownProblem.current?.code;
    this.#shownProblem.update(problems.list(), failures > 0, system.clock.monotonicMs());
    if (this.#shownProblem.current?.code !== shown) this.reconcile();
    // The node controller ignores renewals that are older than one it has seen, until the status is next written. It may
    // see the Lease and the Node in either order, so the status is sent after this renewal and after the next. A twin's
    // renewals keep the Node alive without that.
    if (wentBack) this.#reportsOwed = this.#hasTwin() ? 0 : 2;
    if (this.#reportsOwed > 0) {
      this.#reportsOwed--;
      this.#reportDueMs = 0;
      this.reconcile();
    }
    const wasAway = gapMs > settings.heartbeatMs + 15_000 || (failures > 0 && gapMs > 3 * settings.heartbeatMs);
    if (wasAway) this.rereadNode();
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { settings, system, api, view, problems } = this.parts;
    const backoff = new Backoff(system.random, 500, 30_000, 300_000);
    for (;;) {
      try {
        // Only a hung disk or mount makes this slow.
        pulse(settings.nodeStatusUpdateFrequency);
        const observed = await this.#observe();
        pulse(2 * MAX_TRANSFER_MS);
        if (this.#viewMayBeStale) await view.refresh(signal);
        this.#viewMayBeStale = false;
        if (view.node) await this.#report({ ...observed, isTakingOver: this.#isTakingOver }, view.node.status, signal);
        problems.report("status", undefined);
        backoff.reset();
        pulse(settings.nodeStatusUpdateFrequency);
        await this.#wakeup.wait(system.clock, settings.nodeStatusUpdateFrequency, signal);
      } catch (error) {
        signal.throwIfAborted();
        if (isNotFound(error)) this.#viewMayBeStale = true;
        // The heartbeat reports connection problems.
        else
          problems.report("status", error instanceof StatusError && error.status !== 401 ? error.problem : undefined);
        pulse(MAX_PAUSE_MS);
        await api.backOff(backoff, error, signal);
      }
    }
  }

  async #observe(): Promise<Observation> {
    const { settings, observer, problems } = this.parts;
    const observed = await observer.observe();
    const cannotStorePods =
      Boolean(settings.containerRuntimeEndpoint) &&
      problems.list().some(({ code }) => code === "state-unwritable" || code === "checkpoint-unwritable");
    return { ...observed, cannotStorePods, problem: this.#shownProblem.current };
  }

  async #report(observed: Observation, held: Node["status"], signal: AbortSignal): Promise<void> {
    const { settings, system, api, view, problems, nowMs } = this.parts;
    const { changed, status } = statusPatch(settings, observed, held, nowMs());
    const whole = statusPatch(settings, { ...observed, problem: null }, undefined, 0);
    // A twin that goes may have had the last word.
    const wanted = { whole, problem: observed.problem?.code, hasTwin: this.#hasTwin() };
    const dueMs = this.#reportDueMs;
    const isDue = system.clock.monotonicMs() >= dueMs;
    if (!changed) this.#pace.agreed(wanted);
    const cause = isDue || !changed ? "change" : this.#pace.causeOf(wanted, held);
    const budget = this.#pace.budgets[cause];
    const writes = (changed || isDue) && budget.take(system.clock.monotonicMs());
    if (!changed) problems.report("status fight", undefined);
    else if (cause === "correction" && !writes) {
      const message = `something else keeps overwriting the status of the Node ${view.name}`;
      problems.report("status fight", problem("node-status-overwritten", message));
    }
    if (!writes) return;
    const call = statusCall(view.name, status);
    this.#reportDueMs = this.#nextReportMs();
    try {
      if (changed) view.observe(await api.call(call, NodeSchema, signal));
      else await api.write(call, signal);
      this.#pace.agreed(wanted);
      this.#isTakingOver = false;
    } catch (error) {
      // The back-off paces failures.
      budget.giveBack();
      this.#reportDueMs = Math.min(dueMs, this.#reportDueMs);
      throw error;
    }
  }

  #hasTwin(): boolean {
    return this.parts.problems.list().some(({ code }) => code === "node-name-in-use");
  }

  #nextReportMs(): number {
    const { system, settings } = this.parts;
    return system.clock.monotonicMs() + settings.nodeStatusReportFrequency * (0.96 + system.random() * 0.04);
  }
}
