import * as v from "valibot";
import type { NodeView } from "../../node/node-view.ts";
import type { Cancel, Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import { messageOf } from "../../system/errors.ts";
import { parseJson } from "../../values/json.ts";
import { type Assignment, AssignmentSchema } from "../checkpoint/record.ts";
import type { PodHandle } from "../managed-pod.ts";
import { StepError, startKey } from "../plan/steps.ts";
import { roleOf } from "../plan/sync-input.ts";
import type { ResourceHooks } from "../pod-resource.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { ANNOTATION } from "../spec/annotations.ts";
import { type Grant, NO_GRANT } from "../spec/grant.ts";
import type { Container, Pod } from "../spec/pod.ts";
import { amountOf, extendedResources, requestOf } from "../spec/resources.ts";
import { containerNamed, plannedContainers } from "../spec/traits.ts";
import type { DeviceManager, Holder } from "./device-manager.ts";
import { type DeviceSource, PLUGIN_FOLDER } from "./source.ts";

interface DeviceParts {
  clock: Clock;
  disk: Disk;
  view: NodeView;
  devices: DeviceManager;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
}

/** A device that is reset, or found late at a boot, is back within this time. Its container then gets no other. */
const RETURN_MS = 10_000;

/** An init container runs beside the sidecars before it, and beside no other container. */
function runTogether(pod: Pod, one: Container, other: Container): boolean {
  const first = plannedContainers(pod).find((each) => each === one || each === other);
  return !first || roleOf(pod, first) !== "init";
}

function annotated(text: string): Assignment[] {
  try {
    return v.parse(v.array(AssignmentSchema), parseJson(text));
  } catch {
    return [];
  }
}

/** One pod's devices. A container keeps those that it first got for as long as they are healthy. */
export class PodDevices implements Holder {
  /** What sources gave during this run of the agent. */
  readonly #grants = new Map<Assignment, { source: DeviceSource; grant: Grant }>();
  readonly #resources: string[];
  readonly #subscriptions: Cancel[];
  /** The checkpoint may lag behind the containers, so what the pod holds is known once the runtime has been asked. */
  #isKnown = false;
  /** Since when a container has waited for its own devices. */
  readonly #missingSinceMs = new Map<Assignment, number>();

  constructor(
    private readonly parts: DeviceParts,
    private readonly handle: PodHandle,
    /** For the checkpoint. It is replaced, and never changed. */
    public assignments: Assignment[] | undefined,
    hooks: ResourceHooks,
  ) {
    const { devices, view } = parts;
    const containers = plannedContainers(handle.pod);
    this.#resources = extendedResources(containers);
    devices.holders.add(this);
    const state = (): string => JSON.stringify(this.#resources.map((name) => this.#stateOf(name)));
    let before = state();
    const recheck = (): void => {
      for (const held of this.#grants.keys()) if (this.#unhealthy(held)) this.#grants.delete(held);
      if (state() !== before) hooks.retryNow(...containers.map(({ name }) => startKey(name)));
      before = state();
    };
    this.#subscriptions = [devices.changed.subscribe(recheck), view.changed.subscribe(recheck)];
  }

  idsOf(resource: string): string[] | undefined {
    if (!this.#isKnown && this.#resources.includes(resource)) return undefined;
    return this.#all().flatMap((held) => (held.resource === resource ? held.ids : []));
  }

  /** Each container carries its devices' ids, so they are known even if the checkpoint is lost. */
  async observe(): Promise<void> {
    if (this.#isKnown) return;
    const { pod, observed } = this.handle;
    const found = observed.runs.flatMap(({ devices }) => (devices ? annotated(devices) : []));
    if (!this.assignments && observed.runs.some((run) => run.kubelet)) {
      const { kubeletsAssignments } = await import("../takeover/device-checkpoint.ts");
      found.push(...(await kubeletsAssignments(this.parts.disk, PLUGIN_FOLDER, pod.metadata.uid)));
    }
    // The newest run comes first, and has the last word.
    for (const held of found.reverse()) this.#assign(held);
    this.#isKnown = true;
    this.parts.devices.changed.publish();
  }

  /** What the container is to be made with. Throws while one of its devices cannot be had. */
  async grantsFor(container: Container, signal: AbortSignal): Promise<Grant[]> {
    const grants: Grant[] = [];
    for (const resource of extendedResources([container])) {
      const grant = await this.#grant(container, resource, signal).catch((error) => {
        throw new StepError("DeviceUnavailable", `cannot get ${resource}: ${messageOf(error)}`);
      });
      if (grant) grants.push(grant);
    }
    const own = this.#all().filter((held) => held.container === container.name);
    return [{ ...NO_GRANT, annotations: { [ANNOTATION.devices]: JSON.stringify(own) } }, ...grants];
  }

  /** For a pod that has stopped for good. */
  release(): void {
    for (const cancel of this.#subscriptions) cancel();
    if (this.parts.devices.holders.delete(this)) this.parts.devices.changed.publish();
  }

  /** Undefined for an administrator's resource, which is only counted. */
  async #grant(container: Container, resource: string, signal: AbortSignal): Promise<Grant | undefined> {
    const { devices } = this.parts;
    const before = this.#find(container.name, resource);
    if (!devices.manages(resource) && (before ? before.ids.length === 0 : this.#isOnNode(resource))) {
      if (!before) this.#assign({ container: container.name, resource, ids: [] });
      return undefined;
    }
    const source = devices.sourceOf(resource);
    const last = before && this.#grants.get(before);
    // While its plugin is away, a container restarts with what it had. A new plugin is asked anew.
    const kept = source?.grantsLast && (last?.source === source || !source.devices) ? last?.grant : undefined;
    if (!source || !(source.devices || kept))
      throw new Error(devices.listener.socketTrouble ?? "waiting for its device plugin to register");
    const isUsable = before?.ids.length && !this.#unhealthy(before);
    if (before && isUsable) this.#missingSinceMs.delete(before);
    else if (before?.ids.length) this.#awaitReturn(before);
    const held = before && isUsable ? before : await this.#choose(container, resource, source, signal);
    const grant =
      kept ??
      (await source.allocate(held.ids, signal).catch((error) => {
        // The container never had these, so it is not bound to them.
        if (held !== before) this.assignments = this.#all().flatMap((each) => (each === held ? (before ?? []) : each));
        throw error;
      }));
    if (!kept) this.#grants.set(held, { source, grant });
    // Such a runtime passes over the names, and would start the container without its device.
    if (grant.cdiDevices.length > 0 && grant.devices.length === 0 && !this.parts.runtimeMonitor.facts?.cdi)
      throw new Error("its plugin gives it only by a CDI name, which needs containerd 2, or 1.7 with enable_cdi");
    await source.preStart(held.ids, signal);
    return grant;
  }

  /** Throws until the container has waited long enough for its own device, and may take another. */
  #awaitReturn(held: Assignment): void {
    const nowMs = this.parts.clock.monotonicMs();
    const sinceMs = this.#missingSinceMs.get(held) ?? nowMs;
    this.#missingSinceMs.set(held, sinceMs);
    if (nowMs - sinceMs < RETURN_MS) throw new Error(`its device ${this.#unhealthy(held)} is unplugged or unhealthy`);
  }

  async #choose(
    container: Container,
    resource: string,
    source: DeviceSource,
    signal: AbortSignal,
  ): Promise<Assignment> {
    const count = requestOf(container, resource);
    const reused = this.#reusable(container, resource, source).slice(0, count);
    const free = (): string[] => {
      const ids = this.parts.devices.free(resource) ?? [];
      if (reused.length + ids.length >= count) return ids;
      throw new Error(`it needs ${count}, and ${reused.length + ids.length} are healthy and free`);
    };
    const preferred = reused.length < count ? await source.prefer([...reused, ...free()], reused, count, signal) : [];
    // Another pod may have taken some meanwhile.
    const left = new Set(free());
    const ids = [...new Set([...reused, ...preferred.filter((id) => left.has(id)), ...left])].slice(0, count);
    return this.#assign({ container: container.name, resource, ids });
  }

  /** The pod's healthy devices that no container beside this one has, its own first. The scheduler counts on their reuse. */
  #reusable({ name }: Container, resource: string, source: DeviceSource): string[] {
    const { pod } = this.handle;
    const container = containerNamed(pod, name);
    const ofResource = this.#all().filter((held) => held.resource === resource);
    const isRival = (held: Assignment): boolean => {
      const other = containerNamed(pod, held.container);
      return held.container !== name && (!container || !other || runTogether(pod, container, other));
    };
    const taken = new Set(ofResource.filter(isRival).flatMap(({ ids }) => ids));
    const ids = new Set([...(this.#find(name, resource)?.ids ?? []), ...ofResource.flatMap((held) => held.ids)]);
    return [...ids].filter((id) => !taken.has(id) && source.devices?.get(id));
  }

  #unhealthy({ resource, ids }: Assignment): string | undefined {
    const devices = this.parts.devices.sourceOf(resource)?.devices;
    return devices && ids.find((id) => !devices.get(id));
  }

  #isOnNode(resource: string): boolean {
    return amountOf(resource, this.parts.view.node?.status.capacity[resource]) > 0;
  }

  /** What a start depends on. Only a change in this ends its back-off, so another resource's plugin cannot. */
  #stateOf(resource: string): unknown {
    const { devices } = this.parts;
    if (!devices.manages(resource)) return this.#isOnNode(resource);
    const own = this.#all().filter((held) => held.resource === resource);
    return [devices.free(resource)?.length, own.map((held) => this.#unhealthy(held))];
  }

  #all(): Assignment[] {
    return this.assignments ?? [];
  }

  #find(container: string, resource: string): Assignment | undefined {
    return this.#all().find((held) => held.container === container && held.resource === resource);
  }

  #assign(held: Assignment): Assignment {
    const before = this.#find(held.container, held.resource);
    if (before && Bun.deepEquals(before, held)) return before;
    if (before) for (const map of [this.#grants, this.#missingSinceMs]) map.delete(before);
    this.assignments = [...this.#all().filter((each) => each !== before), held];
    return held;
  }
}
