import type { Api } from "../kube/api.ts";
import { type Node, NodeSchema } from "../kube/objects.ts";
import { path } from "../kube/paths.ts";
import { Topic } from "../system/async.ts";

/** `absent` is only ever the API server's answer to a consistent read. Silence and stale lists leave the state alone. */
export type NodeState = { kind: "unknown" } | { kind: "present"; node: Node } | { kind: "absent" };

export function nodePath(name: string): string {
  return path`/api/v1/nodes/${name}`;
}

export function isReady(node: Node | undefined): boolean {
  return node?.status.conditions.some(({ type, status }) => type === "Ready" && status === "True") ?? false;
}

/** Our own Node, as last seen. */
export class NodeView {
  readonly changed = new Topic();
  #state: NodeState = { kind: "unknown" };
  #updates = 0;

  constructor(
    private readonly api: Api,
    readonly name: string,
  ) {}

  get state(): NodeState {
    return this.#state;
  }

  get node(): Node | undefined {
    return this.#state.kind === "present" ? this.#state.node : undefined;
  }

  /** Takes a copy from a reply or a watch, unless a newer one is in view already. */
  observe(node: Node): void {
    const held = this.node?.metadata;
    const sameObject = held?.uid === node.metadata.uid;
    if (sameObject && Number(node.metadata.resourceVersion) <= Number(held.resourceVersion)) return;
    this.#set({ kind: "present", node });
  }

  /** Reads the Node afresh, and brings the view up to date. Throws if the server cannot say. */
  async refresh(signal: AbortSignal, api: Api = this.api): Promise<Node | undefined> {
    const updatesBefore = this.#updates;
    const node = await api.find(nodePath(this.name), NodeSchema, signal);
    // A consistent read replaces even a higher version, which a restore of etcd can leave. It does not replace a change
    // that came during the read.
    if (this.#updates === updatesBefore) this.#set(node ? { kind: "present", node } : { kind: "absent" });
    else if (node) this.observe(node);
    return node;
  }

  #set(state: NodeState): void {
    this.#state = state;
    this.#updates++;
    this.changed.publish();
  }
}
