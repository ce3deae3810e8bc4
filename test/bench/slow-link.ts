/** A pod with a large ConfigMap, over a mobile link. */
import { randomBytes } from "node:crypto";
import { uniqueName } from "../support/cluster.ts";
import { Renewals } from "../support/renewals.ts";
import { mobileLink, slowDown } from "../support/slow-wire.ts";
import { Device, type Kind, PODS, podMounting, type Rig, wireBytes } from "./device.ts";
import type { Report } from "./report.ts";

const KILOBITS_PER_SECOND = 128;
/** Text is random, and gzip shrinks it by a quarter. Binary data it does not shrink. */
const TRIALS = [200, 400, 600, 750, 900].flatMap((kilobytes) => [
  { kilobytes, form: "text" },
  { kilobytes, form: "binary" },
]);
/** Each trial has two devices, and they mostly wait. */
const TRIALS_AT_ONCE = 5;
/** Headers, the pod's other calls and a list that is given up early stay below this. A second download cannot. */
const ONCE = { timesSize: 1.25, plusKilobytes: 60 };
const GIVE_UP_MS = 420_000;

interface Cost {
  seconds: number;
  kilobytes: number;
  longestGapSeconds: number;
  secondsNotReady: number;
}

async function costOfPod(rig: Rig, kind: Kind, { kilobytes, form }: (typeof TRIALS)[number]): Promise<Cost> {
  const { api } = rig.cluster;
  await using device = await Device.boot(rig, kind, { runtime: true });
  await using _slow = await slowDown(rig.network, device.host.wire, mobileLink(KILOBITS_PER_SECOND));
  await device.start();
  await api.untilReady(device.name);
  using renewals = await Renewals.record(api, device.name);
  await renewals.next(2);
  const name = uniqueName("large");
  const base64Of = (bytes: number) => ({ file: randomBytes(bytes).toString("base64") });
  const content = form === "text" ? { data: base64Of(750 * kilobytes) } : { binaryData: base64Of(1000 * kilobytes) };
  await api.create("/api/v1/namespaces/default/configmaps", { metadata: { name }, ...content });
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
  let fetchedTwice = 0;
  const ownCosts: Cost[] = [];
  async function measure(trial: (typeof TRIALS)[number]): Promise<void> {
    const [ours, peer] = await Promise.all([costOfPod(rig, "limpet", trial), costOfPod(rig, "kubelet", trial)]);
    const what = `${trial.kilobytes} kB of ${trial.form} at ${KILOBITS_PER_SECOND} kbit/s`;
    report.compare(`${what}: time to Running`, { limpet: ours.seconds, kubelet: peer.seconds }, "s", 1.2);
    report.compare(`${what}: bytes`, { limpet: ours.kilobytes, kubelet: peer.kilobytes }, "kB", 1.35);
    if (ours.kilobytes > ONCE.timesSize * trial.kilobytes + ONCE.plusKilobytes) fetchedTwice++;
    ownCosts.push(ours);
  }
  for (let at = 0; at < TRIALS.length; at += TRIALS_AT_ONCE) {
    await Promise.all(TRIALS.slice(at, at + TRIALS_AT_ONCE).map(measure));
  }
  const worst = (key: keyof Cost): number => Math.max(...ownCosts.map((cost) => cost[key]));
  report.atMost(`Of ${TRIALS.length} slow downloads, fetched twice`, fetchedTwice, "", 0);
  report.atMost("Slow downloads: longest gap between renewals", worst("longestGapSeconds"), "s", 15);
  report.atMost("Slow downloads: time not Ready", worst("secondsNotReady"), "s", 0);
}
