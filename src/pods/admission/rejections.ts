import type { EventSink } from "../../kube/events.ts";
import { TokenBucket } from "../../system/backoff.ts";
import { BoundedMap } from "../../system/bounded-map.ts";
import { formatDuration } from "../../values/duration.ts";
import { type PodId, subjectOf } from "../pod-api.ts";

type Rejected = PodId & { ownerReferences?: { uid: string }[] | undefined; generation?: number | undefined };
type Why = { reason: string; message: string };

const PER_OWNER = { burst: 5, refillMs: 900_000 };
const OVERALL = { burst: 100, refillMs: 300_000 };
const MAX_OWNERS = 256;

/**
 * Paces rejections. A controller replaces a pod as soon as it has failed, and each round costs data. A pod that is
 * left Pending is not replaced, so holding back its rejection holds back the whole round.
 */
export class Rejections {
  readonly #byOwner = new BoundedMap<string, TokenBucket>(MAX_OWNERS);
  readonly #overall = new TokenBucket(OVERALL.burst, OVERALL.refillMs);
  readonly #announced = new Set<string>();

  constructor(private readonly events: EventSink) {}

  /** How long the pod's rejection must wait. One that waits is told why, once, in an Event. */
  waitMs(pod: Rejected, why: Why, nowMs: number): number {
    const waitMs = this.#turnInMs(pod, nowMs);
    if (waitMs > 0 && !this.#announced.has(pod.uid)) {
      this.#announced.add(pod.uid);
      const message = `${why.message}. To save data, the pod stays Pending for ${formatDuration(waitMs)} or more`;
      this.events.record(subjectOf(pod), "Warning", why.reason, message);
    }
    return waitMs;
  }

  /** Counts a rejection, posts its Event, and gives the status that the pod is to have. */
  reject(pod: Rejected, why: Why, nowMs: number): Why & { phase: string; observedGeneration: number | undefined } {
    this.#count(pod, nowMs);
    this.forget(pod.uid);
    this.events.record(subjectOf(pod), "Warning", why.reason, why.message);
    return {
      phase: "Failed",
      reason: why.reason,
      message: `Pod was rejected: ${why.message}`,
      observedGeneration: pod.generation,
    };
  }

  /** For a pod whose fault shows only after its admission. Says whether it may fail now, and if so counts that. */
  takeTurn(pod: Rejected, nowMs: number): boolean {
    if (this.#turnInMs(pod, nowMs) > 0) return false;
    this.#count(pod, nowMs);
    return true;
  }

  forget(uid: string): void {
    this.#announced.delete(uid);
  }

  #turnInMs(pod: Rejected, nowMs: number): number {
    const owner = this.#byOwner.get(pod.ownerReferences?.[0]?.uid ?? "");
    return Math.max(owner?.waitMs(nowMs) ?? 0, this.#overall.waitMs(nowMs));
  }

  #count(pod: Rejected, nowMs: number): void {
    const owner = pod.ownerReferences?.[0]?.uid;
    if (owner) {
      const bucket = this.#byOwner.get(owner) ?? new TokenBucket(PER_OWNER.burst, PER_OWNER.refillMs);
      bucket.take(nowMs);
      this.#byOwner.set(owner, bucket);
    }
    this.#overall.take(nowMs);
  }
}
