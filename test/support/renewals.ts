import { type Api, LEASES } from "./api.ts";
import { type UntilOptions, until } from "./wait.ts";

/** Watches a node's Lease as admin, from now on and across restarts of the API server. Call `stop` when done. */
export class Renewals {
  /** When each new `renewTime` was seen, by `performance.now()`. A Lease that exists already is not a renewal. */
  readonly times: number[] = [];
  readonly #stop = new AbortController();

  private constructor(private readonly node: string) {}

  static async record(api: Api, node: string): Promise<Renewals> {
    const renewals = new Renewals(node);
    const path = `${LEASES}?fieldSelector=metadata.name=${node}`;
    const { items, metadata } = await api.get(path);
    void renewals.#follow(api, path, metadata.resourceVersion, items[0]?.spec.renewTime);
    return renewals;
  }

  async #follow(api: Api, path: string, version: string, renewTime?: string): Promise<void> {
    while (!this.#stop.signal.aborted) {
      try {
        for await (const { type, object } of api.watch(`${path}&resourceVersion=${version}`, this.#stop.signal)) {
          version = type === "ERROR" ? "0" : object.metadata.resourceVersion;
          if (type === "ERROR" || type === "DELETED" || object.spec.renewTime === renewTime) continue;
          renewTime = object.spec.renewTime;
          this.times.push(performance.now());
        }
      } catch {
        // The API server is away, or we were stopped.
      }
      await Bun.sleep(100);
    }
  }

  /** The times between consecutive renewals. */
  get gapsMs(): number[] {
    return this.times.slice(1).map((time, index) => time - (this.times[index] ?? time));
  }

  /** Waits for `count` more renewals, and returns when the last one was seen. */
  next(count = 1, options: UntilOptions = {}): Promise<number> {
    const index = this.times.length + count - 1;
    return until(`${count} more renewals by ${this.node}`, () => this.times[index], { intervalMs: 10, ...options });
  }

  stop(): void {
    this.#stop.abort();
  }

  [Symbol.dispose](): void {
    this.stop();
  }
}
