/** `npm run soak`: the binary under random real faults. Needs root. */
import { basename, dirname, join } from "node:path";
import { CSRS } from "../support/api.ts";
import { readFlags } from "../support/flags.ts";
import { Host } from "../support/host.ts";
import { must } from "../support/process.ts";
import { Renewals } from "../support/renewals.ts";
import { Device, dropFlows, fillWithPods, PODS, podMounting, startRig, wireBytes } from "./device.ts";
import { FAULTS, type Scene, SOAK_CONFIG_MAP, type Victim } from "./faults.ts";
import { median, positive, progress, Report, show } from "./report.ts";
import { MIB, type Usage, usageOf } from "./usage.ts";

const MEMORY_CAP_BYTES = 64 * MIB;
const CERTIFICATE_MINUTES = 3;
const MAX_RECOVERY_SECONDS = 30;
/** A new connection, about 12 kB with its watches, every 10 s. */
const MAX_FLAPPING_MB_PER_HOUR = 4.3;
const INTERNAL_ERRORS = /^.*(a loop failed|failed unattended).*$/gm;

const values = readFlags(
  {
    minutes: { type: "string", default: "30" },
    seed: { type: "string", default: String(Date.now() % 1e6) },
    pods: { type: "string", default: "3" },
  },
  "npm run soak -- [--minutes 30] [--seed N] [--pods 3]",
);
const minutes = positive("minutes", values.minutes);
const pods = values.pods === "0" ? 0 : positive("pods", values.pods);

/** Numbers in [0, 1) that depend only on the seed and the purpose. */
function draws(purpose: string): () => number {
  let drawn = 0;
  return () => Number(Bun.hash(`${values.seed} ${purpose} ${drawn++}`) % 1_000_000n) / 1e6;
}

function pauses(random: () => number): Scene["last"] {
  return (minSeconds, maxSeconds) => Bun.sleep(1000 * (minSeconds + random() * (maxSeconds - minSeconds)));
}

const rig = await startRig({ signingDuration: `${CERTIFICATE_MINUTES}m` });
const { cluster, network } = rig;
await cluster.api.create(dirname(SOAK_CONFIG_MAP), { metadata: { name: basename(SOAK_CONFIG_MAP) } });

/** Runs its arguments in a cgroup of their own under the cap, with either version of cgroups. */
const CAPPED = `
  cd /sys/fs/cgroup
  if [ -d memory ]; then cd memory; limit=memory.limit_in_bytes; else echo +memory >cgroup.subtree_control; limit=memory.max; fi
  mkdir -p agent; echo ${MEMORY_CAP_BYTES} >agent/$limit; echo $$ >agent/cgroup.procs; exec "$@"`;

interface Subject extends Victim {
  renewals: Renewals;
  /** The id and process of every container and sandbox, before the first fault. */
  tasks: string;
}

async function tasksOf(host: Host): Promise<string> {
  return pods > 0 ? [...(await host.containerd.tasks())].sort().join() : "";
}

async function startSubject(): Promise<Subject> {
  const host = await Host.start({ network, runtime: pods > 0 });
  const [limpet, bootstrap] = [join(host.dir, "limpet"), join(host.dir, "bootstrap.conf")];
  // Written past the page cache, so that the pages of its code are charged to the agent's cgroup.
  await must(["dd", `if=${rig.limpet}`, `of=${limpet}`, "bs=1M", "conv=fsync"]);
  await must(["sh", "-ec", 'chmod +x "$0"; dd if="$0" iflag=nocache count=0', limpet]);
  await Bun.write(bootstrap, cluster.kubeconfig({ token: cluster.bootstrapToken }));
  const agent = await host.startAgent(cluster, {
    kubeconfig: false,
    command: ["sh", "-ec", CAPPED, "-", limpet],
    flags: [`--bootstrap-kubeconfig=${bootstrap}`, "--node-lease-duration-seconds=4", "--cluster-dns=10.96.0.10"],
  });
  await agent.untilReady();
  if (pods > 0) await cluster.api.create(PODS, podMounting(host.name, basename(SOAK_CONFIG_MAP)));
  await fillWithPods(cluster, host.name, pods);
  return { host, agent, renewals: await Renewals.record(cluster.api, host.name), tasks: await tasksOf(host) };
}

/** A device with default settings, whose link is up for 5 to 30 s, down for as long, and loses its flows each time. */
async function flap(report: Report, untilMs: number): Promise<void> {
  await using device = await Device.ready(rig, "limpet");
  const { host } = device;
  const last = pauses(draws("flapping"));
  using renewals = await Renewals.record(cluster.api, host.name);
  const [startedMs, bytesBefore] = [performance.now(), await wireBytes(host)];
  let flaps = 0;
  for (; performance.now() < untilMs; flaps++) {
    await last(5, 30);
    await host.wire.cut();
    await last(5, 30);
    await host.wire.heal();
    // The agent may have given its connection up already.
    await dropFlows(rig, host).catch(() => {});
  }
  const hours = (performance.now() - startedMs) / 3_600_000;
  const megabytes = ((await wireBytes(host)) - bytesBefore) / 1e6;
  report.atMost(`A link that flapped ${flaps} times`, megabytes / hours, "MB/h", MAX_FLAPPING_MB_PER_HOUR);
  // An agent that never came back would cost nothing.
  report.atLeast("Renewals over that link", renewals.times.length, "", flaps);
}

async function untilRecovered({ agent, renewals }: Subject): Promise<void> {
  // The first may have been on its way when the fault began.
  const wanted = renewals.times.length + 2;
  await agent.until("renewals", () => renewals.times.length >= wanted, 120_000);
  await agent.untilReady();
}

/** Compares the last third of the run with the middle third. The first is warm-up. */
function reportFlatness(report: Report, samples: Usage[]): void {
  const third = Math.floor(samples.length / 3);
  const [middle, end] = [samples.slice(third, 2 * third), samples.slice(2 * third)];
  const level = (part: Usage[], key: keyof Usage): number => median(part.map((sample) => sample[key]));
  const growth = (key: keyof Usage): number => level(end, key) - level(middle, key);
  report.note("RssAnon, highest", Math.max(...samples.map(({ anonMib }) => anonMib)), "MiB");
  report.note("RssAnon, last third", level(end, "anonMib"), "MiB");
  report.atMost("RssAnon, growth since the middle third", growth("anonMib"), "MiB", 1);
  report.note("Descriptors, last third", level(end, "descriptors"));
  report.atMost("Descriptors, growth since the middle third", growth("descriptors"), "", 0);
}

async function strike(report: Report, untilMs: number): Promise<void> {
  const victims = await Promise.all([startSubject(), startSubject()]);
  const [immortal, mortal] = victims;
  const random = draws("faults");
  const scene = { rig, victims, mortal, last: pauses(random) };
  const recoveries = new Map<string, number[]>();
  const samples: Usage[] = [];
  const errors = new Set<string>();
  let disturbed = 0;
  let deck: [string, (scene: Scene) => Promise<void>][] = [];
  while (performance.now() < untilMs) {
    if (deck.length === 0) deck = Object.entries(FAULTS);
    for (const [name, fault] of deck.splice(Math.floor(random() * deck.length), 1)) {
      const renewedBefore = mortal.renewals.gapsMs.length;
      await fault(scene);
      const overMs = performance.now();
      await Promise.all(victims.map(untilRecovered));
      const seconds = (performance.now() - overMs) / 1000;
      recoveries.set(name, [...(recoveries.get(name) ?? []), seconds]);
      await Promise.all(victims.map(({ host }) => host.wire.heal()));
      await scene.last(2, 8);
      for (const { host, tasks } of victims) disturbed += Number((await tasksOf(host)) !== tasks);
      // Read after each fault, since a killed agent's log goes with it.
      for (const { agent } of victims) for (const line of agent.log.match(INTERNAL_ERRORS) ?? []) errors.add(line);
      const usage = usageOf(immortal.agent.process.pid);
      samples.push(usage);
      const gap = show(Math.max(...mortal.renewals.gapsMs.slice(renewedBefore)) / 1000, "s");
      const held = `${show(usage.anonMib, "MiB")}, ${usage.descriptors} descriptors`;
      progress(`${name}: a gap of ${gap}, Ready ${show(seconds, "s")} after its end; ${held}`);
    }
  }
  for (const [name, times] of recoveries) {
    report.atMost(`Ready after ${name}, slowest of ${times.length}`, Math.max(...times), "s", MAX_RECOVERY_SECONDS);
  }
  reportFlatness(report, samples);
  const requests = await cluster.api.list(CSRS);
  const rotations = ({ host }: Subject): number =>
    requests.filter(({ spec, status }) => spec.username === `system:node:${host.name}` && status.certificate).length;
  const due = Math.floor(minutes / CERTIFICATE_MINUTES / 2);
  report.atLeast("Rotations, on the device with fewer", Math.min(...victims.map(rotations)), "", due);
  for (const line of errors) console.error(line);
  report.atMost("Internal errors logged", errors.size, "", 0);
  const { data } = await cluster.api.get(SOAK_CONFIG_MAP);
  if (pods > 0 && data) {
    const isStale = async ({ host }: Subject): Promise<boolean> =>
      (await host.sh(`cat ${host.dir}/lib/limpet/pods/*/mounts/volumes/soak/file`)) !== data.file;
    const stale = await Promise.all(victims.map(isStale));
    report.atMost("Devices whose pod lacks the last download", stale.filter(Boolean).length, "", 0);
  }
  if (pods > 0) report.atMost("Faults after which a container was stopped or doubled", disturbed, "", 0);
}

progress(`seed ${values.seed}`);
const report = new Report();
const untilMs = performance.now() + minutes * 60_000;
await Promise.all([
  report.part("recovery from faults", () => strike(report, untilMs)),
  report.part("a flapping link", () => flap(report, untilMs)),
]);
report.finish();
