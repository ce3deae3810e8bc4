import { createHash } from "node:crypto";
import type { Settings } from "../config/settings.ts";
import type { Api, Call } from "../kube/api.ts";
import { type Node, NodeSchema } from "../kube/objects.ts";
import { hasStatus } from "../kube/status-error.ts";
import { nameMismatch, whoAmI } from "../kube/who-am-i.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { type Problem, ProblemError } from "../problems/problem.ts";
import { Topic } from "../system/async.ts";
import { TokenBucket } from "../system/backoff.ts";
import type { Clock } from "../system/clock.ts";
import type { MachineFacts } from "../system/machine.ts";
import { RUNTIME_LABEL } from "../values/labels.ts";
import { NO_RUNTIME_TAINT } from "../values/taints.ts";
import { isUnspecified } from "./addresses.ts";
import { type NodeView, nodePath } from "./node-view.ts";
import { NODES } from "./node-watch.ts";
import type { NodeObserver } from "./observer.ts";
import { type Observation, statusPatch } from "./status.ts";

/** Names the device and state folder that last registered, so that `--once` can tell its own Node from another's. */
export const INSTANCE_ANNOTATION = "limpet/instance";

export function instanceId(settings: Settings, facts: MachineFacts): string {
  return createHash("sha256").update(`${facts.bootId} ${settings.rootDir}`).digest("hex").slice(0, 16);
}

/** A cloud controller removes it once it has filled in the Node. */
const UNINITIALIZED_TAINT = {
  key: "node.cloudprovider.kubernetes.io/uninitialized",
  value: "true",
  effect: "NoSchedule",
};

/** The `nodeLabels` that were last applied, by which an edit of the setting is told from an administrator's change. */
const LABELS_ANNOTATION = "limpet/node-labels";

/** What has changed in `nodeLabels` since they were last applied. `null` removes a label. */
function editedLabels(
  { nodeLabels }: Settings,
  { labels, annotations }: Node["metadata"],
): Record<string, string | null> {
  const noted = annotations[LABELS_ANNOTATION];
  // With no note of what was applied, a value that the Node has may be the administrator's.
  if (noted === undefined) return { ...nodeLabels, ...labels };
  const applied = new URLSearchParams(noted.replaceAll(",", "&"));
  const removed = [...applied].filter(([key, value]) => !Object.hasOwn(nodeLabels, key) && labels[key] === value);
  const changed = Object.entries(nodeLabels).filter(([key, value]) => applied.get(key) !== value);
  return Object.fromEntries([...removed.map(([key]) => [key, null]), ...changed]);
}

function annotationsOf(settings: Settings, facts: MachineFacts): Record<string, string> {
  const provided = settings.cloudProvider && settings.nodeIP.filter((ip) => !isUnspecified(ip)).join(",");
  return {
    [INSTANCE_ANNOTATION]: instanceId(settings, facts),
    [LABELS_ANNOTATION]: Object.entries(settings.nodeLabels)
      .map((pair) => pair.join("="))
      .join(","),
    ...(provided && { "alpha.kubernetes.io/provided-node-ip": provided }),
  };
}

/** The labels that describe the device, such as its architecture. They are corrected even on an existing Node. */
function factLabels(settings: Settings, facts: MachineFacts): Record<string, string> {
  return {
    "kubernetes.io/os": "linux",
    "kubernetes.io/arch": facts.architecture,
    [RUNTIME_LABEL]: settings.containerRuntimeEndpoint ? "cri" : "none",
  };
}

function hostnameLabel(name: string): Record<string, string> {
  return { "kubernetes.io/hostname": name.slice(0, 63).replace(/[-.]+$/, "") };
}

function creationCall(settings: Settings, observed: Observation, cordoned: boolean, nowMs: number): Call {
  const { nodeName, registerWithTaints: given } = settings;
  const added = [
    ...(settings.containerRuntimeEndpoint ? [] : [NO_RUNTIME_TAINT]),
    ...(settings.cloudProvider ? [UNINITIALIZED_TAINT] : []),
  ].filter((taint) => !given.some(({ key, effect }) => key === taint.key && effect === taint.effect));
  const body = {
    metadata: {
      name: nodeName,
      labels: { ...hostnameLabel(nodeName), ...settings.nodeLabels, ...factLabels(settings, observed.facts) },
      annotations: annotationsOf(settings, observed.facts),
    },
    spec: {
      taints: [...given, ...added],
      unschedulable: cordoned || undefined,
      providerID: settings.providerID,
    },
    status: statusPatch(settings, observed, undefined, nowMs).status,
  };
  return { method: "POST", path: NODES, body };
}

/** What adopting a Node changes, if anything. Its other labels, its taints and its cordon are the administrator's. */
function adoptionCall(settings: Settings, facts: MachineFacts, { metadata }: Node): Call | undefined {
  const wanted = {
    ...hostnameLabel(settings.nodeName),
    ...metadata.labels,
    ...editedLabels(settings, metadata),
    ...factLabels(settings, facts),
  };
  const labels = Object.entries(wanted).filter(([key, value]) => metadata.labels[key] !== value);
  const annotations = annotationsOf(settings, facts);
  const isAnnotated = Object.entries(annotations).every(([key, value]) => metadata.annotations[key] === value);
  if (labels.length === 0 && isAnnotated) return undefined;
  const body = { metadata: { labels: Object.fromEntries(labels), annotations } };
  return { method: "PATCH", path: nodePath(settings.nodeName), patch: "merge", body };
}

export interface RegistrarParts {
  settings: Settings;
  clock: Clock;
  problems?: ProblemBoard;
  api: Api;
  view: NodeView;
  observer: NodeObserver;
  nowMs(): number;
  wasCordoned(): boolean;
  beforeRegistering?: (() => Promise<void>) | undefined;
}

/** Sees to it that the Node exists and is ours. */
export class Registrar {
  readonly registered = new Topic<{ node: Node; how: "created" | "adopted" }>();
  /** A controller may delete the Node as often as it is made, as a cloud's does with a machine that it does not know. */
  readonly #creations = new TokenBucket(10, 300_000);
  #uid: string | undefined;
  /** When the Node is next read afresh. */
  #recheckMs = Number.NEGATIVE_INFINITY;
  /** How often in a row the labels have been refused. */
  #refusals = 0;

  constructor(private readonly parts: RegistrarParts) {}

  /** The next `ensure` reads the Node afresh. */
  recheck(): void {
    this.#recheckMs = Number.NEGATIVE_INFINITY;
  }

  /** Resolves to the Node. It asks the API server only at first, and after `recheck`. */
  async ensure(signal: AbortSignal): Promise<Node> {
    const { api, view, settings, clock } = this.parts;
    const isSettled = clock.monotonicMs() < this.#recheckMs;
    if (isSettled && view.node && view.node.metadata.uid === this.#uid) return view.node;
    this.#recheckMs = Number.POSITIVE_INFINITY;
    try {
      const found = await view.refresh(signal, api).finally(this.#uid ? undefined : this.parts.beforeRegistering);
      const node = found ? await this.#adopt(found, signal) : await this.#create(signal);
      if (this.#refusals > 0) {
        const pauseMs = Math.min(600_000, 5000 * 2 ** this.#refusals);
        this.#recheckMs = Math.min(this.#recheckMs, clock.monotonicMs() + pauseMs);
      }
      return node;
    } catch (error) {
      this.recheck();
      if (!hasStatus(error, 403)) throw error;
      const user = await whoAmI(api, signal).catch(() => undefined);
      throw nameMismatch(user?.username, settings.nodeName) ?? error;
    }
  }

  async #adopt(found: Node, signal: AbortSignal): Promise<Node> {
    const isKnown = found.metadata.uid === this.#uid;
    if (!isKnown || this.#refusals > 0) await this.#label(found, signal);
    return isKnown ? found : this.#settle(found, "adopted");
  }

  /** If a policy refuses the labels, the heartbeat must still go on. */
  async #label(node: Node, signal: AbortSignal): Promise<void> {
    const { settings, api, view, observer, problems } = this.parts;
    const call = adoptionCall(settings, observer.facts, node);
    let refusal: Problem | undefined;
    try {
      if (call) view.observe(await api.call(call, NodeSchema, signal));
    } catch (error) {
      if (!hasStatus(error, 400, 403, 422)) throw error;
      refusal = { ...error.problem, severity: "warning" };
    }
    this.#refusals = refusal ? this.#refusals + 1 : 0;
    problems?.report("node labels", refusal);
  }

  async #create(signal: AbortSignal): Promise<Node> {
    const { settings, clock, api, view, observer, nowMs, wasCordoned } = this.parts;
    if (!settings.registerNode) {
      const remedy = "Have an administrator create the Node, or set registerNode: true.";
      throw new ProblemError("node-deleted", `there is no Node ${view.name}, and registerNode is off`, remedy);
    }
    if (this.#uid && !settings.reregisterNode) {
      throw new ProblemError("node-deleted", `the Node ${view.name} was deleted, and reregisterNode is off`);
    }
    if (this.#creations.waitMs(clock.monotonicMs()) > 0) {
      const remedy =
        "Find what deletes it in the API server's audit log. A cloud controller does so to a machine that it does not know.";
      throw new ProblemError("node-deleted", `the Node ${view.name} keeps being deleted`, remedy);
    }
    try {
      const node = await api.call(
        creationCall(settings, await observer.observe(), wasCordoned(), nowMs()),
        NodeSchema,
        signal,
      );
      this.#creations.take(clock.monotonicMs());
      view.observe(node);
      return this.#settle(node, "created");
    } catch (error) {
      const found = hasStatus(error, 409) && (await view.refresh(signal, api));
      if (!found) throw error;
      return this.#adopt(found, signal);
    }
  }

  #settle(node: Node, how: "created" | "adopted"): Node {
    this.#uid = node.metadata.uid;
    this.registered.publish({ node, how });
    return node;
  }
}
