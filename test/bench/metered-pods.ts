/** What pods cost on a metered link, beyond what the node costs anyway. */
import { condition, type Json } from "../support/api.ts";
import { until } from "../support/wait.ts";
import { Device, idlePod, type Kind, PODS, type Rig, wireBytes } from "./device.ts";
import { median, type Report } from "./report.ts";

/** A whole number of either agent's heartbeats, and time enough for the kubelet to finish with a pod. */
const POD_WINDOW_MS = 40_000;
const FLIP_SECONDS = 10;

async function bytesIn({ host }: Device, windowMs: number, work = async (): Promise<void> => {}): Promise<number> {
  const before = await wireBytes(host);
  await Promise.all([Bun.sleep(windowMs), work()]);
  return (await wireBytes(host)) - before;
}

const metered = (rig: Rig, kind: Kind): Promise<Device> =>
  Device.ready(rig, kind, { runtime: true, flags: ["--metered"] });

async function run({ cluster: { api } }: Rig, pod: Json): Promise<string> {
  const path = `${PODS}/${pod.metadata.name}`;
  await api.create(PODS, pod);
  await until(`${path} to be Ready`, async () => condition(await api.get(path), "Ready")?.status === "True");
  return path;
}

async function kilobytesForOnePod(rig: Rig, kind: Kind): Promise<number> {
  const { api } = rig.cluster;
  await using device = await metered(rig, kind);
  await Bun.sleep(25_000);
  const idle: number[] = [];
  const busy: number[] = [];
  for (let round = 0; round < 3; round++) {
    idle.push(await bytesIn(device, POD_WINDOW_MS));
    const life = async (): Promise<void> => {
      const path = await run(rig, idlePod(device.name));
      await Bun.sleep(5000);
      await api.delete(path);
      await until(`${path} to be gone`, async () => !(await api.find(path)));
    };
    busy.push(await bytesIn(device, POD_WINDOW_MS, life));
  }
  return (median(busy) - median(idle)) / 1000;
}

async function megabytesADayFlapping(rig: Rig, kind: Kind, windowMs: number): Promise<number> {
  await using device = await metered(rig, kind);
  const pod = idlePod(device.name);
  const flip = `while :; do touch /tmp/ok; sleep ${FLIP_SECONDS}; rm /tmp/ok; sleep ${FLIP_SECONDS}; done`;
  pod.spec.containers[0].command = ["sh", "-c", flip];
  const exec = { command: ["test", "-e", "/tmp/ok"] };
  pod.spec.containers[0].readinessProbe = { exec, periodSeconds: 2, failureThreshold: 1, timeoutSeconds: 5 };
  await run(rig, pod);
  await Bun.sleep(60_000);
  return ((await bytesIn(device, windowMs)) * 86.4) / windowMs;
}

export async function measureMeteredPods(rig: Rig, report: Report, windowMs: number): Promise<void> {
  const [limpet, kubelet, ours, peer] = await Promise.all([
    kilobytesForOnePod(rig, "limpet"),
    kilobytesForOnePod(rig, "kubelet"),
    megabytesADayFlapping(rig, "limpet", windowMs),
    megabytesADayFlapping(rig, "kubelet", windowMs),
  ]);
  report.compare("Bytes for one pod created and deleted, --metered", { limpet, kubelet }, "kB", 0.4);
  const flapping = `Bytes with a probe that flips every ${FLIP_SECONDS} s, --metered`;
  report.compare(flapping, { limpet: ours, kubelet: peer }, "MB/day", 0.1);
}
