/** `npm run fleet`: many agents on one API server, which then restarts. Needs root. */
import { join } from "node:path";
import { condition, type Json, LEASES } from "../support/api.ts";
import { tempDir } from "../support/cleanup.ts";
import { readFlags, wholeNumber } from "../support/flags.ts";
import { Host } from "../support/host.ts";
import { lastLines } from "../support/process.ts";
import { until } from "../support/wait.ts";
import { startRig, wireBytes } from "./device.ts";
import { Report } from "./report.ts";
import { MIB } from "./usage.ts";

const GRACE_SECONDS = 50;

const flags = readFlags(
  { agents: { type: "string", default: "200" }, seconds: { type: "string", default: "60" } },
  "npm run fleet -- [--agents 200] [--seconds 60]",
);
const size = wholeNumber("--agents", flags.agents);
const seconds = wholeNumber("--seconds", flags.seconds);

const { cluster, network } = await startRig();
const host = await Host.start({ network, runtime: false });
const report = new Report();

async function reportConnections(when: string): Promise<void> {
  const count = Number(await host.sh(`ss -Htn state established dst ${network.address} | wc -l`));
  report.atMost(`Connections ${when}, beyond or short of one each`, Math.abs(count - size), "", 0);
}

async function serverMetric(name: string): Promise<number> {
  return Number((await cluster.api.text("/metrics")).match(new RegExp(`^${name} (.*)$`, "m"))?.[1]);
}

/** The API server's CPU in cores, over some seconds. */
async function serverCores(overSeconds: number): Promise<number> {
  const before = await serverMetric("process_cpu_seconds_total");
  await Bun.sleep(overSeconds * 1000);
  return ((await serverMetric("process_cpu_seconds_total")) - before) / overSeconds;
}

interface Seen {
  node: string;
  atMs: number;
  renewal: boolean;
}

/** The agents' requests, in order, as the API server logged them. */
async function requestsSince(sinceMs: number): Promise<Seen[]> {
  return (await cluster.audit())
    .filter(({ verb, stage }) => verb !== "watch" || stage === "ResponseStarted")
    .map(({ user, verb, objectRef, responseStatus, stageTimestamp }) => ({
      node: user.username,
      atMs: Date.parse(stageTimestamp),
      renewal: objectRef?.resource === "leases" && verb !== "get" && responseStatus.code < 300,
    }))
    .filter(({ atMs }) => atMs >= sinceMs);
}

function busiestSecond(times: number[]): number {
  return Math.max(...times.map((from) => times.filter((at) => at >= from && at < from + 1000).length));
}

const byNode = (requests: Seen[]): number[][] =>
  [...Map.groupBy(requests, ({ node }) => node).values()].map((own) => own.map(({ atMs }) => atMs));

async function readySince(): Promise<string[]> {
  const conditions = (await cluster.api.list("/api/v1/nodes")).map((node): Json => condition(node, "Ready"));
  return conditions.map(({ status, lastTransitionTime }) => `${status} ${lastTransitionTime}`);
}

await report.part("the steady state", async () => {
  const folder = tempDir("fleet");
  for (let index = 0; index < size; index++) {
    const name = `device-${index}`;
    await Bun.write(join(folder, name, "kubeconfig"), await cluster.nodeKubeconfig(name));
  }
  const coresAlone = await serverCores(seconds / 4);
  const bytesAlone = await serverMetric("process_resident_memory_bytes");
  const agents = await host.spawn([process.execPath, join(import.meta.dir, "fleet-agents.ts"), folder]);
  await until("every Lease", async () => (await cluster.api.list(LEASES)).length === size, {
    intervalMs: 1000,
    timeoutMs: 180_000,
    explain: () => lastLines(agents.output),
  });
  await Bun.sleep(15_000);
  const [startedMs, bytesBefore] = [Date.now(), await wireBytes(host)];
  const cores = await serverCores(seconds);
  const [bytes, requests] = [(await wireBytes(host)) - bytesBefore, await requestsSince(startedMs)];
  const elapsedSeconds = (Date.now() - startedMs) / 1000;
  report.note("Agents", size);
  await reportConnections("at rest");
  report.note("Requests at rest", requests.length / elapsedSeconds, "a second");
  report.note("Traffic at rest", bytes / 1000 / elapsedSeconds, "kB/s");
  report.note("API server's CPU, added by the fleet", cores - coresAlone, "cores");
  const grownBytes = (await serverMetric("process_resident_memory_bytes")) - bytesAlone;
  report.note("API server's RSS, added by the fleet", grownBytes / MIB, "MiB");
});

await report.part("a restart of the API server", async () => {
  const [before, bytesBefore] = [await readySince(), await wireBytes(host)];
  await cluster.stopApiServer();
  const killedMs = Date.now();
  await cluster.startApiServer();
  report.note("API server not ready for", (Date.now() - killedMs) / 1000, "s");
  await Bun.sleep(killedMs + GRACE_SECONDS * 1000 - Date.now());
  const bytes = (await wireBytes(host)) - bytesBefore;
  const history = await requestsSince(killedMs - GRACE_SECONDS * 1000);
  const after = history.filter(({ atMs }) => atMs >= killedMs);
  const gaps = byNode(history.filter(({ renewal }) => renewal)).map(
    (times) => (times.find((at) => at >= killedMs) ?? Infinity) - (times.findLast((at) => at < killedMs) ?? -Infinity),
  );
  const returns = byNode(after).map(([first = Number.NaN]) => first);
  report.atLeast("Agents that returned", returns.length, "", size);
  report.atMost("Longest gap between renewals", Math.max(...gaps) / 1000, "s", GRACE_SECONDS);
  const changed = (await readySince()).filter((since, at) => since !== before[at] || !since.startsWith("True"));
  report.atMost("Nodes that lost Ready", changed.length, "", 0);
  report.note("From the first return to the last", (Math.max(...returns) - Math.min(...returns)) / 1000, "s");
  report.atMost("Returns in the busiest second", (100 * busiestSecond(returns)) / size, "%", 40);
  report.note("Requests in the busiest second", busiestSecond(after.map(({ atMs }) => atMs)));
  report.note("Requests of an agent, renewals aside", after.filter(({ renewal }) => !renewal).length / size);
  report.note(`Traffic of an agent in those ${GRACE_SECONDS} s`, bytes / 1000 / size, "kB");
  await reportConnections("afterwards");
});
report.finish();
