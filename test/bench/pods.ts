/** What running pods costs. */
import type { Json } from "../support/api.ts";
import { type Device, fillWithPods, idlePod, PODS, podsOn, type Rig, watchFor } from "./device.ts";
import { type IdleCost, idleCost, pairOf, reportIdle, type Timing } from "./idle.ts";
import { median, type Report } from "./report.ts";

export const FEW_PODS = 10;

export type Both<T> = [limpet: T, kubelet: T];

const mean = (values: number[]): number => values.reduce((sum, each) => sum + each) / values.length;

export async function measureIdlePods(
  { cluster }: Rig,
  report: Report,
  devices: Both<Device>,
  timing: Timing,
): Promise<Both<IdleCost>> {
  await Promise.all(devices.map(({ name }) => fillWithPods(cluster, name, FEW_PODS)));
  const [ours, peer] = await Promise.all([idleCost(devices[0], timing), idleCost(devices[1], timing)]);
  reportIdle(report, `${FEW_PODS} pods`, ours, peer, { anon: 0.25, cpu: 0.2 });
  report.compare(`containerd's CPU, ${FEW_PODS} pods`, pairOf(ours, peer, "runtimeCpuMsPerMinute"), "ms/min");
  return [ours, peer];
}

/** From killing a container's process to a watcher seeing that in the pod's status. */
async function crashToStatusMs({ cluster }: Rig, { name, host }: Device): Promise<number> {
  const main = (pod: Json): Json => pod.status.containerStatuses[0];
  const pod = (await podsOn(cluster, name)).find((each) => main(each).restartCount === 0 && main(each).ready);
  const pid = (await host.containerd.tasks()).get(main(pod).containerID.replace("containerd://", ""));
  const ended = (now: Json): unknown => main(now).state.terminated ?? main(now).lastState.terminated;
  const { seen } = await watchFor(cluster, PODS, pod.metadata.name, ended);
  // An agent may look more often just after a change, and a poll has a phase.
  await Bun.sleep(2000 + Math.random() * 2000);
  const killedMs = performance.now();
  await host.sh(`kill -KILL ${pid}`);
  return (await seen) - killedMs;
}

async function createdToRunningMs({ cluster }: Rig, { name }: Device): Promise<number> {
  const pod = idlePod(name);
  const { seen } = await watchFor(cluster, PODS, pod.metadata.name, ({ status }) => status?.phase === "Running");
  await Bun.sleep(Math.random() * 1000);
  const createdMs = performance.now();
  await cluster.api.create(PODS, pod);
  return (await seen) - createdMs;
}

export async function measurePodChanges(
  rig: Rig,
  report: Report,
  devices: Both<Device>,
  repeats: number,
): Promise<void> {
  async function inTurn(trial: typeof crashToStatusMs, rounds: number): Promise<Record<Device["kind"], number[]>> {
    const times = { limpet: [] as number[], kubelet: [] as number[] };
    for (let round = 0; round < rounds; round++) {
      for (const device of devices) times[device.kind].push(await trial(rig, device));
    }
    return times;
  }
  const crashes = await inTurn(crashToStatusMs, Math.min(repeats, FEW_PODS));
  const means = { limpet: mean(crashes.limpet), kubelet: mean(crashes.kubelet) };
  report.compare("Crash shown in the pod's status, mean", means, "ms", 0.5);
  report.atMost("Crash noticed, slowest", Math.max(...crashes.limpet), "ms", 2000, Math.max(...crashes.kubelet));
  const starts = await inTurn(createdToRunningMs, repeats);
  const medians = { limpet: median(starts.limpet), kubelet: median(starts.kubelet) };
  report.compare("Pod created to Running", medians, "ms", 0.8);
}

/** limpet paces its Events, so those of many new pods trickle out for minutes. */
async function untilEventsEnd({ cluster }: Rig): Promise<void> {
  const count = async (): Promise<number> => (await cluster.api.list("/api/v1/namespaces/default/events")).length;
  for (let before = -1, now = await count(); now > before; [before, now] = [now, await count()])
    await Bun.sleep(30_000);
}

export async function measureManyPods(
  rig: Rig,
  report: Report,
  devices: Both<Device>,
  few: Both<IdleCost>,
  count: number,
  timing: Timing,
): Promise<void> {
  await Promise.all(devices.map(({ name }) => fillWithPods(rig.cluster, name, count)));
  await untilEventsEnd(rig);
  const [ours, peer] = await Promise.all([idleCost(devices[0], timing), idleCost(devices[1], timing)]);
  for (const [measure, key, unit] of [
    ["RssAnon", "anonMib", "MiB"],
    ["RSS", "rssMib", "MiB"],
    ["CPU", "cpuMsPerMinute", "ms/min"],
    ["Bytes on the wire", "megabytesPerDay", "MB/day"],
  ] as const) {
    report.compare(`${measure}, ${count} pods`, pairOf(ours, peer, key), unit);
    const growth = `${measure}, growth from ${FEW_PODS} pods`;
    report.atMost(growth, ours[key] / few[0][key], "times", count / FEW_PODS, peer[key] / few[1][key]);
  }
}
