/** The least memory, page cache included, with which an agent does its work. */
import { copyFile } from "node:fs/promises";
import { join } from "node:path";
import { condition, leasePath, nodePath } from "../support/api.ts";
import { tempDir } from "../support/cleanup.ts";
import { uniqueName } from "../support/cluster.ts";
import { Host } from "../support/host.ts";
import { type Child, must } from "../support/process.ts";
import { program } from "../support/tools.ts";
import { Hopeless, until } from "../support/wait.ts";
import { idlePod, type Kind, PODS, podsOn, type Rig } from "./device.ts";
import { progress, type Report } from "./report.ts";
import { MIB } from "./usage.ts";

const STEP_MS = 25_000;
const RANGE_MIB = { limpet: [4, 36], kubelet: [16, 80] };

/** Runs its arguments in a memory cgroup of their own, of either version, with $0 bytes and no swap. */
const CAPPED = `
  cd /sys/fs/cgroup
  if [ -d memory ]; then
    mkdir memory/capped; cd memory/capped; echo "$0" >memory.limit_in_bytes; echo 0 >memory.swappiness
  else
    echo +memory >cgroup.subtree_control; mkdir capped; cd capped; echo "$0" >memory.max; echo 0 >memory.swap.max
  fi
  echo $$ >cgroup.procs; cd /; exec "$@"`;

/** The command that runs the program `file` under a cap, from a cold cache. */
export async function capped(file: string, capMib: number): Promise<string[]> {
  // A page is charged to whoever reads it first, so none of the program may be cached.
  await must(["dd", `of=${file}`, "oflag=nocache", "conv=notrunc,fdatasync", "count=0"]);
  return ["sh", "-ec", CAPPED, String(capMib * MIB), file];
}

/** By bisection, to 1 MiB. */
export async function leastMib(range: number[], worksIn: (capMib: number) => Promise<boolean>): Promise<number> {
  let [fails, least] = [range[0], Number.POSITIVE_INFINITY];
  for (let works = range[1]; works - fails > 1; ) {
    const capMib = Math.round((fails + works) / 2);
    if (await worksIn(capMib)) works = least = capMib;
    else fails = capMib;
  }
  return least;
}

async function startCapped({ cluster }: Rig, kind: Kind, host: Host, file: string, capMib: number): Promise<Child> {
  const command = await capped(file, capMib);
  if (kind === "kubelet") return host.startKubelet(cluster, { command });
  return (await host.startAgent(cluster, { command, flags: ["--cluster-dns=10.96.0.10"] })).process;
}

export async function worksUnder(rig: Rig, kind: Kind, file: string, capMib: number): Promise<boolean> {
  const { cluster, network } = rig;
  const { api } = cluster;
  await using host = await Host.start({ network, name: uniqueName(kind) });
  const agent = await startCapped(rig, kind, host, file, capMib);
  const seconds: string[] = [];
  async function step(what: string, isDone: () => Promise<unknown>): Promise<void> {
    const startedMs = performance.now();
    const probe = () => (agent.running ? isDone() : Promise.reject(new Hopeless("it was killed")));
    await until(what, probe, { timeoutMs: STEP_MS, intervalMs: 250 });
    seconds.push(`${what} ${((performance.now() - startedMs) / 1000).toFixed(1)} s`);
  }
  const renewedAt = async () => (await api.get(leasePath(host.name))).spec.renewTime;
  const pods = [1, 2, 3].map(() => idlePod(host.name));
  const isReady = (pod) => condition(pod, "Ready")?.status === "True";
  try {
    await step("start", async () => (await api.isReady(host.name)) && renewedAt());
    const first = await renewedAt();
    await step("renewal", async () => (await renewedAt()) !== first);
    for (const pod of pods) await api.create(PODS, pod);
    await step("pods", async () => (await podsOn(cluster, host.name)).filter(isReady).length === pods.length);
    for (const { metadata } of pods) await api.delete(`${PODS}/${metadata.name}`);
    await step("deletion", async () => (await podsOn(cluster, host.name)).length === 0);
    progress(`${kind} works in ${capMib} MiB: ${seconds.join(", ")}`);
    return true;
  } catch (error) {
    progress(`${kind} fails in ${capMib} MiB: ${String(error.message).split("\n")[0]}`);
    return false;
  } finally {
    await api.delete(nodePath(host.name)).catch(() => {});
  }
}

async function leastCapMib(rig: Rig, kind: Kind): Promise<number> {
  const file = join(tempDir("cold"), kind);
  await copyFile(kind === "limpet" ? rig.limpet : await program("kubelet"), file);
  return leastMib(RANGE_MIB[kind], (capMib) => worksUnder(rig, kind, file, capMib));
}

export async function measureMemoryCap(rig: Rig, report: Report): Promise<void> {
  const caps = { limpet: await leastCapMib(rig, "limpet"), kubelet: await leastCapMib(rig, "kubelet") };
  report.compare("The least memory to start, renew, and run and delete three pods", caps, "MiB", 0.4);
}
