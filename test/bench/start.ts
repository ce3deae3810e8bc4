/** From the fork of the agent, which has a certificate, to a watcher seeing its new Node Ready. */
import { condition, leasePath, nodePath } from "../support/api.ts";
import { Device, type Rig, watchFor } from "./device.ts";
import { median, type Report } from "./report.ts";
import { startedAtMs } from "./usage.ts";

async function startToReadyMs({ cluster }: Rig, device: Device): Promise<number> {
  const isReady = (node: unknown): boolean => condition(node, "Ready")?.status === "True";
  const { seen } = await watchFor(cluster, "/api/v1/nodes", device.name, isReady);
  await device.start();
  const startedMs = startedAtMs(device.process.pid);
  const readyMs = await seen;
  await device.process.stop();
  for (const path of [nodePath(device.name), leasePath(device.name)]) await cluster.api.delete(path);
  return readyMs - startedMs;
}

export async function measureStart(rig: Rig, report: Report, repeats: number): Promise<void> {
  await using limpet = await Device.boot(rig, "limpet");
  await using kubelet = await Device.boot(rig, "kubelet");
  const times = { limpet: [] as number[], kubelet: [] as number[] };
  for (let round = 0; round < repeats; round++) {
    for (const device of [limpet, kubelet]) times[device.kind].push(await startToReadyMs(rig, device));
  }
  report.compare("Start to Ready", { limpet: median(times.limpet), kubelet: median(times.kubelet) }, "ms", 0.4);
}
