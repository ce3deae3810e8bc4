/** Device plugins, the `devices` setting and an administrator's resources. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import type { Agent } from "../../../support/agent.ts";
import { type Json, nodePath } from "../../../support/api.ts";
import type { Cluster } from "../../../support/cluster.ts";
import { TestPlugin } from "../../../support/device-plugin.ts";
import { Host } from "../../../support/host.ts";
import type { Network } from "../../../support/network.ts";
import { agentOptions, container, containerId, podCluster, Site, startSite, staying } from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";
import { until } from "../../../support/wait.ts";

const STORY_MS = 240_000;
const CDI_NAME = "example.com/probe=cdi";
/** Links to /dev/zero and its kin stand for hardware. */
const SERIAL = { "example.com/serial": ["/var/lib/by-id/*"] };

function asking(resource: string, count: number, script = "echo got $GIVEN.", fields: Json = {}): Json {
  return container({ resources: { limits: { [resource]: count } }, command: staying(script), ...fields });
}

/** Stands in front of the runtime's socket, and keeps all that it is sent. */
async function tap(host: Host): Promise<{ endpoint: string; sent: Buffer[] } & Disposable> {
  const sent: Buffer[] = [];
  const path = join(host.dir, "tap.sock");
  const server = createServer((caller) => {
    const runtime = connect(host.containerd.socket).on("error", () => caller.destroy());
    caller.on("error", () => runtime.destroy()).on("data", (chunk: Buffer) => sent.push(chunk));
    caller.pipe(runtime).pipe(caller);
  });
  await once(server.listen(path), "listening");
  return { endpoint: `unix://${path}`, sent, [Symbol.dispose]: () => void server.close() };
}

describe.skipIf(lacksRoot("hardware")).concurrent("hardware", () => {
  const stack = new AsyncDisposableStack();
  let network: Network;
  let cluster: Cluster;
  let host: Host;
  let agent: Agent;
  let site: Site;
  let sentByLimpet: Buffer[];

  /** `counts` is like "CAPACITY/ALLOCATABLE". */
  async function untilCounted({ name }: Host, resource: string, counts: string): Promise<void> {
    await until(`${name} to have ${counts} of ${resource}`, async () => {
      const { capacity, allocatable } = (await cluster.api.get(nodePath(name))).status;
      expect(`${capacity[resource]}/${allocatable[resource]}`).toBe(counts);
      return true;
    });
  }

  const scheduled = ({ name }: Host): Json => ({
    nodeName: undefined,
    nodeSelector: { "kubernetes.io/hostname": name },
  });

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
    host = stack.use(await Host.start({ network }));
    const { endpoint, sent } = stack.use(await tap(host));
    sentByLimpet = sent;
    const options = agentOptions({ devices: SERIAL }, [`--container-runtime-endpoint=${endpoint}`]);
    ({ agent, site } = await startSite(cluster, host, options));
  }, STORY_MS);
  afterAll(() => stack.disposeAsync());

  test(
    "a plugin gets the calls that the kubelet makes, and its containers see the same",
    async () => {
      await using peer = await Host.start({ network });
      using peerTap = await tap(peer);
      const config = { containerRuntimeEndpoint: peerTap.endpoint, nodeStatusUpdateFrequency: "1s" };
      const kubelet = await peer.startKubelet(cluster, { config });
      await cluster.api.untilReady(peer.name);
      const PROBE = "example.com/probe";
      const see = async (device: Host, at: Site, sent: Buffer[]): Promise<Json> => {
        using plugin = new TestPlugin(PROBE, [..."abcd"], { preStartRequired: true, hasPreferredAllocation: true });
        plugin.setHealth("d", false);
        plugin.grant = (ids) => ({
          envs: { GIVEN: ids.join(), MINE: "the plugin's" },
          mounts: [{ containerPath: "/driver", hostPath: "/var/lib/driver", readOnly: true }],
          devices: ids.map((id) => ({ containerPath: `/dev/probe-${id}`, hostPath: "/dev/zero", permissions: "rw" })),
          annotations: { "example.com/note": `noted-${ids.join("")}` },
          cdiDevices: [{ name: CDI_NAME }],
        });
        await device.sh("mkdir /var/lib/driver; echo library >/var/lib/driver/file");
        await plugin.start(device);
        await untilCounted(device, PROBE, "4/3");
        const script = `{ echo $GIVEN $MINE '$(GIVEN)'; stat -c '%n %F %t:%T' /dev/probe-*; head -c 2 /dev/probe-c | od -An
          cat /driver/file; touch /driver/file; } 2>&1; echo DONE`;
        const pod = await at.run("probing", {
          ...scheduled(device),
          initContainers: [asking(PROBE, 1, "", { name: "init", command: ["true"] })],
          containers: [asking(PROBE, 2, script, { env: [{ name: "MINE", value: "mine" }] })],
        });
        const output = await at.untilOutput("probing", /DONE/);
        await device.containerd.ctr("tasks", "kill", "--signal=KILL", containerId(pod));
        expect(await at.untilOutput("probing", /DONE/, "main", 1)).toBe(output);
        plugin.setHealth("a", false);
        await untilCounted(device, PROBE, "4/2");
        plugin.stop();
        await untilCounted(device, PROBE, "4/0");
        // This containerd is too old to show either, so they are looked for in its calls. A CDI name is field 17.
        const cdi = Buffer.from([0x8a, 1, CDI_NAME.length + 2, 0x0a, CDI_NAME.length, ...Buffer.from(CDI_NAME)]);
        const passedOn = [cdi, "noted-bc"].map((bytes) => Buffer.concat(sent).includes(bytes));
        // The kubelet allocates for all containers before it starts any.
        return { output, passedOn, calls: plugin.calls.toSorted() };
      };
      const peerSite = await Site.create(cluster, peer);
      const [ours, theirs] = await Promise.all([see(host, site, sentByLimpet), see(peer, peerSite, peerTap.sent)]);
      expect(ours).toEqual(theirs);
      expect(ours.output).toStartWith("b,c mine b,c\n/dev/probe-b character special file 1:5");
      expect(ours.passedOn).toEqual([true, true]);
      expect(ours.calls).toContain("GetPreferredAllocation 2 of a,b,c with c");

      // In the kubelet's place, limpet knows which devices the kubelet's pod has.
      await kubelet.stop("SIGKILL");
      await (await peer.startAgent(cluster, agentOptions())).untilReady();
      using _ = await new TestPlugin(PROBE, [..."bcd"]).start(peer);
      await peerSite.create("later", { containers: [asking(PROBE, 1)] });
      await peerSite.untilOutput("later", /got d\./);
    },
    STORY_MS,
  );

  test(
    "the devices setting gives an unprivileged pod a device file, and follows plugging and unplugging",
    async () => {
      const [resource = ""] = Object.keys(SERIAL);
      await untilCounted(host, resource, "0/0");
      const script = "cd /var/lib/by-id; stat -c '%n %F %t:%T' *; head -c 2 meter | od -An; echo DONE";
      const securityContext = { runAsUser: 1000, capabilities: { drop: ["ALL"] }, allowPrivilegeEscalation: false };
      await site.create("meter", {
        ...scheduled(host),
        containers: [asking(resource, 1, script, { securityContext })],
      });
      await host.sh("mkdir /var/lib/by-id; cd /var/lib/by-id; touch plain; ln -s /nowhere gone; ln -s /dev/zero meter");
      expect(await site.untilOutput("meter", /DONE/)).toBe("meter character special file 1:5\n 000000\nDONE\n");
      await untilCounted(host, resource, "1/1");

      await host.sh("rm -r /var/lib/by-id");
      await untilCounted(host, resource, "0/0");
      await host.containerd.ctr("tasks", "kill", "--signal=KILL", containerId(await site.untilReady("meter")));
      await site.untilWaiting("meter", "DeviceUnavailable");
      await host.sh("mkdir /var/lib/by-id; cd /var/lib/by-id; ln -s /dev/null another; ln -s /dev/full meter");
      expect(await site.untilOutput("meter", /DONE/, "main", 1)).toStartWith("meter character special file 1:7\n");
    },
    STORY_MS,
  );

  test(
    "a resource that an administrator puts on the Node is scheduled and counted, until it is taken off",
    async () => {
      const resource = "example.com/licence";
      const set = (amount: string | null): Promise<Json> =>
        cluster.api.patch(`${nodePath(host.name)}/status`, { status: { capacity: { [resource]: amount } } });
      await set("3");
      await site.run("licensed", { ...scheduled(host), containers: [asking(resource, 2)] });
      await site.create("greedy", { containers: [asking(resource, 2)] });
      expect((await site.untilPhase("greedy", "Failed")).status.reason).toBe(`OutOf${resource}`);
      await set(null);
      await untilCounted(host, resource, "undefined/undefined");
    },
    STORY_MS,
  );

  test(
    "plugins that flood, send too much or send nonsense are cut off and named, and another's pod starts",
    async () => {
      using plugins = new DisposableStack();
      const lists: Record<string, (plugin: TestPlugin) => Uint8Array> = {
        flood: (plugin) => plugin.list,
        huge: () => Buffer.alloc(5 << 20),
        nonsense: () => Buffer.from("nonsense"),
      };
      for (const [name, next] of Object.entries(lists)) {
        const plugin = plugins.use(new TestPlugin(`example.com/${name}`, ["a"]));
        plugin.faults.ListAndWatch = async function* () {
          for (;;) yield next(plugin);
        };
        await plugin.start(host);
      }
      await plugins.use(new TestPlugin("example.com/sound", ["a"])).start(host);
      await site.create("sound", { containers: [asking("example.com/sound", 1)] });
      await site.untilOutput("sound", /got a\./);
      await agent.until("all three to be named", async () => {
        const found = (await agent.status()).problems.filter(({ code }: Json) => code === "device-plugin-failing");
        expect(found.map(({ message }: Json) => message).sort()).toEqual([
          expect.stringMatching(/flood.*too often/),
          expect.stringMatching(/huge.*over the limit of 4 MiB/),
          expect.stringContaining("example.com/nonsense"),
        ]);
        return true;
      });
    },
    STORY_MS,
  );

  test(
    "a pod keeps its device through restarts of the agent and the plugin, and gets it again after an offline reboot",
    async () => {
      await using device = await Host.start({ network });
      const { agent: own, site: at } = await startSite(cluster, device);
      const RADIO = "example.com/radio";
      using plugin = await new TestPlugin(RADIO, ["a", "b"], { hasPreferredAllocation: true }).start(device);
      const first = await at.run("first", { containers: [asking(RADIO, 1)] });
      await at.untilOutput("first", /got b\./);

      await own.stop("SIGKILL");
      await own.start();
      await own.until("the plugin's socket to be removed", () =>
        device.sh(`! find /var/lib/kubelet | grep radio; echo gone`),
      );
      await at.create("second", { containers: [asking(RADIO, 1)] });
      await at.untilWaiting("second", "DeviceUnavailable");
      await plugin.start(device);
      await at.untilOutput("second", /got a\./);
      expect([...(await device.containerd.tasks()).keys()]).toContain(containerId(first));

      const pods = async (of: Agent): Promise<Json[]> => (await of.status()).pods;
      await own.until("both to be stored", async () => (await pods(own)).every((pod) => pod.offline.starts));
      await device.wire.cut();
      plugin.stop();
      await device.reboot();
      await own.start();
      expect((await own.untilProblem("pod-not-starting")).message).toContain("waiting for its device plugin");
      plugin.calls.length = 0;
      await plugin.start(device);
      await at.untilOutput("first", /got b\./, "main", 1);
      await at.untilOutput("second", /got a\./, "main", 1);
      expect(plugin.calls.sort()).toEqual(["Allocate a", "Allocate b"]);
    },
    STORY_MS,
  );
});
