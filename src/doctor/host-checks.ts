/** The checks of what pods need from the device. They are loaded only when a runtime is set. */
import type { Settings } from "../config/settings.ts";
import { RuntimeClient } from "../cri/client.ts";
import { readHostFeatures } from "../pods/host/features.ts";
import { cgroupProblems, driverProblems, programProblems } from "../pods/host/host-problems.ts";
import { toolPath } from "../pods/host/programs.ts";
import { notShared, propagationOf } from "../pods/host/propagation.ts";
import { podsFolder } from "../pods/layout.ts";
import { learnRuntimeFacts } from "../pods/runtime/runtime-facts.ts";
import type { Problem } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import { type Checklist, type CheckResult, type Finding, raise } from "./checklist.ts";

function finding(detail: string, [first]: Problem[]): Finding {
  return first?.severity === "error" ? raise(first) : { detail, warning: first };
}

/** `runtime` is the result of the runtime's own check. */
export async function checkHost(
  list: Checklist,
  settings: Settings,
  system: System,
  runtime: CheckResult,
): Promise<CheckResult[]> {
  const features = await readHostFeatures(toolPath(system.env));
  const cgroups = async (): Promise<Finding> =>
    finding(`version ${features.unified ? 2 : 1}, with ${features.controllers.join(", ")}`, cgroupProblems(features));
  const driver = async (signal: AbortSignal): Promise<Finding> => {
    const client = new RuntimeClient(settings.containerRuntimeEndpoint ?? "", system.clock);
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
    await list.run("cgroups", cgroups),
    ...(await list.chain({ "cgroup-driver": driver }, unreachable ? runtime.name : undefined)),
    await list.run("mounts", mounts),
  ];
}
