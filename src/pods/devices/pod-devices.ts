import * as v from "valibot";
import type { NodeView } from "../../node/node-view.ts";
import type { Cancel } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import { messageOf } from "../../system/errors.ts";
import { parseJson } from "../../values/json.ts";
import { type Assignment, AssignmentSchema } from "../checkpoint/record.ts";
import type { PodHandle } from "../managed-pod.ts";
import { StepError } from "../plan/steps.ts";
import { roleOf } from "../plan/sync-input.ts";
import { ANNOTATION } from "../runtime/configs.ts";
import type { Container } from "../spec/pod.ts";
import { amountOf, extendedResources, requestOf } from "../spec/resources.ts";
import { containerNamed, plannedContainers } from "../spec/traits.ts";
import type { DeviceManager, Holder } from "./device-manager.ts";
import { type Grant, NO_GRANT } from "./grant.ts";
import type { DeviceSource } from "./source.ts";

export interface DeviceParts {
  disk: Disk;
  view: NodeView;
  devices: DeviceManager;
}

function annotated(text: string): Assignment[] {
  try {
    return v.parse(v.array(AssignmentSchema), parseJson(text));
  } catch {
    return [];
  }
}

/** One pod's devices. A container gets its own when it is first made, and the same ones until the pod has stopped. */
export class PodDevices implements Holder {
  /** What sources gave during this run of the agent. */
  readonly #grants = new Map<Assignment, { source: DeviceSource; grant: Grant }>();
  readonly #resources: string[];
  readonly #subscriptions: Cancel[];
  #isKnown: boolean;

  constructor(
    private readonly parts: DeviceParts,
    private readonly handle: PodHandle,
    /** For the checkpoint. It is replaced, and never changed. */
    public assignments: Assignment[] | undefined,
    /** Called when a start that has failed may now work. */
    onNews: () => void,
  ) {
    const { devices, view } = parts;
    this.#isKnown = assignments !== undefined;
    this.#resources = extendedResources(plannedContainers(handle.pod));
    devices.holders.add(this);
    const state = (): string => JSON.stringify(this.#resources.map((name) => this.#stateOf(name)));
    let before = state();
    const heed = (): void => {
      for (const held of this.#grants.keys()) if (this.#unhealthy(held)) this.#grants.delete(held);
      if (state() !== before) onNews();
      before = state();
    };
    this.#subscriptions = [devices.changed.subscribe(heed), view.changed.subscribe(heed)];
  }

  idsOf(resource: string): string[] | undefined {
    if (!this.#isKnown && this.#resources.includes(resource)) return undefined;
    return this.#all().flatMap((held) => (held.resource === resource ? held.ids : []));
  }

  /** Each container carries its devices' ids, so they are known even if the checkpoint is lost. */
  async noteRuns(): Promise<void> {
    const { pod, observed } = this.handle;
    const found = observed.runs.flatMap(({ devices }) => (devices ? annotated(devices) : []));
    if (!this.#isKnown && observed.runs.some((run) => run.kubelet))
      found.push(
        ...(await (
          await import("../takeover/device-checkpoint.ts")
        ).kubeletsAssignments(this.parts.disk, pod.metadata.uid)),
      );
    for (const held of found) if (!this.#find(held.container, held.resource)) this.#assign(held);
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
    const held = before?.ids.length ? before : await this.#choose(container, resource, source, signal);
    const unhealthy = this.#unhealthy(held);
    if (unhealthy) throw new Error(`its device ${unhealthy} is unplugged or unhealthy. To use another, delete the pod`);
    const grant =
      kept ??
      (await source.allocate(held.ids, signal).catch((error) => {
        // The container never had these, so it is not bound to them.
        if (held !== before) this.assignments = this.#all().filter((each) => each !== held);
        throw error;
      }));
    if (!kept) this.#grants.set(held, { source, grant });
    await source.preStart(held.ids, signal);
    return grant;
  }

  async #choose(
    container: Container,
    resource: string,
    source: DeviceSource,
    signal: AbortSignal,
  ): Promise<Assignment> {
    const count = requestOf(container, resource);
    const reused = this.#reusable(resource).slice(0, count);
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

  /** Those of init containers, which have finished, that no later container has. The scheduler counts on their reuse. */
  #reusable(resource: string): string[] {
    const { pod } = this.handle;
    const ids = new Set<string>();
    for (const held of this.#all().filter((each) => each.resource === resource)) {
      const container = containerNamed(pod, held.container);
      for (const id of held.ids) container && roleOf(pod, container) === "init" ? ids.add(id) : ids.delete(id);
    }
    return [...ids];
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
    this.assignments = [...this.#all().filter((each) => each !== before), held];
    return held;
  }
}
