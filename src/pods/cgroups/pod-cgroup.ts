import type { PodHandle } from "../managed-pod.ts";
import type { Admission } from "../plan/lifecycle.ts";
import { currentSandbox } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import type { PodResource } from "../pod-resource.ts";
import type { CgroupManager } from "./cgroup-manager.ts";

/** One pod's cgroup. The runtime makes it with the sandbox, and limpet sets its limits and removes it. */
export class PodCgroup implements PodResource {
  readonly name = "cgroup";
  /** The sandbox and the version of the spec that the limits were last set for. */
  #limited: string | undefined;
  #attempt: Promise<void> | undefined;

  constructor(
    private readonly cgroups: Pick<CgroupManager, "enforce" | "release">,
    private readonly handle: PodHandle,
    private readonly admission: Admission,
  ) {}

  get dueAtMs(): number {
    const version = this.#version();
    return version && version !== this.#limited ? 0 : Infinity;
  }

  async setUp(): Promise<void> {
    const version = this.#version();
    this.#attempt = this.cgroups.enforce(this.handle.pod);
    await this.#attempt.catch((error) => Promise.reject(new StepError("FailedToSetLimits", error)));
    this.#limited = version;
  }

  /** A container waits for the attempt, but not for its success: the runtime sets the container's own limits. */
  async forContainer(): Promise<[]> {
    await Promise.allSettled([this.#attempt]);
    return [];
  }

  async tearDown(): Promise<void> {
    const { pod, observed } = this.handle;
    if (this.admission === "rejected" && observed.sandboxes.length === 0) return;
    await this.cgroups.release(pod.metadata.uid, this.admission === "orphan" ? undefined : pod);
  }

  #version(): string | undefined {
    const sandbox = currentSandbox(this.handle.observed);
    return sandbox && `${sandbox.id} ${this.handle.pod.metadata.generation}`;
  }
}
