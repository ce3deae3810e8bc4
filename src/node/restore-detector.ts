import type { Reachability } from "../kube/reachability.ts";
import type { ResourceVersionTracker } from "../kube/resource-versions.ts";
import type { LeaseObserver } from "./lease.ts";

/** Notices from the Lease's versions that etcd has been restored, and has every watch begin afresh. */
export class RestoreDetector implements LeaseObserver {
  /** The Lease's version after the last write that was answered. */
  #written = 0;
  /** The highest version that watches had seen when the present write set out. */
  #watched = 0;
  #followsBreak = false;

  constructor(
    private readonly versions: ResourceVersionTracker,
    reachability: Reachability,
  ) {
    reachability.resumed.subscribe(() => {
      this.#followsBreak = true;
    });
  }

  /** A Lease that is missing may only have been deleted, but to list afresh costs little. */
  read(version: number): void {
    if (version < this.#written) this.versions.rewind();
    this.#written = 0;
  }

  writing(): void {
    this.#watched = this.versions.latest;
  }

  /**
   * Only a write after a break is compared with what watches have seen, since a cluster may keep its Leases in an etcd of
   * their own, whose versions are always behind.
   */
  written(version: number): void {
    if (version < this.#written || (this.#followsBreak && version <= this.#watched)) this.versions.rewind();
    this.#written = version;
    this.#followsBreak = false;
  }
}
