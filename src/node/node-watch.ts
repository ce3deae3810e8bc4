import type { Api } from "../kube/api.ts";
import { Informer } from "../kube/informer.ts";
import { type Node, NodeSchema } from "../kube/objects.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { System } from "../system/system.ts";
import type { NodeView } from "./node-view.ts";

export const NODES = "/api/v1/nodes";

export function byName(name: string): string {
  return `metadata.name=${name}`;
}

/**
 * Keeps the view up to date once the Node is registered. A list without our Node, a deletion or another UID may be
 * stale news, so `recheck` is called to check with a consistent read.
 */
export async function watchNode(
  api: Api,
  system: Pick<System, "clock" | "random">,
  view: NodeView,
  problems: ProblemBoard,
  recheck: () => void,
  signal: AbortSignal,
): Promise<never> {
  while (view.state.kind === "unknown") await view.changed.next(system.clock, 3_600_000, signal);
  const see = (node: Node | undefined): void => {
    if (node && node.metadata.uid === view.node?.metadata.uid) view.observe(node);
    else if (node || view.node) recheck();
  };
  return new Informer<Node>(api, system, {
    path: NODES,
    fieldSelector: byName(view.name),
    schema: NodeSchema,
    notOlderThan: view.node?.metadata.resourceVersion,
    onList([node]): void {
      // A list that is behind the view may follow a restore of etcd, after which every version held is too high.
      if (Number(node?.metadata.resourceVersion) < Number(view.node?.metadata.resourceVersion)) recheck();
      else see(node);
    },
    onEvent(type, node): void {
      see(node);
      if (type === "DELETED") recheck();
    },
    onHealth: (error) => problems.report("node-watch", api.ownProblem(error)),
  }).run(signal);
}
