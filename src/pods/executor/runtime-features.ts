import type { SandboxConfig } from "../../cri/messages.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodObjects } from "../objects/pod-objects.ts";
import type { NewContainer, PodResource } from "../pod-resource.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { Container } from "../spec/pod.ts";
import { handlerHas, type RuntimeHandler, type RuntimeSupport, unsupportedByRuntime } from "../spec/runtime-support.ts";
import { plannedContainers } from "../spec/traits.ts";

/**
 * Holds a pod to what its runtime handler can do. Admission has not seen a static pod, a container for debugging, the
 * handler of a RuntimeClass, or a runtime that was replaced since.
 */
export class RuntimeFeatures implements PodResource {
  readonly name = "runtime features";

  constructor(
    private readonly runtimeMonitor: Pick<RuntimeMonitor, "facts">,
    private readonly handle: PodHandle,
    private readonly inputs: Pick<PodObjects, "runtimeHandler">,
  ) {}

  async adjustSandbox(config: SandboxConfig, isNew: boolean, signal: AbortSignal): Promise<SandboxConfig> {
    if (isNew) await this.#check(plannedContainers(this.handle.pod), signal);
    return config;
  }

  async forContainer({ container }: NewContainer, signal: AbortSignal): Promise<[]> {
    await this.#check([container], signal);
    return [];
  }

  async handlerHas(feature: keyof RuntimeHandler["features"], signal: AbortSignal): Promise<boolean> {
    return handlerHas(this.#runtime, await this.#handler(signal), feature);
  }

  get #runtime(): RuntimeSupport {
    const { facts } = this.runtimeMonitor;
    if (!facts) throw new Error("the container runtime has not answered yet");
    return facts;
  }

  async #handler(signal: AbortSignal): Promise<string> {
    return (await this.inputs.runtimeHandler(signal)) ?? "";
  }

  async #check(containers: Container[], signal: AbortSignal): Promise<void> {
    const { pod } = this.handle;
    // Most pods ask for nothing of the kind, and their RuntimeClass need not be read.
    if (!unsupportedByRuntime(pod, containers, { ...this.#runtime, handlers: [] }, "")) return;
    const unsupported = unsupportedByRuntime(pod, containers, this.#runtime, await this.#handler(signal));
    if (unsupported) throw new Error(unsupported);
  }
}
