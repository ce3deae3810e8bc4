/** Runs pods on a container runtime. */
import { RuntimeClient } from "../../cri/client.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { Host } from "../../pods/host/host.ts";
import { prepareHost } from "../../pods/host/prepare.ts";
import { type Containerd, ContainerdClient } from "../../pods/images/containerd.ts";
import { podsFolder } from "../../pods/layout.ts";
import type { PodNetwork } from "../../pods/pod-network.ts";
import { Pods } from "../../pods/pods.ts";
import { realHost } from "../../pods/real-host.ts";
import type { Contribution, Core, Services } from "../feature.ts";

export { checkDevice } from "../../pods/checks.ts";

export function start(core: Core, { podNetwork }: Services): Promise<Contribution> {
  const { settings, system, signal } = core;
  const runtime = new RuntimeClient(settings.containerRuntimeEndpoint ?? "", system.clock);
  const containerd = new ContainerdClient(settings.containerRuntimeEndpoint ?? "", system.clock, system.disk);
  return startPods(core, runtime, realHost(system, signal), containerd, podNetwork);
}

/** A simulation passes its own runtime and host. */
export async function startPods(
  core: Core,
  runtime: Runtime,
  host: Host,
  containerd?: Containerd,
  podNetwork?: PodNetwork,
): Promise<Contribution> {
  const { settings, system, facts, log, loops, problems, api, events, view, resources, nodeIps, signal } = core;
  const { clock, random, disk, machine, run, env } = system;
  const { nowMs, isDateKnown } = core.client.time;
  system.collectGarbage();
  await prepareHost(host, podsFolder(settings), problems, clock, signal);
  // biome-ignore format: the system's parts, then the agent's
  const pods = new Pods({
    clock, random, disk, machine, run, env, runtime, containerd, host, stopping: signal,
    settings, facts, log, problems, api, events, view, resources, nowMs, isDateKnown, nodeIps, podNetwork,
  });
  pods.imageChanged.subscribe(({ object, message }) => core.history.add(object, "Normal", "ImageChanged", message));
  pods.start(loops);
  return { status: { report: () => pods.report(), changed: pods.changed }, services: { pods, runtime } };
}
