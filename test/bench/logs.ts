/** What the node API costs in memory: with a huge log, and with readers that take nothing. */
import { open } from "node:fs/promises";
import { must, plainEnv } from "../support/process.ts";
import { Device, fillWithPods, PODS, podsOn, type Rig } from "./device.ts";
import { FEW_PODS } from "./pods.ts";
import type { Report } from "./report.ts";
import { cpuMs, usageOf } from "./usage.ts";

const LINE = `${"x".repeat(99)}\n`;
const LINES_IN_A_MEGABYTE = 1e6 / LINE.length;
const STALL_SECONDS = 15;
const SETTLE_MS = 30_000;
const MAX_PEAK_MIB = 20;

async function append(path: string, megabytes: number): Promise<void> {
  const block = Buffer.from(`${new Date().toISOString()} stdout F ${LINE}`.repeat(LINES_IN_A_MEGABYTE));
  await using file = await open(path, "a");
  for (let written = 0; written < megabytes; written++) await file.appendFile(block);
}

export async function measureLogs(rig: Rig, report: Report): Promise<void> {
  const { cluster } = rig;
  await using device = await Device.ready(rig, "limpet", { runtime: true, flags: ["--container-log-max-size=4Gi"] });
  await fillWithPods(cluster, device.name, FEW_PODS);
  const [{ metadata }] = await podsOn(cluster, device.name);
  const log = device.host.path(`/var/log/pods/default_${metadata.name}_${metadata.uid}/main/0.log`);
  const { pid } = device.process;
  const anonMib = (): number => usageOf(pid).anonMib;

  /** Runs kubectl into a reader that first sleeps, and checks that every byte arrives. */
  async function read(
    args: string[],
    bytes: number,
    stallSeconds = 0,
    inputBytes = 0,
  ): Promise<{ peakMib: number; cpuSeconds: number }> {
    const kubectl = await cluster.kubectlCommand(args);
    const cpuBeforeMs = cpuMs(pid);
    let peakMib = anonMib();
    const sampler = setInterval(() => {
      peakMib = Math.max(peakMib, anonMib());
    }, 50);
    const pipeline = [
      "sh",
      "-c",
      `head -c ${inputBytes} /dev/zero | "$@" | (sleep ${stallSeconds}; wc -c)`,
      "sh",
      ...kubectl,
    ];
    const count = await must(pipeline, { env: plainEnv(), timeoutMs: 600_000 }).finally(() => clearInterval(sampler));
    if (Number(count) !== bytes) throw new Error(`kubectl ${args.join(" ")} gave ${count} bytes, not ${bytes}`);
    return { peakMib, cpuSeconds: (cpuMs(pid) - cpuBeforeMs) / 1000 };
  }

  await Bun.sleep(SETTLE_MS);
  report.note(`RssAnon, ${FEW_PODS} pods, before any request`, anonMib(), "MiB");
  await cluster.api.text(`/api/v1/nodes/${device.name}/proxy/metrics/resource`);
  report.note("RssAnon after a request for metrics", anonMib(), "MiB");
  await append(log, 100);
  const small = await read(["logs", metadata.name], 1e8);
  report.atMost("Peak RssAnon, reading a 100 MB log", small.peakMib, "MiB", MAX_PEAK_MIB);
  const stalled = await read(["logs", metadata.name], 1e8, STALL_SECONDS);
  report.atMost(`Peak RssAnon, a log's reader stalls for ${STALL_SECONDS} s`, stalled.peakMib, "MiB", MAX_PEAK_MIB);

  await append(log, 900);
  // `kubectl logs` writes each line by itself, which would take minutes.
  const large = await read(["get", `--raw=${PODS}/${metadata.name}/log`], 1e9);
  report.atMost("Peak RssAnon, reading a 1 GB log", large.peakMib, "MiB", MAX_PEAK_MIB);
  report.note("CPU, reading a 1 GB log", large.cpuSeconds, "s");
  const tail = await read(["logs", metadata.name, "--tail=10"], 10 * LINE.length);
  report.note("CPU, reading its last 10 lines", tail.cpuSeconds * 1000, "ms");

  const exec = await read(["exec", metadata.name, "--", "head", "-c", "300000000", "/dev/zero"], 3e8, STALL_SECONDS);
  report.atMost(`Peak RssAnon, 300 MB from exec, stalled for ${STALL_SECONDS} s`, exec.peakMib, "MiB", MAX_PEAK_MIB);
  const echo = await read(["exec", "-i", metadata.name, "--", "cat"], 1e8, 0, 1e8);
  report.atMost("Peak RssAnon, 100 MB through exec and back", echo.peakMib, "MiB", MAX_PEAK_MIB);
  await Bun.sleep(SETTLE_MS);
  report.note(`RssAnon ${SETTLE_MS / 1000} s later`, anonMib(), "MiB");
}
