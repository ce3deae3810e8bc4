import type { Settings } from "../config/settings.ts";
import type { Api, Call } from "../kube/api.ts";
import { LeaseSchema, type Node } from "../kube/objects.ts";
import { LEASES, leasePath } from "../kube/paths.ts";
import { resourceVersionOf } from "../kube/protobuf.ts";
import { hasStatus, isNotFound } from "../kube/status-error.ts";
import { ProblemError } from "../problems/problem.ts";
import { formatMicroTime } from "../values/time.ts";
import type { NodeView } from "./node-view.ts";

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

/** Is told what passes through the renewer, and draws its own conclusions. */
export interface LeaseObserver {
  /** The Lease was read, because a renewal could not go through. A missing Lease has version 0. */
  read?(version: number): void;
  /** The Lease that this agent had claimed was found changed, with this renewal time. */
  overwritten?(renewTimeMs: number): void;
  writing?(renewTimeMs: number): void;
  written?(version: number): void;
}

/** Renews the Node's Lease with the smallest request. */
export class LeaseRenewer {
  /** `version` is the Lease's after the last write that was answered. */
  #claim: { nodeUid: string; version: string | undefined; hasManagedFields: boolean } | undefined;
  /** Counts renewals since there was last cause for doubt. The first few are all checked. */
  #calmRenewals = 0;
  /** The latest renewal time that the Lease may have held. */
  #latestMs = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly settings: Settings,
    private readonly api: Api,
    private readonly view: NodeView,
    private readonly nowMs: () => number,
    private readonly observers: LeaseObserver[] = [],
  ) {
    // Another agent of this name would write the Node too.
    view.changed.subscribe(this.checkNextRenewals);
  }

  readonly checkNextRenewals = (): void => {
    this.#calmRenewals = 0;
  };

  /** `wentBack` says that the new renewal time is before one that the Lease has held. */
  async renew(node: Node, signal: AbortSignal): Promise<{ wentBack: boolean }> {
    const claim = this.#claim;
    if (claim?.nodeUid !== node.metadata.uid) return this.#takeOver(node.metadata.uid, signal);
    const isChecked =
      claim.hasManagedFields || this.#calmRenewals < CHECK_EVERY || this.#calmRenewals % CHECK_EVERY === 0;
    const metadata = isChecked
      ? { resourceVersion: claim.version, ...(claim.hasManagedFields && NO_MANAGED_FIELDS) }
      : undefined;
    const path = leasePath(this.settings.nodeName);
    try {
      const { version, wentBack } = await this.#write(
        (renewTime) => ({ method: "PATCH", path, patch: "merge", body: { metadata, spec: { renewTime } } }),
        signal,
      );
      this.#claim = { nodeUid: claim.nodeUid, version, hasManagedFields: false };
      this.#calmRenewals++;
      return { wentBack };
    } catch (error) {
      this.checkNextRenewals();
      if (!hasStatus(error, 409) && !isNotFound(error)) throw error;
      return this.#takeOver(claim.nodeUid, signal);
    }
  }

  async #takeOver(nodeUid: string, signal: AbortSignal): Promise<{ wentBack: boolean }> {
    const lease = await this.api.find(leasePath(this.settings.nodeName), LeaseSchema, signal);
    const foundVersion = Number(lease?.metadata.resourceVersion ?? 0);
    const renewedMs = Date.parse(lease?.spec.renewTime ?? "");
    const isOverwritten = foundVersion > Number(this.#claim?.version) && !Number.isNaN(renewedMs);
    this.#claim = undefined;
    if (renewedMs > this.#latestMs) this.#latestMs = renewedMs;
    for (const observer of this.observers) {
      observer.read?.(foundVersion);
      if (isOverwritten) observer.overwritten?.(renewedMs);
    }
    // A Lease that outlived its Node, or had none, would never be collected.
    if (!lease && (await this.view.refresh(signal, this.api))?.metadata.uid !== nodeUid) {
      throw new NodeChanged("node-deleted", `the Node ${this.settings.nodeName} was deleted`);
    }
    const call = (renewTime: string): Call => claimCall(this.settings, nodeUid, Boolean(lease), renewTime);
    const { version, wentBack } = await this.#write(call, signal);
    this.#claim = { nodeUid, version, hasManagedFields: !lease };
    return { wentBack };
  }

  async #write(
    callAt: (renewTime: string) => Call,
    signal: AbortSignal,
  ): Promise<{ version: string | undefined; wentBack: boolean }> {
    const atMs = Math.floor(this.nowMs());
    const wentBack = atMs < this.#latestMs;
    this.#latestMs = Math.max(this.#latestMs, atMs);
    for (const observer of this.observers) observer.writing?.(atMs);
    const version = resourceVersionOf(await this.api.write(callAt(formatMicroTime(atMs)), signal));
    for (const observer of this.observers) observer.written?.(Number(version));
    this.#latestMs = atMs;
    return { version, wentBack };
  }
}

/** The Node went, or was replaced, in the middle of a renewal. Registration comes first. */
export class NodeChanged extends ProblemError {}
