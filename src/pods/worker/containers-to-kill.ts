import type { PodHandle } from "../managed-pod.ts";
import { type KillReason, SHUTDOWN_KILL } from "../plan/runtime-state.ts";
import { endedWithDevice, isCutShort } from "../plan/sync-input.ts";

/** The runs that limpet stops, or has stopped, though their pod goes on. Their exits are not their own. */
export class ContainersToKill {
  readonly #reasons = new Map<string, KillReason>();

  constructor(
    private readonly handle: PodHandle,
    stored: string[],
    /** An earlier agent stored that the pod is being deleted, so that agent may have stopped its containers. */
    private readonly wasBeingDeleted: boolean,
  ) {
    for (const id of stored) this.add(id, SHUTDOWN_KILL);
  }

  /** By run id. */
  get reasons(): ReadonlyMap<string, KillReason> {
    return this.#reasons;
  }

  /** The runs whose exit with 0 a later agent must not take for a success. */
  get cutShort(): string[] {
    const input = { pod: this.handle.pod, containersToKill: this.#reasons };
    return [...this.#reasons.keys()].filter((id) => isCutShort(input, id));
  }

  add(runId: string, reason: KillReason): void {
    this.#reasons.set(runId, reason);
  }

  /** For this agent's first observation of the pod. */
  addEndedWithDevice(): void {
    if (this.wasBeingDeleted) return;
    for (const { id } of endedWithDevice(this.handle.pod, this.handle.observed)) this.add(id, SHUTDOWN_KILL);
  }

  /** Forgets the runs that are gone. */
  prune(): void {
    for (const id of this.#reasons.keys())
      if (!this.handle.observed.runs.some((run) => run.id === id)) this.#reasons.delete(id);
  }
}
