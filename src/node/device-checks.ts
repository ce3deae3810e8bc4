import type { Settings } from "../config/settings.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { diskRemedy } from "../problems/disk-remedy.ts";
import { type Problem, problem } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import type { Disk } from "../system/disk.ts";
import { codeOf, reasonOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { nodeIpProblem } from "./addresses.ts";

/** It only asks the kernel, so an idle device writes nothing. */
async function readOnlyProblem(disk: Disk, folder: string): Promise<Problem | undefined> {
  try {
    await disk.checkWritable(folder);
  } catch (error) {
    if (codeOf(error) === "EROFS" || codeOf(error) === "EIO") {
      return problem("state-unwritable", `cannot write in ${folder}: ${reasonOf(error)}`, diskRemedy(error));
    }
  }
  return undefined;
}

/** Reports a `--node-ip` that no interface has, and a state folder in which no new pod could be set up. */
export async function checkDevice(
  settings: Pick<Settings, "nodeIP" | "rootDir" | "containerRuntimeEndpoint" | "nodeStatusUpdateFrequency">,
  { clock, disk, machine }: Pick<System, "clock" | "disk" | "machine">,
  problems: ProblemBoard,
  signal: AbortSignal,
): Promise<void> {
  const runsPods = Boolean(settings.containerRuntimeEndpoint);
  while (runsPods || settings.nodeIP.length > 0) {
    problems.report("node IP", nodeIpProblem(settings.nodeIP, machine));
    if (runsPods) problems.report("state folder", await readOnlyProblem(disk, settings.rootDir));
    await sleep(clock, settings.nodeStatusUpdateFrequency, signal);
  }
}
