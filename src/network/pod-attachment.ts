import type { PodHandle } from "../pods/managed-pod.ts";
import { currentSandbox } from "../pods/plan/runtime-state.ts";
import type { PodResource, ResourceHooks } from "../pods/pod-resource.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { describe } from "../problems/problem.ts";
import { type Cidr, isInRanges } from "../values/cidr.ts";
import type { ApiRouteFollower } from "./api-route.ts";
import type { CniKeeper } from "./cni-keeper.ts";
import { redundantPodProblem } from "./conflicts.ts";
import type { DeviceNetwork } from "./device-network.ts";
import type { LocalPods } from "./local-pods.ts";

interface AttachmentParts {
  ranges: Cidr[];
  problems: ProblemBoard;
  pods: LocalPods;
  cni: CniKeeper;
  network: Pick<DeviceNetwork, "isRangeTaken">;
  apiRoute: ApiRouteFollower;
  /** Aborts when the agent stops. */
  stopping: AbortSignal;
}

/** One pod's place in the device's network. */
export function attachPod(parts: AttachmentParts, handle: PodHandle, hooks: ResourceHooks): PodResource {
  const { ranges, problems, pods, cni, network, apiRoute, stopping } = parts;
  const { uid } = handle.pod.metadata;
  // It is held, since a DaemonSet would replace a failed pod for ever. A static pod is the operator's own choice.
  const held = handle.manifest ? undefined : redundantPodProblem(handle.pod);
  if (held) handle.recordEvent("Warning", "NotNeeded", describe(held));
  problems.report(`held pod ${uid}`, held);
  const unsubscribe = cni.changed.subscribe(() => hooks.retryNow());
  const mayJoin = (): boolean => cni.isInUse && !network.isRangeTaken;
  /** A sandbox that this agent made has the present settings, so another would be no better. */
  let hasMadeSandbox = false;
  return {
    name: "network",
    get isSandboxOutdated() {
      const ips = handle.pod.spec.hostNetwork ? [] : (currentSandbox(handle.observed)?.ips ?? []);
      return !hasMadeSandbox && mayJoin() && !ips.every((ip) => isInRanges(ranges, ip));
    },
    async adjustSandbox(config, isNew) {
      hasMadeSandbox ||= isNew;
      return config;
    },
    get ready() {
      return !held && Boolean(mayJoin() || handle.pod.spec.hostNetwork || currentSandbox(handle.observed));
    },
    noteStatus: (status, isProbed) => pods.update(handle.pod, status, isProbed),
    serviceVariables: () => apiRoute.variables(),
    close(): void {
      unsubscribe();
      problems.report(`held pod ${uid}`, undefined);
      if (!stopping.aborted) pods.remove(uid);
    },
  };
}
