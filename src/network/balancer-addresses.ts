import { Topic } from "../system/async.ts";
import { BoundedMap } from "../system/bounded-map.ts";
import type { Clock } from "../system/clock.ts";
import type { LookUp } from "../transport/dial/resolver.ts";

const FRESH_MS = 60_000;

/** The addresses of load balancers that have only a name. Lookups cost data, so only a caller's interest causes one. */
export class BalancerAddresses {
  readonly changed = new Topic();
  readonly #known = new BoundedMap<string, { ips: string[]; askedAtMs: number }>(1024);

  constructor(
    private readonly clock: Clock,
    private readonly lookUp: LookUp,
  ) {}

  readonly addressesOf = (hostname: string): string[] => this.#known.get(hostname)?.ips ?? [];

  /** While a lookup fails, the last addresses stay. */
  async refresh(hostname: string): Promise<void> {
    const askedAtMs = this.clock.monotonicMs();
    const old = this.#known.get(hostname);
    if (old && askedAtMs - old.askedAtMs < (old.ips.length > 0 ? FRESH_MS : FRESH_MS / 12)) return;
    const entry = { ips: old?.ips ?? [], askedAtMs };
    this.#known.set(hostname, entry);
    const ips = (await this.lookUp(hostname).catch(() => entry.ips)).toSorted();
    if (Bun.deepEquals(ips, entry.ips)) return;
    entry.ips = ips;
    this.changed.publish();
  }
}
