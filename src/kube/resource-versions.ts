import { Topic } from "../system/async.ts";

/** How far the cluster's history has been seen to go. A restore of etcd takes it back. */
export class ResourceVersionTracker {
  /** Published after a restore. Every resourceVersion that is held is then worthless. */
  readonly rewound = new Topic();
  #latest = 0;

  /** The highest resourceVersion of any list or watch. A later write gets a higher one. */
  get latest(): number {
    return this.#latest;
  }

  saw(version: string): void {
    this.#latest = Math.max(this.#latest, Number(version) || 0);
  }

  rewind(): void {
    this.#latest = 0;
    this.rewound.publish();
  }
}
