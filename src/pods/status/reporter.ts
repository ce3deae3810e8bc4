import { Wakeup } from "../../system/async.ts";
import { Backoff } from "../../system/backoff.ts";
import { messageOf } from "../../system/errors.ts";
import { IDLE_MS } from "../context.ts";
import type { PodState } from "../managed-pod.ts";
import { deletePod } from "../pod-api.ts";
import type { Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { fullName } from "../spec/traits.ts";
import { statusPatch } from "./generate.ts";

/** A pod that starts or stops within this time costs one write, not several. */
const QUICK_MS = { usual: 1500, metered: 10_000 };
/** How long after a write the watch may still bring what came before it. */
const ECHO_MS = 10_000;

export interface Reported {
  /** Undefined until the runtime has been asked. */
  status(): PodStatus | undefined;
  /** Nothing of the pod runs or is mounted. */
  readonly vacated: boolean;
}

/** Keeps the API server's copy of one pod's status right, and deletes the object once the pod has gone. */
export class Reporter {
  readonly wakeup = new Wakeup();
  /** The pod itself, or its mirror. */
  #target: Pod | undefined;
  #written = { version: 0, atMs: 0 };
  #endingSinceMs: number | undefined;
  #deleted = false;

  constructor(
    private readonly state: PodState,
    private readonly source: Reported,
  ) {}

  /** Says whether the object is a new one, or has changed. */
  aim(target: Pod | undefined): boolean {
    if (target === this.#target) return false;
    const overtaken =
      target?.metadata.uid === this.#target?.metadata.uid &&
      Number(target?.metadata.resourceVersion) < this.#written.version &&
      this.state.context.system.clock.monotonicMs() - this.#written.atMs < ECHO_MS;
    if (target && !overtaken) this.state.serverStatus = target.status;
    this.#target = target;
    this.wakeup.ring();
    return true;
  }

  async run(signal: AbortSignal): Promise<never> {
    const { api, system, log } = this.state.context;
    const backoff = new Backoff(system.random, 1000, 300_000);
    for (;;) {
      try {
        const waitMs = await this.#report(signal);
        backoff.reset();
        await this.wakeup.wait(system.clock, waitMs, signal);
      } catch (error) {
        signal.throwIfAborted();
        const level = backoff.failures === 4 ? "warn" : "debug";
        log[level]("cannot report a pod's status", { pod: fullName(this.state.pod), cause: messageOf(error) });
        await api.backOff(backoff, error, signal);
      }
    }
  }

  /** Says how long to wait if there is no news. */
  async #report(signal: AbortSignal): Promise<number> {
    const { state } = this;
    const { api, apiPods, settings, system } = state.context;
    const target = this.#target;
    const status = target && state.online ? this.source.status() : undefined;
    if (!target || !status) return IDLE_MS;
    const nowMs = system.clock.monotonicMs();
    if (state.ending) this.#endingSinceMs ??= nowMs;
    const inTransit = state.ending ? !state.finalStatus : status.phase === "Pending";
    // A pod that is being deleted already gets no traffic. One that ends for another reason must show it soon.
    const mayWait = settings.metered && (!state.ending || target.metadata.deletionTimestamp);
    const holdMs = (this.#endingSinceMs ?? state.createdAtMs) + QUICK_MS[mayWait ? "metered" : "usual"] - nowMs;
    if (inTransit && holdMs > 0) return Math.ceil(holdMs);
    const patch = statusPatch(state.serverStatus, status);
    if (patch) {
      const version = Number(await apiPods.patchStatus(target.metadata, patch, this.#with(status), signal));
      this.#written = { version, atMs: system.clock.monotonicMs() };
      // Once the watch has shown the write, that is the truth. But what the server drops must not be sent for ever.
      const shown = Number(this.#target?.metadata.resourceVersion) >= version;
      if (!shown || version === Number(target.metadata.resourceVersion)) state.serverStatus = this.#with(status);
      return 0;
    }
    const { deletionTimestamp, deletionGracePeriodSeconds } = target.metadata;
    const awaited = deletionTimestamp && deletionGracePeriodSeconds !== 0 && !state.record.manifest;
    if (awaited && this.source.vacated && !this.#deleted) {
      await deletePod(api, target.metadata, signal);
      this.#deleted = true;
    }
    return IDLE_MS;
  }

  /** The server's status once ours is merged into it. */
  #with(status: PodStatus): PodStatus {
    const held = this.state.serverStatus;
    const ours = status.conditions ?? [];
    const others = (held.conditions ?? []).filter(({ type }) => !ours.some((each) => each.type === type));
    return { ...held, ...status, conditions: [...others, ...ours] };
  }
}
