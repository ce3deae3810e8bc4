import { basename, dirname, join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { formatTime } from "../../values/time.ts";
import type { Host } from "../host/host.ts";
import type { Run } from "../plan/runtime-state.ts";
import type { RuntimeMonitor } from "./runtime-monitor.ts";

interface RotationParts {
  settings: Pick<Settings, "containerLogMaxSize" | "containerLogMaxFiles">;
  clock: Clock;
  problems: ProblemBoard;
  runtime: Runtime;
  host: Pick<Host, "files">;
  runtimeMonitor: Pick<RuntimeMonitor, "state">;
  nowMs(): number;
}

const CHECK_MS = 10_000;
/** While a log is growing fast, it is looked at this often. */
const BUSY_MS = 1000;

function stamp(ms: number): string {
  return formatTime(ms).replace(/[-:Z]/g, "").replace("T", "-");
}

function timeOf(stamped: string): number {
  return Date.parse(stamped.replace(/^.*(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)$/, "$1-$2-$3T$4:$5:$6Z")) || 0;
}

/** Rotates a running container's log if it has grown too large. Says whether it did. */
async function rotateLog(parts: RotationParts, { id, logPath }: Run, signal: AbortSignal): Promise<boolean> {
  const { host, runtime, settings } = parts;
  const size = await host.files.sizeOf(logPath);
  // The agent was stopped between the two steps below, or somebody removed the file.
  if (size === undefined) await runtime.call("ReopenContainerLog", { id }, signal, 10_000);
  if (size === undefined || size < settings.containerLogMaxSize || settings.containerLogMaxSize < 0) return false;
  const folder = dirname(logPath);
  const older = (await host.files.list(folder)).filter((name) => name.startsWith(`${basename(logPath)}.`)).sort();
  // The live file and the one about to be rotated count too.
  const excess = Math.max(0, older.length - (settings.containerLogMaxFiles - 2));
  for (const name of older.slice(0, excess)) await host.files.remove(join(folder, name));
  // Readers put the files in order by name, so a name must sort last even if the clock has gone back.
  const rotated = `${logPath}.${stamp(Math.max(parts.nowMs(), timeOf(older.at(-1) ?? "") + 1000))}`;
  await host.files.rename(logPath, rotated);
  try {
    await runtime.call("ReopenContainerLog", { id }, signal, 10_000);
  } catch (error) {
    // The runtime is still writing to the old file, which must stay where readers look.
    if ((await host.files.sizeOf(logPath)) === undefined) await host.files.rename(rotated, logPath);
    throw error;
  }
  return true;
}

export async function rotateLogs(parts: RotationParts, runs: () => Run[], signal: AbortSignal): Promise<never> {
  const { clock, problems, runtimeMonitor } = parts;
  let failedBefore = new Set<string>();
  for (let busyUntilMs = 0; ; ) {
    await sleep(clock, clock.monotonicMs() < busyUntilMs ? BUSY_MS : CHECK_MS, signal);
    const failed = new Set<string>();
    let lasting: Problem | undefined;
    for (const run of runtimeMonitor.state.kind === "up" ? runs() : []) {
      if (run.state !== "running" || !run.logPath) continue;
      try {
        if (await rotateLog(parts, run, signal)) busyUntilMs = clock.monotonicMs() + CHECK_MS;
      } catch (error) {
        signal.throwIfAborted();
        failed.add(run.id);
        // One failure may only mean that the container has just exited.
        if (failedBefore.has(run.id))
          lasting ??= problem("pod-support-failing", `cannot rotate the log ${run.logPath}: ${messageOf(error)}`);
      }
    }
    failedBefore = failed;
    problems.report("log rotation", lasting);
  }
}
