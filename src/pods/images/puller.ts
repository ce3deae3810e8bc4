import type * as cri from "../../cri/messages.ts";
import { onAbort, scoped } from "../../system/async.ts";
import { messageOf } from "../../system/errors.ts";
import { formatDuration } from "../../values/duration.ts";
import type { Inputs } from "../config/inputs.ts";
import { type PodState, StepError } from "../managed-pod.ts";
import { type ImageName, loginsFor, parseImageName, pullPolicyOf } from "../spec/image-name.ts";
import type { Container } from "../spec/pod.ts";

/** Long, for a large image on a slow link. The runtime keeps the layers that it has finished. */
const PULL_TIMEOUT_MS = 3_600_000;

export const PULL_FAILED = "ErrImagePull";

async function pull(
  { context }: PodState,
  name: ImageName,
  logins: cri.Auth[],
  sandboxConfig: cri.SandboxConfig,
  signal: AbortSignal,
): Promise<string> {
  let failure: unknown;
  for (const auth of logins.length > 0 ? logins : [undefined]) {
    try {
      const request = { image: { image: name.reference }, auth, sandboxConfig };
      return (await context.runtime.call("PullImage", request, signal, PULL_TIMEOUT_MS)).imageRef;
    } catch (error) {
      signal.throwIfAborted();
      failure ??= error;
    }
  }
  throw failure;
}

/**
 * The image to run, pulled if the policy says so. Under `Always`, the copy on the device serves when the registry
 * cannot be asked, but only for a pod that has run it here before: for a new pod the pull is also a check of its rights.
 */
export async function ensureImage(
  state: PodState,
  inputs: Inputs,
  container: Container,
  sandboxConfig: cri.SandboxConfig,
  signal: AbortSignal,
): Promise<cri.Image> {
  const { context, record } = state;
  const { image } = container;
  const name = parseImageName(image);
  if (!name) throw new StepError("InvalidImageName", `couldn't parse image name "${image}": invalid reference format`);
  const find = async (reference: string): Promise<cri.Image | undefined> =>
    (await context.runtime.call("ImageStatus", { image: { image: reference } }, signal)).image;
  const local = await find(name.reference);
  const policy = pullPolicyOf(container);
  const fallback = record.images.includes(image) || record.manifest ? local : undefined;
  if (local && (policy !== "Always" || (record.images.includes(image) && !state.online))) {
    state.tell("Normal", "Pulled", `Container image "${image}" already present on machine`, container.name);
    return local;
  }
  if (policy === "Never") {
    throw new StepError("ErrImageNeverPull", `Container image "${image}" is not present with pull policy of Never`);
  }
  const logins = loginsFor(name, await inputs.pullSecrets(signal));
  const startedMs = context.system.clock.monotonicMs();
  state.tell("Normal", "Pulling", `Pulling image "${image}"`, container.name);
  try {
    const reference = await scoped(signal, (scope, abort) => {
      const giveUp = (): void => void (fallback && !state.online && abort(new Error("the network is down")));
      onAbort(scope, context.apiPods.linkChanged.subscribe(giveUp));
      return context.pulls.run(scope, async () => {
        // Another pod may have pulled it while this one waited.
        const arrived = policy !== "Always" && (await find(name.reference));
        return arrived ? name.reference : pull(state, name, logins, sandboxConfig, scope);
      });
    });
    const pulled = await find(reference);
    if (!pulled) throw new Error("it was removed as soon as it was pulled");
    const took = formatDuration(context.system.clock.monotonicMs() - startedMs);
    state.tell("Normal", "Pulled", `Successfully pulled image "${image}" in ${took}`, container.name);
    return pulled;
  } catch (error) {
    signal.throwIfAborted();
    const message = `Failed to pull image "${image}": ${messageOf(error)}`;
    if (!fallback) throw new StepError(PULL_FAILED, message);
    state.tell("Warning", "Failed", `${message}. The copy on the device is used`, container.name);
    return fallback;
  }
}
