/** What the node API costs in memory: with a huge log, and with readers that take nothing. */
import { open, readdir } from "node:fs/promises";
import { join } from "node:path";
import { must, plainEnv } from "../support/process.ts";
import { Device, fillWithPods, podsOn, type Rig } from "./device.ts";
import type { Report } from "./report.ts";
import { usageOf } from "./usage.ts";

const LINE = `${"x".repeat(99)}\n`;
const LINES_IN_A_MEGABYTE = 1e6 / LINE.length;
const STALL_SECONDS = 15;
/** Ten times the log, or a reader that stalls, may add this much: the collector's peaks vary. */
const MAX_GROWTH_MIB = 8;

async function append(path: string, megabytes: number): Promise<void> {
  const block = Buffer.from(`${new Date().toISOString()} stdout F ${LINE}`.repeat(LINES_IN_A_MEGABYTE));
  await using file = await open(path, "a");
  for (let written = 0; written < megabytes; written++) await file.appendFile(block);
}

export async function measureLogs(rig: Rig, report: Report): Promise<void> {
  const { cluster } = rig;
  await using device = await Device.ready(rig, "limpet", { runtime: true, flags: ["--container-log-max-size=4Gi"] });
  await fillWithPods(cluster, device.name, 1);
  const [{ metadata }] = await podsOn(cluster, device.name);
  const logs = device.host.path("/var/log/pods");
  const log = join(logs, ...(await readdir(logs)), "main/0.log");
  const anonMib = (): number => usageOf(device.process.pid).anonMib;

  /** Runs kubectl into a reader that first sleeps, and checks that every byte arrives. */
  async function read(args: string[], bytes: number, stallSeconds = 0): Promise<{ peakMib: number; seconds: number }> {
    const kubectl = await cluster.kubectlCommand(args);
    const startedMs = performance.now();
    let peakMib = anonMib();
    const sampler = setInterval(() => {
      peakMib = Math.max(peakMib, anonMib());
    }, 50);
    const pipeline = ["sh", "-c", `"$@" | (sleep ${stallSeconds}; wc -c)`, "sh", ...kubectl];
    const count = await must(pipeline, { env: plainEnv(), timeoutMs: 600_000 }).finally(() => clearInterval(sampler));
    if (Number(count) !== bytes) throw new Error(`kubectl ${args.join(" ")} gave ${count} bytes, not ${bytes}`);
    return { peakMib, seconds: (performance.now() - startedMs) / 1000 };
  }

  report.note("RssAnon, 1 pod, before any request", anonMib(), "MiB");
  await append(log, 100);
  const small = await read(["logs", metadata.name], 1e8);
  report.note("Peak RssAnon, reading a 100 MB log", small.peakMib, "MiB");
  const limitMib = small.peakMib + MAX_GROWTH_MIB;
  const stalled = await read(["logs", metadata.name], 1e8, STALL_SECONDS);
  report.atMost(`Peak RssAnon, a log's reader stalls for ${STALL_SECONDS} s`, stalled.peakMib, "MiB", limitMib);

  await append(log, 900);
  const large = await read(["logs", metadata.name], 1e9);
  report.atMost("Peak RssAnon, reading a 1 GB log", large.peakMib, "MiB", limitMib);
  report.note("Reading a 1 GB log", large.seconds, "s");
  const tail = await read(["logs", metadata.name, "--tail=10"], 10 * LINE.length);
  report.note("Its last 10 lines", tail.seconds, "s");

  const exec = await read(["exec", metadata.name, "--", "head", "-c", "300000000", "/dev/zero"], 3e8, STALL_SECONDS);
  report.atMost(`Peak RssAnon, 300 MB from exec, stalled for ${STALL_SECONDS} s`, exec.peakMib, "MiB", limitMib);
  await Bun.sleep(30_000);
  report.note("RssAnon 30 s later", anonMib(), "MiB");
}
