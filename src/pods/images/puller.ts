import type * as cri from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { Reachability } from "../../kube/reachability.ts";
import { onAbort, scoped } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { formatDuration } from "../../values/duration.ts";
import type { PodHandle } from "../managed-pod.ts";
import { runsOf } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import { imageChanged } from "../plan/sync-input.ts";
import type { ImageName } from "../spec/image-name.ts";
import { parseImageName, pullPolicyOf } from "../spec/image-name.ts";
import type { Container } from "../spec/pod.ts";
import { allContainers } from "../spec/traits.ts";
import { type Logins, loginsFor } from "./keyring.ts";
import type { NodeLogins } from "./node-logins.ts";
import type { PullQueue } from "./pull-queue.ts";

export interface PullerParts {
  clock: Clock;
  runtime: Runtime;
  reachability: Reachability;
  pulls: PullQueue;
  nodeLogins: NodeLogins;
}

/** On a slow link a pull may take days, and one that is cancelled starts again from nothing. */
const NO_DEADLINE = 0;

export const PULL_FAILED = "ErrImagePull";

/** Gets one pod's images. */
export class ImagePuller {
  #ran: string[];

  constructor(
    private readonly parts: PullerParts,
    private readonly handle: PodHandle,
    private readonly inputs: { pullSecrets(signal: AbortSignal): Promise<Logins[]> },
    ran: string[],
  ) {
    this.#ran = ran;
  }

  /** The images that the pod has run here, and so may run again without asking the registry. */
  get ran(): string[] {
    return this.#ran;
  }

  noteRuns(): void {
    const { pod, observed } = this.handle;
    const hasRun = (container: Container): boolean =>
      this.#ran.includes(container.image) ||
      runsOf(observed, container.name).some((run) => !run.lost && !imageChanged(container, run));
    this.#ran = [
      ...new Set(
        allContainers(pod)
          .filter(hasRun)
          .map(({ image }) => image),
      ),
    ];
  }

  /**
   * The image to run, pulled if the policy says so. Under `Always`, the copy on the device serves when the registry
   * cannot be asked, but only for a pod that has run it here before: for a new pod the pull is also a check of its rights.
   */
  async ensure(container: Container, sandboxConfig: cri.SandboxConfig, signal: AbortSignal): Promise<cri.Image> {
    const { handle } = this;
    const { clock, runtime, reachability, pulls } = this.parts;
    const { image } = container;
    const name = parseImageName(image);
    if (!name)
      throw new StepError("InvalidImageName", `couldn't parse image name "${image}": invalid reference format`);
    const find = async (reference: string): Promise<cri.Image | undefined> =>
      (await runtime.call("ImageStatus", { image: { image: reference } }, signal)).image;
    const local = await find(name.reference);
    const policy = pullPolicyOf(container);
    const fallback = this.#ran.includes(image) || handle.manifest ? local : undefined;
    if (local && (policy !== "Always" || (this.#ran.includes(image) && !reachability.isReachable))) {
      handle.recordRoutineEvent("Pulled", `Container image "${image}" already present on machine`, container.name);
      return local;
    }
    if (policy === "Never") {
      throw new StepError("ErrImageNeverPull", `Container image "${image}" is not present with pull policy of Never`);
    }
    const logins = loginsFor(name, await this.inputs.pullSecrets(signal));
    const startedMs = clock.monotonicMs();
    handle.recordEvent("Normal", "Pulling", `Pulling image "${image}"`, container.name);
    try {
      const reference = await scoped(signal, (scope, abort) => {
        const giveUp = (): void =>
          void (fallback && !reachability.isReachable && abort(new Error("the network is down")));
        onAbort(scope, reachability.changed.subscribe(giveUp));
        return pulls.run(scope, async () => {
          // Another pod may have pulled it while this one waited.
          const arrived = policy !== "Always" && (await find(name.reference));
          return arrived ? name.reference : this.#pull(name, logins, sandboxConfig, scope);
        });
      });
      const pulled = await find(reference);
      if (!pulled) throw new Error("it was removed as soon as it was pulled");
      const took = formatDuration(clock.monotonicMs() - startedMs);
      handle.recordEvent("Normal", "Pulled", `Successfully pulled image "${image}" in ${took}`, container.name);
      return pulled;
    } catch (error) {
      signal.throwIfAborted();
      const message = `Failed to pull image "${image}": ${messageOf(error)}`;
      if (!fallback) throw new StepError(PULL_FAILED, message);
      handle.recordEvent("Warning", "Failed", `${message}. The copy on the device is used`, container.name);
      return fallback;
    }
  }

  async #pull(
    name: ImageName,
    own: cri.Auth[],
    sandboxConfig: cri.SandboxConfig,
    signal: AbortSignal,
  ): Promise<string> {
    const logins = [...own, ...(await this.parts.nodeLogins.for(name, signal))];
    let failure: unknown;
    for (const auth of logins.length > 0 ? logins : [undefined]) {
      try {
        const request = { image: { image: name.reference }, auth, sandboxConfig };
        return (await this.parts.runtime.call("PullImage", request, signal, NO_DEADLINE)).imageRef;
      } catch (error) {
        signal.throwIfAborted();
        failure ??= error;
      }
    }
    throw failure;
  }
}
