/** `npm run bench`: limpet beside the real kubelet. Needs root. `--pods 10` leaves out the step to many pods. */
import { readFlags, refuse, wholeNumber } from "../support/flags.ts";
import { measureConfigMaps } from "./config-maps.ts";
import { measureDeadFlow } from "./dead-flow.ts";
import { Device, startRig } from "./device.ts";
import { measureGatewayCalls, measureGatewayFleet, measureGatewayIdle } from "./gateway.ts";
import { type IdleCost, measureIdle } from "./idle.ts";
import { measureLogs } from "./logs.ts";
import { measureMemoryCap } from "./memory-cap.ts";
import { measureMeteredPods } from "./metered-pods.ts";
import { measureNetwork } from "./network.ts";
import { measureNoRuntimeApi } from "./no-runtime-api.ts";
import { type Both, FEW_PODS, measureIdlePods, measureManyPods, measurePodChanges } from "./pods.ts";
import { Report } from "./report.ts";
import { measureRollouts } from "./rollouts.ts";
import { measureSlowLink } from "./slow-link.ts";
import { measureStart } from "./start.ts";
import { measureUpgrade } from "./upgrade.ts";

const PARTS = [
  "memory-cap",
  "idle",
  "dead-flow",
  "start",
  "pods",
  "logs",
  "config-maps",
  "slow-link",
  "rollouts",
  "metered",
  "network",
  "upgrade",
  "no-runtime-api",
  "gateway-idle",
  "gateway-calls",
  "gateway-fleet",
];

const flags = readFlags(
  {
    only: { type: "string", default: PARTS.join() },
    seconds: { type: "string", default: "600" },
    repeats: { type: "string", default: "7" },
    pods: { type: "string", default: "100" },
  },
  `npm run bench -- [--only ${PARTS.join()}] [--seconds 600] [--repeats 7] [--pods 100]`,
);
const wanted = new Set(flags.only.split(","));
if (!wanted.isSubsetOf(new Set(PARTS))) refuse(`--only takes some of ${PARTS.join()}`);
const windowMs = wholeNumber("--seconds", flags.seconds) * 1000;
const repeats = wholeNumber("--repeats", flags.repeats);
const manyPods = wholeNumber("--pods", flags.pods);
// Both agents first tidy up after new pods within a minute.
const timing = { settleMs: Math.min(75_000, windowMs / 2), windowMs };

const rig = await startRig();
const report = new Report();
const part = async (name: string, measure: () => Promise<void>): Promise<void> =>
  wanted.has(name) ? report.part(name, measure) : undefined;

// What only waits shares one window. What is timed, or loads the machine, comes alone.
await part("memory-cap", () => measureMemoryCap(rig, report));
await part("start", () => measureStart(rig, report, repeats));
await part("logs", () => measureLogs(rig, report));
await part("config-maps", () => measureConfigMaps(rig, report));
await part("slow-link", () => measureSlowLink(rig, report));
await part("rollouts", () => measureRollouts(report));
await part("network", () => measureNetwork(rig, report, Math.min(windowMs, 200_000), repeats));
await part("upgrade", () => measureUpgrade(rig, report));
await part("gateway-calls", () => measureGatewayCalls(rig, report));
await part("gateway-fleet", () => measureGatewayFleet(rig, report));
let withPods: { devices: Both<Device>; few: Both<IdleCost> } | undefined;
await Promise.all([
  part("idle", () => measureIdle(rig, report, timing)),
  part("metered", () => measureMeteredPods(rig, report, Math.min(windowMs, 200_000))),
  part("no-runtime-api", () => measureNoRuntimeApi(rig, report)),
  part("gateway-idle", () => measureGatewayIdle(rig, report, timing)),
  part("dead-flow", () => measureDeadFlow(rig, report, repeats)),
  part("pods", async () => {
    const devices = await Promise.all([Device.ready(rig, "limpet", { runtime: true }), Device.ready(rig, "kubelet")]);
    withPods = { devices, few: await measureIdlePods(rig, report, devices, timing) };
  }),
]);
await part("pods", async () => {
  if (!withPods) return;
  const { devices, few } = withPods;
  await measurePodChanges(rig, report, devices, repeats);
  const brief = { settleMs: Math.min(30_000, timing.settleMs), windowMs: Math.min(60_000, windowMs) };
  if (manyPods > FEW_PODS) await measureManyPods(rig, report, devices, few, manyPods, brief);
});
report.finish();
