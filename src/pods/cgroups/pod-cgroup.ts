import type { PodHandle } from "../managed-pod.ts";
import type { Admission } from "../plan/lifecycle.ts";
import { currentSandbox } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import type { PodResource } from "../pod-resource.ts";
import type { Pod } from "../spec/pod.ts";
import { plannedContainers } from "../spec/traits.ts";
import type { CgroupManager } from "./cgroup-manager.ts";

/** One pod's cgroup. The runtime makes it with the sandbox, and limpet sets its limits and removes it. */
export class PodCgroup implements PodResource {
  readonly name = "cgroup";
  /** The sandbox and the resources that the limits were last set for. */
  #limited: string | undefined;
  #attempt: Promise<void> | undefined;

  constructor(
    private readonly cgroups: Pick<CgroupManager, "enforce" | "killLeftovers" | "release">,
    private readonly handle: PodHandle,
    private readonly admission: Admission,
    /** The pod with the resources that its containers run with. */
    private readonly actuated: () => Pod,
  ) {}

  get dueAtMs(): number {
    const version = this.#version();
    return version && version !== this.#limited ? 0 : Infinity;
  }

  async setUp(): Promise<void> {
    // A resize calls this too, and an older write must not overtake a newer one.
    this.#attempt = Promise.allSettled([this.#attempt]).then(async () => {
      const version = this.#version();
      if (version === this.#limited) return;
      this.#limited = undefined;
      await this.cgroups.enforce(this.handle.pod, this.actuated());
      this.#limited = version;
    });
    await this.#attempt.catch((error) => Promise.reject(new StepError("FailedToSetLimits", error)));
  }

  /** A container waits for the attempt, but not for its success: the runtime sets the container's own limits. */
  async forContainer(): Promise<[]> {
    await Promise.allSettled([this.#attempt]);
    return [];
  }

  async tearDown(): Promise<void> {
    const { pod, observed } = this.handle;
    if (this.admission === "rejected" && observed.sandboxes.length === 0) return;
    if (this.admission === "orphan") return this.cgroups.release(pod.metadata.uid, undefined);
    await this.cgroups.release(pod.metadata.uid, pod).catch(async () => {
      await this.cgroups.killLeftovers(pod);
      await this.cgroups.release(pod.metadata.uid, pod);
    });
  }

  #version(): string | undefined {
    const sandbox = currentSandbox(this.handle.observed);
    const sizes = [this.handle.pod, this.actuated()].flatMap(plannedContainers).map(({ resources }) => resources);
    return sandbox && `${sandbox.id} ${Bun.hash(JSON.stringify(sizes))}`;
  }
}
