/** What the gateway must know of every Node: the key that it has published, and the port that it advertises. */
import * as v from "valibot";
import type { Api } from "../../kube/api.ts";
import { inEvent, type ListWatch, listAndWatch } from "../../kube/list-watch.ts";
import { NODES } from "../../node/node-watch.ts";
import { Topic } from "../../system/async.ts";
import type { System } from "../../system/system.ts";
import { KEY_ANNOTATION } from "../protocol.ts";

/** A kubelet's Node can be 20 kB, so a large cluster's list must come in pages. */
const PAGE_SIZE = "200";

const NodeSchema = v.object({
  metadata: v.object({
    name: v.string(),
    annotations: v.optional(v.object({ [KEY_ANNOTATION]: v.optional(v.string()) })),
  }),
  status: v.optional(
    v.object({
      daemonEndpoints: v.optional(v.object({ kubeletEndpoint: v.optional(v.object({ Port: v.number() })) })),
    }),
  ),
});
const PageSchema = v.object({
  metadata: v.object({ resourceVersion: v.string(), continue: v.optional(v.string()) }),
  items: v.nullish(v.array(NodeSchema), []),
});

export interface KnownNode {
  key: string | undefined;
  port: number | undefined;
}

function known({ metadata, status }: v.InferOutput<typeof NodeSchema>): KnownNode {
  return { key: metadata.annotations?.[KEY_ANNOTATION], port: status?.daemonEndpoints?.kubeletEndpoint?.Port };
}

export class NodeIndex {
  /** Published with a name when that Node's key has changed or gone, and with none after a whole list. */
  readonly keyChanged = new Topic<string | undefined>();
  /** `undefined` until the first list is whole. */
  nodes: Map<string, KnownNode> | undefined;

  constructor(private readonly api: Api) {}

  run(system: System, onHealth: ListWatch["onHealth"], signal: AbortSignal): Promise<never> {
    const source: ListWatch = {
      path: NODES,
      kind: "watch",
      onHealth,
      call: () => ({ method: "GET", path: NODES }),
      quiet: () => false,
      list: () => this.#list(signal),
      onEvent: (type, object, version) => {
        if (type !== "BOOKMARK") this.#see(inEvent(NODES, object, NodeSchema), type === "DELETED");
        return version;
      },
    };
    return listAndWatch(this.api, system, source, signal);
  }

  async #list(signal: AbortSignal): Promise<string> {
    const nodes = new Map<string, KnownNode>();
    for (let next: string | undefined; ; ) {
      const query = { limit: PAGE_SIZE, continue: next };
      const { items, metadata } = await this.api.call({ method: "GET", path: NODES, query }, PageSchema, signal);
      for (const node of items) nodes.set(node.metadata.name, known(node));
      next = metadata.continue;
      if (next) continue;
      this.nodes = nodes;
      this.keyChanged.publish(undefined);
      return metadata.resourceVersion;
    }
  }

  #see(node: v.InferOutput<typeof NodeSchema>, isDeleted: boolean): void {
    const { name } = node.metadata;
    const before = this.nodes?.get(name)?.key;
    if (isDeleted) this.nodes?.delete(name);
    else this.nodes?.set(name, known(node));
    if (this.nodes?.get(name)?.key !== before) this.keyChanged.publish(name);
  }
}
