import { Topic } from "../system/async.ts";

/** `unknown` lasts from the start until the first request has succeeded or failed. */
export type ReachabilityState = "unknown" | "reachable" | "unreachable";

/**
 * The one answer to "is the API server there?". Any request that succeeds says yes. A request that gets no reply, or a
 * heartbeat that fails, says no. It does not say that any watch has caught up.
 */
export class Reachability {
  /** Published when `state` changes. */
  readonly changed = new Topic();
  /**
   * Published after a break: on a new connection, and when heartbeats succeed again, since behind a balancer the
   * connection can outlast an outage. What failed is then worth another try at once.
   */
  readonly resumed = new Topic();
  #state: ReachabilityState = "unknown";

  constructor(connected?: Topic) {
    connected?.subscribe(() => this.resumed.publish());
  }

  get state(): ReachabilityState {
    return this.#state;
  }

  get isReachable(): boolean {
    return this.#state === "reachable";
  }

  set(state: "reachable" | "unreachable"): void {
    if (state === this.#state) return;
    this.#state = state;
    this.changed.publish();
  }
}
