/** What a process costs, read from /proc. Its helper processes, running or ended, count as its own. */
import { readdirSync, readFileSync } from "node:fs";

export const MIB = 2 ** 20;
/** /proc counts time in these ticks, whatever the kernel's own rate. */
const TICK_MS = 10;

export interface Usage {
  rssMib: number;
  anonMib: number;
  cpuMs: number;
  /** Bytes that it has caused to be written to storage. */
  writtenBytes: number;
  descriptors: number;
}

const read = (pid: number, file: string): string => readFileSync(`/proc/${pid}/${file}`, "utf8");
const field = (text: string, name: string): number => Number(text.match(new RegExp(`^${name}:\\s*(\\d+)`, "m"))?.[1]);

/** A field of /proc/PID/stat, numbered as in proc(5). */
function stat(pid: number, number: number): number {
  const text = read(pid, "stat");
  return Number(text.slice(text.lastIndexOf(")") + 2).split(" ")[number - 3]);
}

/** The process's own user and system time, and that of the children it has waited for. */
export function cpuMs(pid: number): number {
  return [14, 15, 16, 17].reduce((sum, number) => sum + stat(pid, number), 0) * TICK_MS;
}

/** What `look` finds, or nothing if its thread or process has just ended. */
function unlessGone<T>(look: () => T[]): T[] {
  try {
    return look();
  } catch {
    return [];
  }
}

export function usageOf(pid: number): Usage {
  const status = read(pid, "status");
  const total: Usage = {
    rssMib: field(status, "VmRSS") / 1024 || 0,
    anonMib: field(status, "RssAnon") / 1024 || 0,
    cpuMs: cpuMs(pid),
    writtenBytes: field(read(pid, "io"), "write_bytes"),
    descriptors: readdirSync(`/proc/${pid}/fd`).length,
  };
  const helpers = readdirSync(`/proc/${pid}/task`)
    .flatMap((task) => unlessGone(() => read(pid, `task/${task}/children`).split(" ").filter(Boolean)))
    .flatMap((child) => unlessGone(() => [usageOf(Number(child))]));
  for (const helper of helpers) for (const key of Object.keys(total) as (keyof Usage)[]) total[key] += helper[key];
  return total;
}

/** When the process was forked, by `performance.now()`. */
export function startedAtMs(pid: number): number {
  const uptimeMs = Number.parseFloat(readFileSync("/proc/uptime", "utf8")) * 1000;
  return performance.now() - (uptimeMs - stat(pid, 22) * TICK_MS);
}
