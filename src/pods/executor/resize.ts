import type { Settings } from "../../config/settings.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import type { Host } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import { type Run, runsOf } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import type { NewContainer, PodResource, ResourceHooks } from "../pod-resource.ts";
import type { Container, Pod } from "../spec/pod.ts";
import type { Requirements } from "../spec/pod-status.ts";
import { type Limits, limitOf, requestOf, withResources } from "../spec/resources.ts";
import { restartPolicyOf } from "../spec/restart-policy.ts";
import { plannedContainers } from "../spec/traits.ts";
import { containerResources } from "./linux-resources.ts";

export interface ResizeParts {
  settings: Settings;
  runtime: Runtime;
  host: Pick<Host, "features">;
  resources: Pick<ResourceMonitor, "capacity">;
}

interface PodLimits {
  /** Sets the pod's own limits to the larger of `actuatedPod` and what is allocated. */
  enforce(): Promise<void>;
  inherited(): Limits | undefined;
}

/** A running container that has other resources than it is allocated. */
interface Outdated {
  container: Container;
  run: Run;
  resources: Requirements;
}

function needsRestart(pod: Pod, outdated: Outdated): boolean {
  const { container } = outdated;
  const differs = (name: string): boolean =>
    [requestOf, limitOf].some((of) => of(container, name) !== of(outdated, name));
  const asked = container.resizePolicy?.some(
    (it) => it.restartPolicy === "RestartContainer" && differs(it.resourceName ?? ""),
  );
  return Boolean(asked) && restartPolicyOf(pod, container) !== "Never";
}

/** Brings running containers to the resources that they are allocated, in place or by a restart. */
export class Resize implements PodResource {
  readonly name = "resources";
  /** By container, what its last run was made with or changed to. */
  readonly #actuated = new Map<string, Requirements>();
  /** The runs that are being stopped for their new size. */
  readonly #restarting = new Set<string>();

  constructor(
    private readonly parts: ResizeParts,
    private readonly handle: PodHandle,
    stored: PodRecord["actuated"],
    private readonly hooks: ResourceHooks,
    private readonly podLimits: PodLimits,
  ) {
    for (const { name, resources = {} } of plannedContainers(handle.pod))
      this.#actuated.set(name, stored?.find(({ container }) => container === name)?.resources ?? resources);
  }

  get dueAtMs(): number {
    return this.#outdated().some(({ run }) => !this.#restarting.has(run.id)) ? 0 : Infinity;
  }

  /** The pod with the resources that its containers run with. It is the handle's own while no resize is under way. */
  get actuatedPod(): Pod {
    const { pod } = this.handle;
    const outdated = this.#outdated();
    if (outdated.length === 0) return pod;
    return withResources(pod, (each) => (outdated.find(({ container }) => container === each) ?? each).resources);
  }

  async setUp(signal: AbortSignal): Promise<void> {
    // An agent that is killed halfway must find the new size, and which containers may still lack it.
    await this.hooks.store(signal);
    const { pod } = this.handle;
    const outdated = this.#outdated();
    await this.podLimits.enforce();
    const failures: unknown[] = [];
    for (const each of outdated) {
      if (needsRestart(pod, each)) {
        this.#restarting.add(each.run.id);
        this.hooks.kill(each.run.id, { message: `Container ${each.run.name} resize requires restart` });
      } else await this.#update(pod, each, signal).catch((error) => failures.push(error));
    }
    if (failures.length > 0) throw new StepError("ResizeError", failures[0]);
  }

  async forContainer({ container }: NewContainer): Promise<[]> {
    this.#actuated.set(container.name, container.resources ?? {});
    return [];
  }

  observe(): void {
    for (const id of this.#restarting)
      if (!this.handle.observed.runs.some((run) => run.id === id)) this.#restarting.delete(id);
  }

  save(): Partial<PodRecord> {
    const differing = plannedContainers(this.handle.pod).flatMap(({ name, resources = {} }) => {
      const actuated = this.#actuated.get(name);
      return !actuated || Bun.deepEquals(actuated, resources) ? [] : [{ container: name, resources: actuated }];
    });
    return { actuated: differing.length > 0 ? differing : undefined };
  }

  #outdated(): Outdated[] {
    const { pod, observed } = this.handle;
    return plannedContainers(pod).flatMap((container) => {
      const resources = this.#actuated.get(container.name);
      if (!resources || Bun.deepEquals(resources, container.resources ?? {})) return [];
      const [run] = runsOf(observed, container.name);
      return run?.state === "running" ? [{ container, run, resources }] : [];
    });
  }

  async #update(pod: Pod, outdated: Outdated, signal: AbortSignal): Promise<void> {
    const { runtime, host, resources, settings } = this.parts;
    const { container, run } = outdated;
    const limit = limitOf(container, "memory");
    if (limit > 0 && limit < (limitOf(outdated, "memory") || Infinity)) {
      // The kernel would kill the container to make it fit.
      const { stats } = await runtime.call("ListContainerStats", { filter: { id: run.id } }, signal);
      if ((stats[0]?.memory?.workingSetBytes ?? 0) >= limit)
        throw new Error(`the container ${container.name} uses more memory than its new limit of ${limit} bytes`);
    }
    const [features, capacity] = [await host.features(), resources.capacity.memory || 1];
    const wanted = containerResources(pod, container, features, capacity, settings, this.podLimits.inherited());
    await runtime.call("UpdateContainerResources", { id: run.id, resources: wanted }, signal);
    // A run that has taken its place meanwhile was made with a size of its own.
    if (this.#actuated.get(container.name) === outdated.resources)
      this.#actuated.set(container.name, container.resources ?? {});
  }
}
