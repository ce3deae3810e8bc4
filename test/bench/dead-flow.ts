/** Drops a node's connections just after a renewal, the worst moment, and times its return. */
import { condition, type Json, nodePath } from "../support/api.ts";
import { Relay } from "../support/relay.ts";
import { Renewals } from "../support/renewals.ts";
import { until } from "../support/wait.ts";
import { Device, type DeviceOptions, dropFlows, type Kind, type Rig } from "./device.ts";
import type { Report } from "./report.ts";

const PATIENCE = { timeoutMs: 240_000, intervalMs: 1000 };
const GRACE_SECONDS = 50;
const WATCHED = ["nodes", "pods"];

interface Recovery {
  gapSeconds: number;
  /** From the same renewal until the API server has new watches of the Node and of its pods. */
  watchSeconds: number;
  readyLost: number;
}

async function dropOnce(rig: Rig, { name, host }: Device): Promise<Recovery> {
  const { cluster } = rig;
  const readySince = async (): Promise<string> => {
    const { status, lastTransitionTime } = condition(await cluster.api.get(nodePath(name)), "Ready");
    return `${status} ${lastTransitionTime}`;
  };
  const watches = async (): Promise<Json[]> =>
    (await cluster.audit(name)).filter(({ verb, stage }) => verb === "watch" && stage === "ResponseStarted");
  using renewals = await Renewals.record(cluster.api, name);
  const before = await readySince();
  const lastMs = await renewals.next();
  const lastDateMs = Date.now() - (performance.now() - lastMs);
  await dropFlows(rig, host);
  const droppedDateMs = Date.now();
  const gapMs = (await renewals.next(1, { ...PATIENCE, intervalMs: 100 })) - lastMs;
  const readyLost = Number((await readySince()) !== before);
  async function watchesBackMs(): Promise<number | false> {
    const fresh = (await watches()).filter(({ stageTimestamp }) => Date.parse(stageTimestamp) > droppedDateMs);
    const firsts = WATCHED.map((resource) => fresh.find(({ objectRef }) => objectRef.resource === resource));
    return firsts.every(Boolean) && Math.max(...firsts.map(({ stageTimestamp }) => Date.parse(stageTimestamp)));
  }
  const backMs = await until("new watches", watchesBackMs, PATIENCE).catch(() => Number.POSITIVE_INFINITY);
  return { gapSeconds: gapMs / 1000, watchSeconds: (backMs - lastDateMs) / 1000, readyLost };
}

/** The worst of `repeats` trials. limpet gets a runtime, so that it has pods to watch as the kubelet does. */
async function recovery(rig: Rig, kind: Kind, options: DeviceOptions, repeats: number): Promise<Recovery> {
  await using device = await Device.ready(rig, kind, { ...options, runtime: true });
  const trials: Recovery[] = [];
  while (trials.length < repeats) trials.push(await dropOnce(rig, device));
  const worst = (key: keyof Recovery): number => Math.max(...trials.map((trial) => trial[key]));
  return { gapSeconds: worst("gapSeconds"), watchSeconds: worst("watchSeconds"), readyLost: worst("readyLost") };
}

export async function measureDeadFlow(rig: Rig, report: Report, repeats: number): Promise<void> {
  await using balancer = await Relay.start(rig.cluster, { terminate: "http1" });
  await rig.network.publish(balancer.port);
  const servers = { "HTTP/2": rig.cluster.server, "HTTP/1.1": `https://${rig.network.address}:${balancer.port}` };
  const [metered, ...protocols] = await Promise.all([
    recovery(rig, "limpet", { flags: ["--metered"] }, Math.ceil(repeats / 2)),
    ...Object.entries(servers).map(([protocol, server]) =>
      // The kubelet's timers are fixed and long, so one trial shows them.
      Promise.all([protocol, recovery(rig, "limpet", { server }, repeats), recovery(rig, "kubelet", { server }, 1)]),
    ),
  ]);
  for (const [protocol, ours, peer] of protocols) {
    report.atMost(`Dead flow, ${protocol}: gap between renewals`, ours.gapSeconds, "s", 15, peer.gapSeconds);
    report.atMost(`Dead flow, ${protocol}: watches back`, ours.watchSeconds, "s", 15, peer.watchSeconds);
  }
  report.atMost("Dead flow, --metered: gap between renewals", metered.gapSeconds, "s", GRACE_SECONDS);
  report.atMost("Dead flow, --metered: losses of Ready", metered.readyLost, "", 0);
}
