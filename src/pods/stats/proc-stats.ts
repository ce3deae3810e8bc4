/** What /proc says of the whole device, and of a network namespace. */
import { type InterfaceStats, parseNetDev } from "../../system/interfaces.ts";
import { field, TICKS_PER_SECOND, textOf, type Usage } from "./cgroup-stats.ts";

/** cAdvisor leaves these out, since they only repeat what pods' own interfaces count. */
const PASSED_OVER = /^(lo|veth|docker|nerdctl)/;

/** Those that a process sees. */
export async function interfacesOf(pid: string): Promise<InterfaceStats[]> {
  return parseNetDev(await textOf(`/proc/${pid}/net/dev`)).filter(({ name }) => !PASSED_OVER.test(name));
}

export async function defaultInterface(): Promise<string | undefined> {
  return /^(\S+)\t00000000\t/m.exec(await textOf("/proc/net/route"))?.[1];
}

export async function nodeUsage(): Promise<Usage> {
  const [stat = "", meminfo = "", vmstat = ""] = await Promise.all(
    ["stat", "meminfo", "vmstat"].map((name) => textOf(`/proc/${name}`)),
  );
  // User, nice and system, then past idle and iowait to the two kinds of interrupt.
  const busy = /^cpu +(\d+) (\d+) (\d+) \d+ \d+ (\d+) (\d+)/.exec(stat)?.slice(1).map(Number);
  const seconds = (from: number, to: number): number | undefined =>
    busy && busy.slice(from, to).reduce((sum, ticks) => sum + ticks) / TICKS_PER_SECOND;
  const bytes = (name: string): number | undefined => field(meminfo, `${name}:`, 1 / 1024);
  const less = (whole: number | undefined, name: string): number | undefined => whole && whole - (bytes(name) ?? 0);
  const usage = less(bytes("MemTotal"), "MemFree");
  return {
    cpu: { usageSeconds: seconds(0, 5), userSeconds: seconds(0, 2), systemSeconds: seconds(2, 5) },
    memory: {
      usage,
      workingSet: less(usage, "Inactive\\(file\\)"),
      rss: bytes("AnonPages"),
      cache: bytes("Cached"),
      swap: less(bytes("SwapTotal"), "SwapFree"),
      limit: bytes("MemTotal"),
      pageFaults: field(vmstat, "pgfault"),
      majorPageFaults: field(vmstat, "pgmajfault"),
    },
  };
}
