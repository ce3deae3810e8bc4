/** What a new image costs over a bad link: bytes when its pull is cut, and downtime when a DaemonSet is updated. */
import { condition, type Json } from "../support/api.ts";
import { uniqueName } from "../support/cluster.ts";
import { container, isReady } from "../support/pods.ts";
import { Registry } from "../support/registry.ts";
import { padded, RegistryLink } from "../support/registry-link.ts";
import { mobileLink, slowDown } from "../support/slow-wire.ts";
import { until } from "../support/wait.ts";
import { Device, type Kind, PODS, podsOn, type Rig, startRig } from "./device.ts";
import type { Report } from "./report.ts";

const MB = 1_000_000;
const DAEMON_SETS = "/apis/apps/v1/namespaces/default/daemonsets";
const PATIENCE = { timeoutMs: 900_000, intervalMs: 500 };
const BUSYBOX_BYTES = Bun.file("/bin/busybox").size;

async function pullingDevice(rig: Rig, registry: Registry, kind: Kind): Promise<Device> {
  const device = await Device.ready(rig, kind, { runtime: true });
  await device.host.containerd.trust(registry.address);
  return device;
}

/** The bytes from the registry, over the image's size. The link is reset after each 3 MB, and the sixth time power is cut. */
async function bytesOfCutPull(rig: Rig, registry: Registry, kind: Kind): Promise<number> {
  const { api } = rig.cluster;
  await using device = await pullingDevice(rig, registry, kind);
  const image = await registry.push(`${uniqueName("cut")}:1`, padded(20 * MB - BUSYBOX_BYTES));
  const link = await RegistryLink.between(rig.network, registry, device.host.wire.address);
  const name = uniqueName("cut");
  await link.allow(3 * MB);
  await api.create(PODS, { metadata: { name }, spec: { nodeName: device.name, containers: [container({ image })] } });
  for (let cuts = 0; cuts < 5; cuts++) {
    await link.untilHeld(PATIENCE.timeoutMs);
    await link.reset(3 * MB);
  }
  await link.untilHeld(PATIENCE.timeoutMs);
  await device.host.reboot();
  await link.reset();
  await device.start();
  await until("the pod to be Ready", async () => isReady(await api.get(`${PODS}/${name}`)), PATIENCE);
  return (await link.bytes()) / (20 * MB);
}

/** From the old version's SIGTERM to the new one's start, as they log it themselves. The new image is about 2 MB. */
async function updateAt256(rig: Rig, registry: Registry, kind: Kind): Promise<{ seconds: number; notReady: number }> {
  const { api } = rig.cluster;
  await using device = await pullingDevice(rig, registry, kind);
  const name = uniqueName("daemon");
  const note = (what: string): string => `echo ${what} $(cut -d' ' -f1 /proc/uptime) >>/log/runs`;
  const template = async (tag: number): Promise<Json> => ({
    metadata: { labels: { app: name }, annotations: { "limpet/pull-before-stop": "true" } },
    spec: {
      nodeSelector: { "kubernetes.io/hostname": device.name },
      volumes: [{ name: "log", hostPath: { path: "/var/lib/daemon", type: "DirectoryOrCreate" } }],
      containers: [
        container({
          image: await registry.push(`${name}:${tag}`, padded(100)),
          command: [
            "sh",
            "-c",
            `end() { ${note("stop")}; exit; }; trap end TERM; ${note("start")}; sleep 86400 & wait`,
          ],
          ports: [{ containerPort: 80, hostPort: 8080 }],
          volumeMounts: [{ name: "log", mountPath: "/log" }],
        }),
      ],
    },
  });
  const selector = { matchLabels: { app: name } };
  await api.create(DAEMON_SETS, { metadata: { name }, spec: { selector, template: await template(1) } });
  await until("the first pod", async () => (await podsOn(rig.cluster, device.name)).some(isReady), PATIENCE);
  await using _ = await slowDown(rig.network, device.host.wire, mobileLink(256));
  const readySince = async (): Promise<string> =>
    condition(await api.get(`/api/v1/nodes/${device.name}`), "Ready").lastTransitionTime;
  const before = await readySince();
  await api.patch(`${DAEMON_SETS}/${name}`, { spec: { template: await template(2) } });
  const runs = device.host.path("/var/lib/daemon/runs");
  const swapped = async (): Promise<string[] | null> => /stop (\S+)\nstart (\S+)/.exec(await Bun.file(runs).text());
  const [, stop, start] = await until("the second pod", swapped, PATIENCE);
  await api.delete(`${DAEMON_SETS}/${name}`);
  return { seconds: Number(start) - Number(stop), notReady: Number((await readySince()) !== before) };
}

/** A DaemonSet needs a scheduler, so this part has a control plane of its own. */
export async function measureRollouts(report: Report): Promise<void> {
  const rig = await startRig({ scheduler: true });
  await using _network = rig.network;
  await using _cluster = rig.cluster;
  await using registry = await Registry.start(rig.network);
  const both = <T>(measure: (rig: Rig, registry: Registry, kind: Kind) => Promise<T>): Promise<T[]> =>
    Promise.all([measure(rig, registry, "limpet"), measure(rig, registry, "kubelet")]);
  // Both mostly wait: for the slow link, and for the kubelet's back-off.
  const [[ours, peer], [ourBytes, peerBytes]] = await Promise.all([both(updateAt256), both(bytesOfCutPull)]);
  report.atMost("Downtime of a DaemonSet's update at 256 kbit/s", ours.seconds, "s", 3, peer.seconds);
  report.atMost("Times the Node was not Ready beside that pull", ours.notReady, "", 0, peer.notReady);
  report.atMost("Bytes for a 20 MB image, with five cuts and a power cut", ourBytes, "× its size", 1.15, peerBytes);
}
