import { basename, dirname, join } from "node:path";
import { formatTime } from "../../values/time.ts";
import type { Context } from "../context.ts";
import type { Run } from "../plan/sync-input.ts";

function stamp(ms: number): string {
  return formatTime(ms).replace(/[-:Z]/g, "").replace("T", "-");
}

function timeOf(stamped: string): number {
  return Date.parse(stamped.replace(/^.*(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)$/, "$1-$2-$3T$4:$5:$6Z")) || 0;
}

/** Rotates a running container's log if it has grown too large. Says whether it did. */
export async function rotateLog(context: Context, { id, logPath }: Run, signal: AbortSignal): Promise<boolean> {
  const { host, runtime, settings } = context;
  const size = await host.sizeOf(logPath);
  // The agent was stopped between the two steps below, or somebody removed the file.
  if (size === undefined) await runtime.call("ReopenContainerLog", { id }, signal, 10_000);
  if (size === undefined || size < settings.containerLogMaxSize) return false;
  const folder = dirname(logPath);
  const older = (await host.list(folder)).filter((name) => name.startsWith(`${basename(logPath)}.`)).sort();
  // The live file and the one about to be rotated count too.
  const excess = Math.max(0, older.length - (settings.containerLogMaxFiles - 2));
  for (const name of older.slice(0, excess)) await host.remove(join(folder, name));
  // Readers put the files in order by name, so a name must sort last even if the clock has gone back.
  const rotated = `${logPath}.${stamp(Math.max(context.nowMs(), timeOf(older.at(-1) ?? "") + 1000))}`;
  await host.rename(logPath, rotated);
  try {
    await runtime.call("ReopenContainerLog", { id }, signal, 10_000);
  } catch (error) {
    // The runtime is still writing to the old file, which must stay where readers look.
    if ((await host.sizeOf(logPath)) === undefined) await host.rename(rotated, logPath);
    throw error;
  }
  return true;
}
