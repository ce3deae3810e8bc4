/** A pod with a large ConfigMap, over a mobile link. */
import { randomBytes } from "node:crypto";
import { uniqueName } from "../support/cluster.ts";
import { Renewals } from "../support/renewals.ts";
import { mobileLink, slowDown } from "../support/slow-wire.ts";
import { Device, type Kind, PODS, podMounting, type Rig, wireBytes } from "./device.ts";
import type { Report } from "./report.ts";

const CASES = [
  { kilobytes: 600, kilobitsPerSecond: 128 },
  { kilobytes: 300, kilobitsPerSecond: 32 },
];
const GIVE_UP_MS = 420_000;

interface Cost {
  seconds: number;
  kilobytes: number;
  longestGapSeconds: number;
  secondsNotReady: number;
}

async function costOfPod(
  rig: Rig,
  kind: Kind,
  { kilobytes, kilobitsPerSecond }: (typeof CASES)[number],
): Promise<Cost> {
  const { api } = rig.cluster;
  await using device = await Device.boot(rig, kind, { runtime: true });
  await using _slow = await slowDown(rig.network, device.host.wire, mobileLink(kilobitsPerSecond));
  await device.start();
  await api.untilReady(device.name);
  using renewals = await Renewals.record(api, device.name);
  await renewals.next(2);
  const name = uniqueName("large");
  // Random text, which gzip shrinks by a quarter.
  const data = { file: randomBytes(750 * kilobytes).toString("base64") };
  await api.create("/api/v1/namespaces/default/configmaps", { metadata: { name }, data });
  const pod = podMounting(device.name, name);
  const [startedMs, bytesBefore] = [performance.now(), await wireBytes(device.host)];
  await api.create(PODS, pod);
  let secondsNotReady = 0;
  let running = false;
  while (!running && performance.now() - startedMs < GIVE_UP_MS) {
    await Bun.sleep(500);
    if (!(await api.isReady(device.name))) secondsNotReady += 0.5;
    running = (await api.get(`${PODS}/${pod.metadata.name}`)).status.phase === "Running";
  }
  const seconds = running ? (performance.now() - startedMs) / 1000 : Number.POSITIVE_INFINITY;
  const spent = (await wireBytes(device.host)) - bytesBefore;
  await renewals.next();
  return { seconds, kilobytes: spent / 1000, longestGapSeconds: Math.max(...renewals.gapsMs) / 1000, secondsNotReady };
}

export async function measureSlowLink(rig: Rig, report: Report): Promise<void> {
  const measured = CASES.map(async (each) => {
    const [ours, peer] = await Promise.all([costOfPod(rig, "limpet", each), costOfPod(rig, "kubelet", each)]);
    const what = `${each.kilobytes} kB at ${each.kilobitsPerSecond} kbit/s`;
    report.compare(`${what}: time to Running`, { limpet: ours.seconds, kubelet: peer.seconds }, "s", 1);
    report.compare(`${what}: bytes`, { limpet: ours.kilobytes, kubelet: peer.kilobytes }, "kB", 1);
    report.atMost(`${what}: longest gap between renewals`, ours.longestGapSeconds, "s", 15, peer.longestGapSeconds);
    report.atMost(`${what}: time not Ready`, ours.secondsNotReady, "s", 0, peer.secondsNotReady);
  });
  await Promise.all(measured);
}
