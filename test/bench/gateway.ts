/** What the gateway costs a device, idle and in use, and what a fleet costs the gateway. */
import { join } from "node:path";
import { nodePath } from "../support/api.ts";
import { tempDir } from "../support/cleanup.ts";
import { Cluster } from "../support/cluster.ts";
import { advertised, Gateway, hideBehindNat } from "../support/gateway.ts";
import { Network } from "../support/network.ts";
import { Child, must, plainEnv } from "../support/process.ts";
import { Renewals } from "../support/renewals.ts";
import { mobileLink, slowDown } from "../support/slow-wire.ts";
import { Device, fillWithPods, podsOn, type Rig, wireBytes } from "./device.ts";
import { idleCost, type Timing } from "./idle.ts";
import type { Report } from "./report.ts";
import { usageOf } from "./usage.ts";

const FLEET = 2000;
const STALL_SECONDS = 15;

async function startGateway({ cluster, network, limpet }: Rig, range: string): Promise<Gateway> {
  return (await Gateway.prepare(cluster, network, { address: network.address, range, program: limpet })).start();
}

async function behind(rig: Rig, gateway: Gateway, flags: string[]): Promise<Device> {
  const device = await Device.ready(rig, "limpet", { runtime: true, flags: [gateway.flag, ...flags] });
  await hideBehindNat(device.host, "192.168.8.2");
  const isAdvertised = async () => (await advertised(rig.cluster, device.name)).address === rig.network.address;
  await gateway.until("the Node to advertise the gateway", isAdvertised);
  return device;
}

/** The most that each process has while `work` runs. */
async function peaks(processes: Child[], key: "anonMib" | "rssMib", work: () => Promise<unknown>): Promise<number[]> {
  const most = processes.map(() => 0);
  const sample = (): void => {
    for (const [at, { pid }] of processes.entries()) most[at] = Math.max(most[at], usageOf(pid)[key]);
  };
  const sampler = setInterval(sample, 50);
  await work().finally(() => clearInterval(sampler));
  sample();
  return most;
}

/** Over whole heartbeats: one more or less in the window would be 3% of a metered device's bytes. */
async function megabytesPerDay({ cluster }: Rig, device: Device, { settleMs, windowMs }: Timing): Promise<number> {
  await Bun.sleep(settleMs);
  using renewals = await Renewals.record(cluster.api, device.name);
  const mark = async () => {
    const atMs = await renewals.next();
    await Bun.sleep(3000);
    return { atMs, bytes: await wireBytes(device.host) };
  };
  const first = await mark();
  await Bun.sleep(windowMs - 10_000);
  const last = await mark();
  return ((last.bytes - first.bytes) * 86.4) / (last.atMs - first.atMs);
}

export async function measureGatewayIdle(rig: Rig, report: Report, timing: Timing): Promise<void> {
  await using gateway = await startGateway(rig, "40000-40099");
  await using absent = await Gateway.prepare(rig.cluster, rig.network);
  const compare = async (what: string, flags: string[]): Promise<void> => {
    await using without = await Device.ready(rig, "limpet", { runtime: true, flags });
    await using within = await behind(rig, gateway, flags);
    await using waiting = await Device.ready(rig, "limpet", { runtime: true, flags: [absent.flag, ...flags] });
    const [[plain, ours, lonely], [before, after]] = await Promise.all([
      Promise.all([without, within, waiting].map((it) => megabytesPerDay(rig, it, timing))),
      Promise.all([without, within].map((it) => idleCost(it, timing))),
    ]);
    report.note(`Idle bytes without --gateway${what}`, plain, "MB/day");
    report.atMost(`Idle bytes that it adds${what}`, 100 * (ours / plain - 1), "%", 3);
    report.atMost(`Idle RssAnon that it adds${what}`, after.anonMib - before.anonMib, "MiB", 0.5);
    report.note(`Bytes that a gateway adds in its first minutes of absence${what}`, (lonely - plain) / 1.44, "kB/min");
  };
  await Promise.all([compare("", []), compare(", with --metered", ["--metered"])]);
}

export async function measureGatewayCalls(rig: Rig, report: Report): Promise<void> {
  const { cluster, network } = rig;
  await using gateway = await startGateway(rig, "40100-40199");
  await using device = await behind(rig, gateway, ["--metered"]);
  await fillWithPods(cluster, device.name, 1);
  const pod = (await podsOn(cluster, device.name))[0].metadata.name;
  using renewals = await Renewals.record(cluster.api, device.name);

  /** Starts just after a heartbeat, so that none is counted. */
  async function cost(call: () => Promise<unknown>): Promise<{ seconds: number; kilobytes: number }> {
    await renewals.next();
    await Bun.sleep(1500);
    const [before, startedMs] = [await wireBytes(device.host), performance.now()];
    await call();
    const seconds = (performance.now() - startedMs) / 1000;
    await Bun.sleep(2000);
    return { seconds, kilobytes: ((await wireBytes(device.host)) - before) / 1000 };
  }
  {
    await using _slow = await slowDown(network, device.host.wire, mobileLink(1000));
    // TCP would take the sudden delay on a connection that it knows as fast for a loss, and send everything twice.
    await device.process.stop();
    await device.start();
    await gateway.until("the device to be back", () => device.process.output.includes("through the gateway"));
    await renewals.next();
    const logs = () => cluster.kubectl(["logs", pod]);
    const first = await cost(logs);
    report.atMost("A first kubectl logs through the gateway, at 600 ms", first.seconds, "s", 7);
    report.atMost("Its bytes", first.kilobytes, "kB", 16);
    const scrape = () => cluster.api.text(`${nodePath(device.name)}/proxy/metrics/resource`);
    const calls = {
      "A second": logs,
      "A scrape of one pod's metrics": scrape,
      "An exec": () => cluster.kubectl(["exec", pod, "--", "true"]),
    };
    for (const [what, call] of Object.entries(calls)) {
      if (call === scrape) await scrape();
      const { seconds, kilobytes } = await cost(call);
      report.note(what, seconds, "s");
      report.note("Its bytes", kilobytes, "kB");
    }
  }

  const streams = {
    "300 MB from exec": [3e8, `"$@" -- head -c 300000000 /dev/zero | (sleep ${STALL_SECONDS}; wc -c)`],
    "100 MB into exec": [1e8, `head -c 100000000 /dev/zero | "$@" -i -- sh -c 'sleep ${STALL_SECONDS}; wc -c'`],
  };
  for (const [what, [bytes, script]] of Object.entries(streams)) {
    const command = ["sh", "-c", script, "sh", ...(await cluster.kubectlCommand(["exec", pod]))];
    const [onDevice, onGateway] = await peaks([device.process, gateway.process], "anonMib", async () => {
      const count = await must(command, { env: plainEnv(), timeoutMs: 600_000 });
      if (Number(count) !== bytes) throw new Error(`${what} gave ${count} bytes`);
    });
    report.atMost(`The device's peak RssAnon, ${what}, stalled for ${STALL_SECONDS} s`, onDevice, "MiB", 20);
    report.note("The gateway's", onGateway, "MiB");
  }
}

/** On a control plane of its own, which the other parts need not share with so many Nodes. */
export async function measureGatewayFleet({ limpet }: Rig, report: Report): Promise<void> {
  await using network = await Network.create();
  await using cluster = await Cluster.start({ network, controllers: false });
  await using gateway = await startGateway({ network, cluster, limpet }, "10000-19999");
  const program = [process.execPath, join(import.meta.dir, "gateway-devices.ts")];
  const args = [cluster.innerKubeconfig, gateway.flag.split("=")[1], String(FLEET), tempDir("devices")];
  const devices = new Child(network.wrap([...program, ...args]), { env: plainEnv() });
  const allWait = async (): Promise<void> => {
    await gateway.until(`${FLEET} devices to wait`, async () => (await gateway.metric("devices")) === FLEET, 900_000);
  };
  try {
    const [joining] = await peaks([gateway.process], "rssMib", allWait);
    await Bun.sleep(30_000);
    report.atMost(`The gateway's RSS, ${FLEET} waiting devices`, usageOf(gateway.process.pid).rssMib, "MiB", 150);
    report.atMost("Its peak while they first came", joining, "MiB", 150);
    await gateway.process.stop("SIGKILL");
    const killedMs = performance.now();
    await gateway.start();
    const [returning] = await peaks([gateway.process], "rssMib", allWait);
    report.atMost("From its SIGKILL until all are back", (performance.now() - killedMs) / 1000, "s", 120);
    report.atMost("Its peak meanwhile", returning, "MiB", 150);
  } finally {
    await devices.stop();
  }
}
