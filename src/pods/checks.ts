/** For `--once`: what pods need of the device. */
import type { Settings } from "../config/settings.ts";
import { checkRuntime, RuntimeClient } from "../cri/client.ts";
import { type Checklist, type CheckResult, type Finding, raise } from "../problems/checklist.ts";
import type { Problem } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import { readHostFeatures } from "./host/features.ts";
import { cgroupProblems, driverProblems, programProblems } from "./host/host-problems.ts";
import { toolPath } from "./host/programs.ts";
import { notShared, propagationOf } from "./host/propagation.ts";
import { podsFolder } from "./layout.ts";
import { learnRuntimeFacts } from "./runtime/runtime-facts.ts";

function finding(detail: string, [first]: Problem[]): Finding {
  return first?.severity === "error" ? raise(first) : { detail, warning: first };
}

export async function checkDevice(list: Checklist, settings: Settings, system: System): Promise<CheckResult[]> {
  const socket = settings.containerRuntimeEndpoint ?? "";
  // The device's own pod network has no CNI config until an agent has written it.
  const needsNetwork = settings.podNetwork === "cni";
  const runtime = await list.run("runtime", async (signal) => ({
    detail: await checkRuntime(socket, system.clock, signal, needsNetwork),
  }));
  const features = await readHostFeatures(toolPath(system.env));
  const cgroups = async (): Promise<Finding> =>
    finding(`version ${features.unified ? 2 : 1}, with ${features.controllers.join(", ")}`, cgroupProblems(features));
  const driver = async (signal: AbortSignal): Promise<Finding> => {
    const client = new RuntimeClient(socket, system.clock);
    const facts = await learnRuntimeFacts(client, settings.cgroupDriver, signal).finally(() => client.close());
    const set = settings.given.has("cgroupDriver") ? settings.cgroupDriver : undefined;
    return finding(facts.cgroupDriver, driverProblems(features, facts.cgroupDriver, set));
  };
  const mounts = async (): Promise<Finding> => {
    const folder = podsFolder(settings);
    const propagation = await propagationOf(folder);
    const detail = `${folder} ${propagation === "shared" ? "is on" : "will be made"} a shared mount`;
    return finding(detail, [...programProblems(features), ...(propagation === "in-use" ? [notShared(folder)] : [])]);
  };
  const unreachable = runtime.problem?.code === "runtime-unreachable";
  return [
    runtime,
    await list.run("cgroups", cgroups),
    ...(await list.chain({ "cgroup-driver": driver }, unreachable ? runtime.name : undefined)),
    await list.run("mounts", mounts),
  ];
}
