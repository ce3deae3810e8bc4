/** `--pod-network device` beside the kubelet with kube-proxy, in a cluster of many Services whose endpoints change. */
import { join } from "node:path";
import type { Json } from "../support/api.ts";
import { startKubeProxy } from "../support/device-network.ts";
import { staying } from "../support/pods.ts";
import { until } from "../support/wait.ts";
import { Device, fillWithPods, idlePod, PODS, podsOn, type Rig, wireBytes } from "./device.ts";
import { median, progress, type Report } from "./report.ts";
import { usageOf } from "./usage.ts";

const SERVICES = "/api/v1/namespaces/default/services";
/** Not the pods' namespace, where each Service would add to every container's variables. */
const FLEET = "/api/v1/namespaces/fleet";
const SLICES = "/apis/discovery.k8s.io/v1/namespaces/fleet/endpointslices";
const [FEW, MANY] = [200, 2000];
const CHANGES = 5;

/** With no selector, so that the cluster's controllers have nothing to do for them. */
async function addServices({ cluster: { api } }: Rig, from: number, to: number): Promise<void> {
  const add = (at: number): Promise<Json> =>
    api.create(`${FLEET}/services`, { metadata: { name: `service-${at}` }, spec: { ports: [{ port: 80 }] } });
  for (let at = from; at < to; at += 20) await Promise.all(Array.from({ length: 20 }, (_, more) => add(at + more)));
}

/** An endpoint on another node goes unready or returns, each second. */
async function churn({ cluster: { api } }: Rig, signal: AbortSignal): Promise<void> {
  const endpoints = (ready: boolean): Json[] =>
    [1, 2, 3].map((at) => ({ addresses: [`10.244.9.${at}`], conditions: { ready: ready || at > 1 } }));
  const metadata = { name: "churn", labels: { "kubernetes.io/service-name": "service-0" } };
  await api.create(SLICES, { metadata, addressType: "IPv4", ports: [{ port: 80 }], endpoints: endpoints(true) });
  for (let round = 0; !signal.aborted; round++)
    await Promise.all([Bun.sleep(1000), api.patch(`${SLICES}/churn`, { endpoints: endpoints(round % 2 === 1) })]);
}

/**
 * A server behind a Service, whose readiness probe notes when it first passes, and a client that notes when it is first
 * answered. Both write the kernel's uptime to /run/times on the device.
 */
async function addPair({ cluster: { api } }: Rig, device: Device, byName: boolean): Promise<void> {
  const labels = { app: device.name };
  const service = await api.create(SERVICES, {
    metadata: { name: device.name },
    spec: { selector: labels, ports: [{ port: 80 }] },
  });
  const note = (file: string): string => `{ [ -e /times/${file} ] || cut -d' ' -f1 /proc/uptime >/times/${file}; }`;
  const probe = { command: ["sh", "-c", `[ ! -e /times/down ] && ${note("ready")}`] };
  const call = `timeout 2 wget -qO- http://${byName ? device.name : service.spec.clusterIP}/hostname >/dev/null 2>&1`;
  const containers = [
    {
      command: staying("httpd -h /etc"),
      readinessProbe: { exec: probe, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 10 },
    },
    {
      command: staying(
        `while :; do [ -e /times/answered ] && sleep 0.5 || { ${call} && ${note("answered")}; sleep 0.02; }; done`,
      ),
    },
  ];
  for (const [at, fields] of containers.entries()) {
    const pod = idlePod(device.name);
    Object.assign(pod.spec.containers[0], fields, { volumeMounts: [{ name: "times", mountPath: "/times" }] });
    pod.spec.volumes = [{ name: "times", hostPath: { path: "/run/times", type: "DirectoryOrCreate" } }];
    pod.spec.automountServiceAccountToken = false;
    if (at === 0) pod.metadata.labels = labels;
    await api.create(PODS, pod);
  }
}

const noted = ({ host }: Device, file: string): Promise<number> =>
  until(
    `${host.name} to note ${file}`,
    async () => 1000 * Number(await Bun.file(host.path(`/run/times/${file}`)).text()),
  );

async function readinessToRuleMs(device: Device, repeats: number): Promise<number> {
  const { host, kind, name } = device;
  const times: number[] = [];
  const rule = kind === "limpet" ? "chain service-.*-80-tcp" : `goto service-.*/${name}/`;
  for (let round = 0; round < repeats; round++) {
    await host.sh("touch /run/times/down");
    await until("the rule to go", async () => !new RegExp(rule).test(await host.sh("nft list ruleset")), {
      intervalMs: 300,
    });
    // kube-proxy's own pause between two syncs is then over.
    await host.sh("rm -f /run/times/ready /run/times/answered; sleep 1.5; rm /run/times/down");
    times.push((await noted(device, "answered")) - (await noted(device, "ready")));
  }
  return median(times);
}

async function offlineStartSeconds(device: Device): Promise<number> {
  const { host } = device;
  await host.wire.cut();
  await host.reboot();
  const startedMs = 1000 * Number.parseFloat(await Bun.file("/proc/uptime").text());
  await device.start();
  const tookMs = (await noted(device, "answered")) - startedMs;
  await host.wire.heal();
  return tookMs / 1000;
}

/** What the agent holds, and what one change to a Service costs it, once it has stored that many. */
async function costsWith({ cluster: { api } }: Rig, { host, process }: Device, count: number): Promise<number[]> {
  const untilStored = (text: string): Promise<unknown> =>
    until(
      `${text} to be stored`,
      async () => (await Bun.file(join(host.dir, "lib/limpet/services.json")).text()).includes(text),
      { intervalMs: 500 },
    );
  await untilStored(`"service-${count - 1}"`);
  const change = async (port: number): Promise<void> => {
    await api.patch(`${FLEET}/services/service-1`, { spec: { ports: [{ port }] } });
    const hasRule = async (): Promise<boolean> =>
      (await host.sh("nft list map ip limpet cluster-ports")).includes(`. ${port} `);
    await until("the rule", hasRule, { intervalMs: 300 });
  };
  const before = usageOf(process.pid);
  await change(10_000 + count);
  await untilStored(`"port":${10_000 + count}`);
  const stored = usageOf(process.pid);
  for (let round = 1; round <= CHANGES; round++) await change(10_000 + count + round);
  const costs = [
    stored.anonMib,
    (usageOf(process.pid).cpuMs - stored.cpuMs) / CHANGES,
    stored.writtenBytes - before.writtenBytes,
  ];
  progress(`network: with ${count} Services, MiB, ms and bytes: ${costs.join(", ")}`);
  return costs;
}

export async function measureNetwork(rig: Rig, report: Report, windowMs: number, repeats: number): Promise<void> {
  const { cluster } = rig;
  await cluster.api.create("/api/v1/namespaces", { metadata: { name: "fleet" } });
  await addServices(rig, 0, FEW);
  await using stack = new AsyncDisposableStack();
  const flags = ["--metered", "--cluster-domain=cluster.local"];
  const devices = await Promise.all([
    Device.ready(rig, "limpet", { runtime: true, flags: [...flags, "--pod-network=device"] }),
    Device.ready(rig, "limpet", { runtime: true, flags }),
    Device.ready(rig, "kubelet"),
  ]);
  for (const each of devices) stack.use(each);
  const [ours, , peer] = devices;
  // Without it, a reply between two pods on a bridge is not translated back.
  await peer.host.sh("echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables");
  const proxy = await startKubeProxy(cluster, peer.host, "10.88.0.0/24");
  await Promise.all(devices.map(({ name }) => fillWithPods(cluster, name, 4)));

  progress("network: the window with a changing endpoint");
  const stop = new AbortController();
  const churning = churn(rig, stop.signal);
  await Bun.sleep(windowMs / 4);
  const before = await Promise.all(devices.map(({ host }) => wireBytes(host)));
  await Bun.sleep(windowMs);
  const [data = 0, cniData = 0, peerData = 0] = await Promise.all(
    devices.map(async ({ host }, at) => (((await wireBytes(host)) - (before[at] ?? 0)) * 86.4) / windowMs),
  );
  const memory = {
    limpet: usageOf(ours.process.pid).anonMib,
    kubelet: usageOf(peer.process.pid).anonMib + usageOf(proxy.pid).anonMib,
  };
  report.compare(`RssAnon with 4 pods and ${FEW} Services, beside the kubelet and kube-proxy`, memory, "MiB", 0.2);
  report.compare(
    "Data of the whole device, --metered, beside the same",
    { limpet: data, kubelet: peerData },
    "MB/day",
    0.1,
  );
  report.atMost("Data with --pod-network device, over that with cni", data / cniData, "×", 1.1);

  // --metered holds a pod's return to readiness back on purpose.
  await ours.process.stop("SIGTERM");
  await ours.start(["--metered=false"]);
  for (const { metadata } of await podsOn(cluster, ours.name)) await cluster.api.delete(`${PODS}/${metadata.name}`);
  await Promise.all([addPair(rig, ours, true), addPair(rig, peer, false)]);
  await Promise.all([noted(ours, "answered"), noted(peer, "answered")]);
  const [limpet, kubelet] = await Promise.all([readinessToRuleMs(ours, repeats), readinessToRuleMs(peer, repeats)]);
  report.compare(
    "From a pod's readiness to a call through its Service, beside kube-proxy",
    { limpet, kubelet },
    "ms",
    1,
  );
  stop.abort();
  await churning;
  for (const other of devices.slice(1)) await other.host.powerCut();
  report.atMost("From the agent's start offline to a call by name", await offlineStartSeconds(ours), "s", 5, Infinity);

  const few = await costsWith(rig, ours, FEW);
  await addServices(rig, FEW, MANY);
  const many = await costsWith(rig, ours, MANY);
  for (const [at, what] of ["RssAnon", "CPU for a change", "Bytes written for a change"].entries())
    report.atMost(
      `${what} with ${MANY} Services, over that with ${FEW}`,
      (many[at] ?? 0) / (few[at] ?? 0),
      "×",
      MANY / FEW,
    );
  await cluster.api.delete(`${FLEET}/services`);
}
