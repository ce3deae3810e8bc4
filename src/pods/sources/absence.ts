import { Backoff, type Random } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import type { PodId } from "../pod-api.ts";
import type { ApiPods } from "./api-pods.ts";

interface AbsenceParts {
  clock: Clock;
  random: Random;
  apiPods: Pick<ApiPods, "isGone">;
  stopping: AbortSignal;
}

/** Neither silence nor a list is enough to stop a pod: only a consistent read that lacks it is. This makes those reads. */
export class AbsenceChecks {
  /** By UID: when the API server may next be asked. */
  readonly #checks = new Map<string, { askAtMs: number; backoff: Backoff }>();

  constructor(
    private readonly parts: AbsenceParts,
    private readonly onAnswer: (pod: PodId, isGone: boolean) => void,
  ) {}

  get isIdle(): boolean {
    return this.#checks.size === 0;
  }

  /** Takes all the pods that are on the device and not in the list. Says how long to wait unless something changes. */
  check(absent: PodId[]): number {
    for (const uid of this.#checks.keys()) if (!absent.some((pod) => pod.uid === uid)) this.#checks.delete(uid);
    return Math.min(...absent.map((pod) => this.#ask(pod)));
  }

  #ask(pod: PodId): number {
    const { clock, random, apiPods, stopping } = this.parts;
    const check = this.#checks.get(pod.uid) ?? { askAtMs: 0, backoff: new Backoff(random, 2000, 300_000) };
    this.#checks.set(pod.uid, check);
    if (check.askAtMs > clock.monotonicMs()) return check.askAtMs - clock.monotonicMs();
    check.askAtMs = Infinity;
    const conclude = (isGone: boolean): void => {
      check.askAtMs = clock.monotonicMs() + check.backoff.nextMs();
      this.onAnswer(pod, isGone);
    };
    apiPods.isGone(pod, stopping).then(conclude, () => conclude(false));
    return Infinity;
  }
}
