/** Which port is which node's. It is stored in ConfigMaps, one for each thousand ports, as `PORT: NODE`. */
import * as v from "valibot";
import type { Api } from "../../kube/api.ts";
import { path } from "../../kube/paths.ts";
import { hasStatus } from "../../kube/status-error.ts";
import type { KnownNode } from "./nodes.ts";

export interface PortRange {
  first: number;
  last: number;
}

/** Its value is the format's version. */
const LABEL = "limpet/gateway-ports";
const FORMAT = "1";
const WRITE_TRIES = 3;

const ShardSchema = v.object({
  metadata: v.object({ name: v.string(), resourceVersion: v.string() }),
  data: v.nullish(v.record(v.string(), v.string()), {}),
});

/** A thousand of the longest names fill a quarter of a ConfigMap. */
const shardOf = (port: number): string => `limpet-gateway-ports-${Math.floor(port / 1000)}`;

export class PortTable {
  /** Ports outside the range are kept too, for the day that it is widened again. */
  readonly #owners = new Map<number, string>();
  readonly #path: string;
  #versions = new Map<string, string>();

  constructor(
    private readonly api: Api,
    namespace: string,
    private readonly range: PortRange,
  ) {
    this.#path = path`/api/v1/namespaces/${namespace}/configmaps`;
  }

  /** What is stored replaces what is known. What is only known stays, and is stored again with the next write. */
  async load(signal: AbortSignal): Promise<void> {
    const call = { method: "GET", path: this.#path, query: { labelSelector: `${LABEL}=${FORMAT}` } } as const;
    const { items } = await this.api.call(call, v.object({ items: v.nullish(v.array(ShardSchema), []) }), signal);
    this.#versions = new Map(items.map(({ metadata }) => [metadata.name, metadata.resourceVersion]));
    for (const { data } of items) for (const [port, node] of Object.entries(data)) this.#owners.set(Number(port), node);
  }

  /** The ports of the range that have an owner. */
  assigned(): [port: number, node: string][] {
    return [...this.#owners].filter(([port]) => this.#isInRange(port));
  }

  /**
   * The ports that may become that node's, best first. Never one that another Node advertises: if the table has been
   * lost, a device that is offline still names its old port, and its calls would come to the wrong node.
   */
  *candidates(name: string, nodes: ReadonlyMap<string, KnownNode>): Generator<number> {
    const taken = new Set<number | undefined>();
    for (const [other, { port }] of nodes) if (other !== name) taken.add(port);
    const isFree = (port: number): boolean => this.#isInRange(port) && !this.#owners.has(port) && !taken.has(port);
    const own = nodes.get(name)?.port;
    if (own !== undefined && isFree(own)) yield own;
    for (let port = this.range.first; port <= this.range.last; port++) if (isFree(port)) yield port;
    // A Node that was deleted may register again, so its port is given away only when there is no other.
    for (const [port, owner] of this.assigned()) if (!nodes.has(owner) && !taken.has(port)) yield port;
  }

  /** False if another writer has given the port away meanwhile. The caller owes that two calls do not overlap. */
  async assign(port: number, name: string, signal: AbortSignal): Promise<boolean> {
    const before = this.#owners.get(port);
    for (let tries = 1; ; tries++) {
      try {
        await this.#write(port, name, signal);
        return true;
      } catch (error) {
        if (!hasStatus(error, 404, 409) || tries === WRITE_TRIES) throw error;
      }
      await this.load(signal);
      // It may also be this gateway's own write, whose reply was lost.
      if (this.#owners.get(port) !== before) return this.#owners.get(port) === name;
    }
  }

  async #write(port: number, name: string, signal: AbortSignal): Promise<void> {
    const shard = shardOf(port);
    const resourceVersion = this.#versions.get(shard);
    const body = {
      metadata: { name: shard, labels: { [LABEL]: FORMAT }, resourceVersion },
      data: Object.fromEntries([...this.#owners, [port, name] as const].filter(([each]) => shardOf(each) === shard)),
    };
    const call = resourceVersion
      ? ({ method: "PUT", path: `${this.#path}/${shard}`, body } as const)
      : ({ method: "POST", path: this.#path, body } as const);
    const { metadata } = await this.api.call(call, v.pick(ShardSchema, ["metadata"]), signal);
    this.#versions.set(shard, metadata.resourceVersion);
    this.#owners.set(port, name);
  }

  #isInRange(port: number): boolean {
    return port >= this.range.first && port <= this.range.last;
  }
}
