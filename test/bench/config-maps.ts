/** What large ConfigMaps cost in memory and in writes. Each trial has a new device. */
import { randomBytes } from "node:crypto";
import { condition, type Json } from "../support/api.ts";
import { uniqueName } from "../support/cluster.ts";
import { lastLines } from "../support/process.ts";
import { until } from "../support/wait.ts";
import { Device, idlePod, type Kind, PODS, podsOn, type Rig } from "./device.ts";
import type { Report } from "./report.ts";
import { MIB, usageOf } from "./usage.ts";

const CONFIG_MAPS = "/api/v1/namespaces/default/configmaps";
const CAP_BYTES = 64 * MIB;
const SAMPLE_MS = 10;

/** 1 MB of random text. */
const megabyte = (): Json => ({ data: { file: randomBytes(750_000).toString("base64") } });

interface Trial {
  peakMib: number;
  writtenMib: number;
  survived: boolean;
}

/** Starts `pods` pods that each mount the same `maps` ConfigMaps, changes every one, and waits to see that. */
async function trial(rig: Rig, kind: Kind, pods: number, maps: number, capped = false): Promise<Trial> {
  const { api } = rig.cluster;
  await using device = await Device.ready(rig, kind, { runtime: true });
  const { host, process: agent } = device;
  if (capped) await capMemory(device);
  const names = Array.from({ length: maps }, () => uniqueName("large"));
  for (const name of names) await api.create(CONFIG_MAPS, { metadata: { name }, ...megabyte() });
  const before = usageOf(agent.pid).writtenBytes;
  let peakMib = 0;
  const sampling = setInterval(() => {
    if (agent.running) peakMib = Math.max(peakMib, usageOf(agent.pid).anonMib);
  }, SAMPLE_MS);
  const untilOrDead = (what: string, done: () => Promise<boolean>): Promise<unknown> =>
    until(what, async () => !agent.running || done(), {
      intervalMs: 1000,
      timeoutMs: 240_000,
      explain: () => lastLines(agent.output),
    });
  try {
    for (let count = 0; count < pods; count++) {
      const pod = idlePod(device.name);
      pod.spec.volumes = names.map((name) => ({ name, configMap: { name } }));
      pod.spec.containers[0].volumeMounts = names.map((name) => ({ name, mountPath: `/${name}` }));
      await api.create(PODS, pod);
    }
    await untilOrDead("the pods to be Ready", async () =>
      (await podsOn(rig.cluster, device.name)).every((pod) => condition(pod, "Ready")?.status === "True"),
    );
    for (const name of names)
      await api.patch(`${CONFIG_MAPS}/${name}`, { data: { ...megabyte().data, changed: "yes" } });
    const changed = `find /var/lib/limpet /var/lib/kubelet -type l -name changed 2>/dev/null | wc -l`;
    await untilOrDead("the change to show", async () => Number(await host.sh(changed)) === pods * maps);
    await Bun.sleep(5000);
  } finally {
    clearInterval(sampling);
  }
  const survived = agent.running;
  return { peakMib, survived, writtenMib: survived ? (usageOf(agent.pid).writtenBytes - before) / MIB : Number.NaN };
}

/** Moves the agent into a memory cgroup of its own. What it has allocated so far is taken off the cap. */
async function capMemory({ host, process: agent }: Device): Promise<void> {
  const limit = CAP_BYTES - Math.ceil(usageOf(agent.pid).anonMib * MIB);
  const innerPid = /^NSpid:.*\s(\d+)$/m.exec(await Bun.file(`/proc/${agent.pid}/status`).text())?.[1];
  await host.sh(`set -e; cd /sys/fs/cgroup
    if [ -e cgroup.controllers ]; then file=memory.max; else cd memory; file=memory.limit_in_bytes; fi
    mkdir capped; echo ${limit} >capped/$file; echo ${innerPid} >capped/cgroup.procs`);
}

export async function measureConfigMaps(rig: Rig, report: Report): Promise<void> {
  const both = (pods: number, maps: number): Promise<Trial[]> =>
    Promise.all([trial(rig, "limpet", pods, maps), trial(rig, "kubelet", pods, maps)]);
  const pair = ([ours, peer]: Trial[], key: "peakMib" | "writtenMib") => ({ limpet: ours[key], kubelet: peer[key] });
  report.compare("Peak RssAnon, one pod with ten 1 MB ConfigMaps", pair(await both(1, 10), "peakMib"), "MiB", 0.5);
  const { survived } = await trial(rig, "limpet", 1, 10, true);
  report.atMost("The same under a 64 MiB cap, kills", survived ? 0 : 1, "", 0);
  const shared = await both(10, 1);
  report.compare("Peak RssAnon, ten pods that share one", pair(shared, "peakMib"), "MiB", 0.5);
  report.compare("Bytes written, ten pods that share one", pair(shared, "writtenMib"), "MiB", 1.1);
}
