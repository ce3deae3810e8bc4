import type { NodeView } from "../node/node-view.ts";
import type { PodView } from "../pods/lookup.ts";
import type { PodHandle } from "../pods/managed-pod.ts";
import { currentSandbox } from "../pods/plan/runtime-state.ts";
import type { PodResource, ResourceHooks } from "../pods/pod-resource.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import { sleep, Topic } from "../system/async.ts";
import { messageOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { leasedSandboxIds } from "./cni-config.ts";
import { NETWORK_LABEL, strandedProblem } from "./conflicts.ts";
import { stateFile } from "./network-state.ts";
import { dismantle, removeLeases } from "./remove.ts";

interface TurnOffParts {
  rootDir: string;
  system: Pick<System, "clock" | "disk" | "run" | "env">;
  problems: ProblemBoard;
  view: Pick<NodeView, "node">;
  /** Undefined on a node that runs none. */
  pods(): PodView[] | undefined;
  /** Whether the runtime can give a pod an address. */
  isNetworkReady(signal: AbortSignal): Promise<boolean>;
}

const CHECK_MS = 3000;

/** Removes what the pod network left, once the setting is off. */
export class TurnOff {
  #isDismantled = false;
  /** The sandboxes of the old network, once another is there to take their pods. */
  #outdated: string[] = [];
  readonly #changed = new Topic();

  constructor(private readonly parts: TurnOffParts) {}

  attach(handle: PodHandle, hooks: ResourceHooks): PodResource {
    const isOutdated = (): boolean => this.#outdated.includes(currentSandbox(handle.observed)?.id ?? "");
    return {
      name: "network",
      get isSandboxOutdated() {
        return isOutdated();
      },
      close: this.#changed.subscribe(() => hooks.retryNow()),
    };
  }

  async dismantle(signal: AbortSignal): Promise<void> {
    const { rootDir, system } = this.parts;
    this.#isDismantled = await this.#tryToRemove(() => dismantle(system, rootDir, signal));
  }

  async #tryToRemove(remove: () => Promise<void>): Promise<boolean> {
    const { problems } = this.parts;
    try {
      await remove();
      problems.report("pod network", undefined);
      return true;
    } catch (error) {
      const message = `cannot remove what is left of the device's pod network: ${messageOf(error)}`;
      problems.report(
        "pod network",
        problem(
          "pod-support-failing",
          message,
          "That takes root. Run limpet once more with containerRuntimeEndpoint set, and podNetwork: cni.",
        ),
      );
      return false;
    }
  }

  /** The state file goes last, once the Node's label and the last pod of that network have gone. */
  async run(signal: AbortSignal): Promise<void> {
    const { rootDir, system, problems, view } = this.parts;
    const removeRest = (): Promise<void> => removeLeases().then(() => stateFile(system.disk, rootDir).remove());
    for (;;) {
      await sleep(system.clock, CHECK_MS, signal);
      if (!this.#isDismantled) await this.dismantle(signal);
      const [leased, pods] = [await leasedSandboxIds(system.disk), this.parts.pods() ?? []];
      const stranded = pods.filter(({ sandboxId }) => sandboxId && leased.includes(sandboxId));
      problems.report("stranded pods", strandedProblem(stranded));
      const mayMove = this.#isDismantled && stranded.length > 0 && this.#outdated.length === 0;
      if (mayMove && (await this.parts.isNetworkReady(signal).catch(() => false))) {
        this.#outdated = leased;
        this.#changed.publish();
      }
      const isLabelled = !view.node || NETWORK_LABEL in view.node.metadata.labels;
      if (this.#isDismantled && !isLabelled && stranded.length === 0 && (await this.#tryToRemove(removeRest))) return;
    }
  }
}
