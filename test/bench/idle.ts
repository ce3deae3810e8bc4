/** What a node costs while nothing happens. */
import { join } from "node:path";
import type { Host } from "../support/host.ts";
import { must } from "../support/process.ts";
import { until } from "../support/wait.ts";
import { Device, type Rig, wireBytes } from "./device.ts";
import { median, type Pair, type Report } from "./report.ts";
import { cpuMs, type Usage, usageOf } from "./usage.ts";

export interface Timing {
  /** Between the last change and the window. */
  settleMs: number;
  windowMs: number;
}

export interface IdleCost {
  /** Medians over the window. */
  anonMib: number;
  rssMib: number;
  cpuMsPerMinute: number;
  /** containerd's, since an agent that polls it moves work there. */
  runtimeCpuMsPerMinute: number;
  megabytesPerDay: number;
  /** Log output included, since a journal would store it. */
  writtenBytes: number;
  /** Files and folders of the host's disk that changed, containerd's aside. */
  changedFiles: number;
}

const SAMPLES = 20;
const LEAST_EXCHANGE_BYTES = 300;

/** One renewal more or less is 3% of a metered window, so bytes are read just after an exchange, at both ends. */
async function afterNextExchange(host: Host): Promise<{ bytes: number; atMs: number }> {
  const before = await wireBytes(host);
  const hasRenewed = async (): Promise<boolean> => (await wireBytes(host)) - before > LEAST_EXCHANGE_BYTES;
  await until("an exchange", hasRenewed, { intervalMs: 500, timeoutMs: 60_000 });
  await Bun.sleep(500);
  return { bytes: await wireBytes(host), atMs: performance.now() };
}

export async function idleCost({ host, process }: Device, { settleMs, windowMs }: Timing): Promise<IdleCost> {
  await Bun.sleep(settleMs);
  const marker = join(host.dir, "window-opened");
  await Bun.write(marker, String(Date.now()));
  const counters = () => ({
    ...usageOf(process.pid),
    runtimeCpuMs: host.runtimeProcess ? cpuMs(host.runtimeProcess.pid) : 0,
    logged: process.output.length,
    atMs: performance.now(),
  });
  const wireFirst = await afterNextExchange(host);
  const first = counters();
  const samples: Usage[] = [];
  while (samples.length < SAMPLES) {
    await Bun.sleep(windowMs / SAMPLES);
    samples.push(usageOf(process.pid));
  }
  const last = counters();
  const wireLast = await afterNextExchange(host);
  const folders = ["lib", "log"].map((folder) => join(host.dir, folder));
  const changed = await must(["find", ...folders, "-name", "containerd", "-prune", "-o", "-cnewer", marker, "-print"]);
  const perMinute = (key: keyof typeof first): number => ((last[key] - first[key]) * 60_000) / (last.atMs - first.atMs);
  return {
    anonMib: median(samples.map(({ anonMib }) => anonMib)),
    rssMib: median(samples.map(({ rssMib }) => rssMib)),
    cpuMsPerMinute: perMinute("cpuMs"),
    runtimeCpuMsPerMinute: perMinute("runtimeCpuMs"),
    megabytesPerDay: (86.4 * (wireLast.bytes - wireFirst.bytes)) / (wireLast.atMs - wireFirst.atMs),
    writtenBytes: last.writtenBytes - first.writtenBytes + last.logged - first.logged,
    changedFiles: changed.split("\n").length - 1,
  };
}

export function pairOf(limpet: IdleCost, kubelet: IdleCost, key: keyof IdleCost): Pair {
  return { limpet: limpet[key], kubelet: kubelet[key] };
}

export function reportIdle(
  report: Report,
  state: string,
  ours: IdleCost,
  peer: IdleCost,
  maxRatio: { anon: number; cpu: number },
): void {
  report.compare(`RssAnon, ${state}`, pairOf(ours, peer, "anonMib"), "MiB", maxRatio.anon);
  report.compare(`RSS, ${state}`, pairOf(ours, peer, "rssMib"), "MiB");
  report.compare(`CPU, ${state}`, pairOf(ours, peer, "cpuMsPerMinute"), "ms/min", maxRatio.cpu);
  report.compare(`Bytes on the wire, ${state}`, pairOf(ours, peer, "megabytesPerDay"), "MB/day", 0.5);
  report.atMost(`Disk and log writes, ${state}`, ours.writtenBytes, "B", 0, peer.writtenBytes);
  report.atMost(`Files changed, ${state}`, ours.changedFiles, "", 0, peer.changedFiles);
}

export async function measureIdle(rig: Rig, report: Report, timing: Timing): Promise<void> {
  await using kubelet = await Device.ready(rig, "kubelet");
  await using limpet = await Device.ready(rig, "limpet");
  await using metered = await Device.ready(rig, "limpet", { flags: ["--metered"] });
  await using withRuntime = await Device.ready(rig, "limpet", { runtime: true });
  await using meteredWithRuntime = await Device.ready(rig, "limpet", { runtime: true, flags: ["--metered"] });
  // A window seldom holds a report of unchanged status. These two differ only in how many they send.
  const reporting = (period: string): Promise<Device> =>
    Device.ready(rig, "limpet", { flags: [`--node-status-report-frequency=${period}`] });
  await using chatty = await reporting("30s");
  await using silent = await reporting("24h");
  const [peer, ours, frugal, frequent, never, oursWithRuntime, frugalWithRuntime] = await Promise.all([
    idleCost(kubelet, timing),
    idleCost(limpet, timing),
    idleCost(metered, timing),
    idleCost(chatty, timing),
    idleCost(silent, timing),
    idleCost(withRuntime, timing),
    idleCost(meteredWithRuntime, timing),
  ]);
  reportIdle(report, "idle", ours, peer, { anon: 0.2, cpu: 0.1 });
  const reportMegabytes = (frequent.megabytesPerDay - never.megabytesPerDay) / 2880;
  report.note("One report of unchanged status", 1000 * reportMegabytes, "kB");
  const day = (cost: IdleCost, reports: number): number => cost.megabytesPerDay + reports * reportMegabytes;
  report.atMost("An idle day, with its 48 reports", day(ours, 48), "MB", 6.4, peer.megabytesPerDay);
  report.atMost("An idle day with --metered, with its 24 reports", day(frugal, 24), "MB", 3.3, peer.megabytesPerDay);
  report.atMost("An idle day with a runtime", day(oursWithRuntime, 48), "MB", 6.4, peer.megabytesPerDay);
  report.atMost(
    "An idle day with a runtime and --metered",
    day(frugalWithRuntime, 24),
    "MB",
    3.3,
    peer.megabytesPerDay,
  );
}
