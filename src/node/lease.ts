import type { Settings } from "../config/settings.ts";
import type { Api, Call } from "../kube/api.ts";
import { type Lease, LeaseSchema, type Node } from "../kube/objects.ts";
import { LEASES, leasePath } from "../kube/paths.ts";
import { resourceVersionOf } from "../kube/protobuf.ts";
import type { ResourceVersionTracker } from "../kube/resource-versions.ts";
import { hasStatus, isNotFound } from "../kube/status-error.ts";
import { ProblemError } from "../problems/problem.ts";
import { Topic } from "../system/async.ts";
import { formatMicroTime } from "../values/time.ts";
import type { NodeView } from "./node-view.ts";

/** This many of our own renewal times are remembered, to recognise one whose reply was lost. */
const REMEMBERED_WRITES = 16;
/** A renewal that names the last version shows whether anyone else has written since, and costs 5% more. */
const CHECK_EVERY = 3;
/** Clearing the record of field managers, once, makes every later reply a third smaller. */
const NO_MANAGED_FIELDS = { managedFields: [{}] };

/** Creates the Lease, or takes one over, with the Node as its owner. */
export function claimCall(settings: Settings, nodeUid: string, exists: boolean, renewTime: string): Call {
  const { nodeName: name, nodeLeaseDurationSeconds: leaseDurationSeconds } = settings;
  const ownerReferences = [{ apiVersion: "v1", kind: "Node", name, uid: nodeUid }];
  const spec = { holderIdentity: name, leaseDurationSeconds, renewTime };
  if (!exists) return { method: "POST", path: LEASES, body: { metadata: { name, ownerReferences }, spec } };
  const body = { metadata: { ownerReferences, ...NO_MANAGED_FIELDS }, spec };
  return { method: "PATCH", path: leasePath(name), patch: "merge", body };
}

/** Renews the Node's Lease with the smallest request, and notices if anyone else writes it. */
export class LeaseRenewer {
  /** Published when a renewal time that this agent did not write is found in place of one that it did. */
  readonly foreignWrite = new Topic();
  /**
   * Published after a renewal whose time is no later than the previous one's. The control plane ignores such a renewal.
   */
  readonly wentBack = new Topic();
  #claim: { nodeUid: string; slim: boolean } | undefined;
  /** The Lease's version after the last write that was answered. */
  #version: string | undefined;
  #mayBeRestored = false;
  #renewals = 0;
  /** Every renewal before this one is checked. */
  #closelyUntil = 0;
  #written: number[] = [];
  #latestMs = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly settings: Settings,
    private readonly api: Api,
    private readonly view: NodeView,
    private readonly nowMs: () => number,
    /** Is rewound when the Lease shows that etcd has been restored. */
    private readonly history: ResourceVersionTracker = api.versions,
  ) {
    // Another agent of this name would write the Node too.
    view.changed.subscribe(() => this.#checkClosely());
  }

  /**
   * Has the next write's version compared with the highest that watches have seen. That is done only after a break,
   * since a cluster may keep its Leases in an etcd of their own, whose versions are always behind.
   */
  readonly suspectRestore = (): void => {
    this.#mayBeRestored = true;
    this.#checkClosely();
  };

  async renew(node: Node, signal: AbortSignal): Promise<void> {
    const nodeUid = node.metadata.uid;
    if (this.#claim?.nodeUid === nodeUid) {
      const isChecked = this.#renewals < this.#closelyUntil || this.#renewals % CHECK_EVERY === 0;
      const metadata = this.#claim.slim
        ? isChecked
          ? { resourceVersion: this.#version }
          : undefined
        : { resourceVersion: this.#version, ...NO_MANAGED_FIELDS };
      const path = leasePath(this.settings.nodeName);
      try {
        await this.#write(
          (renewTime) => ({ method: "PATCH", path, patch: "merge", body: { metadata, spec: { renewTime } } }),
          signal,
        );
        this.#claim.slim = true;
        this.#renewals++;
        return;
      } catch (error) {
        this.#checkClosely();
        if (!hasStatus(error, 409) && !isNotFound(error)) throw error;
      }
    }
    await this.#takeOver(nodeUid, signal);
  }

  #checkClosely(): void {
    this.#closelyUntil = this.#renewals + CHECK_EVERY;
  }

  async #takeOver(nodeUid: string, signal: AbortSignal): Promise<void> {
    const lease = await this.api.find(leasePath(this.settings.nodeName), LeaseSchema, signal);
    // A Lease that is missing may only have been deleted, but to list afresh costs little.
    const isOlder = Number(lease?.metadata.resourceVersion ?? 0) < Number(this.#version);
    this.#version = undefined;
    if (isOlder) this.history.rewind();
    else if (lease) this.#inspect(lease);
    this.#claim = undefined;
    // A Lease that outlived its Node, or had none, would never be collected.
    if (!lease && (await this.view.refresh(signal, this.api))?.metadata.uid !== nodeUid) {
      throw new NodeChanged("node-deleted", `the Node ${this.settings.nodeName} was deleted`);
    }
    await this.#write((renewTime) => claimCall(this.settings, nodeUid, Boolean(lease), renewTime), signal);
    this.#claim = { nodeUid, slim: Boolean(lease) };
  }

  #inspect(lease: Lease): void {
    const renewedMs = Date.parse(lease.spec.renewTime ?? "");
    if (Number.isNaN(renewedMs)) return;
    this.#latestMs = Math.max(this.#latestMs, renewedMs);
    if (this.#claim && !this.#written.includes(renewedMs)) this.foreignWrite.publish();
  }

  async #write(callAt: (renewTime: string) => Call, signal: AbortSignal): Promise<void> {
    const atMs = Math.floor(this.nowMs());
    this.#written = [atMs, ...this.#written].slice(0, REMEMBERED_WRITES);
    const [seenBefore, writtenBefore] = [this.history.latest, Number(this.#version)];
    const beforeMs = this.#latestMs;
    this.#latestMs = Math.max(beforeMs, atMs);
    this.#version = resourceVersionOf(await this.api.write(callAt(formatMicroTime(atMs)), signal));
    const version = Number(this.#version);
    if (version < writtenBefore || (this.#mayBeRestored && version <= seenBefore)) this.history.rewind();
    this.#mayBeRestored = false;
    this.#latestMs = atMs;
    if (atMs < beforeMs) this.wentBack.publish();
  }
}

/** The Node went, or was replaced, in the middle of a renewal. Registration comes first. */
export class NodeChanged extends ProblemError {}
