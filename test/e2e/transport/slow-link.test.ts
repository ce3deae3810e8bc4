/** Pods over slow, metered and broken paths, with real packets. */
import { beforeAll, describe, expect, test } from "bun:test";
import { randomBytes } from "node:crypto";
import { condition } from "../../support/api.ts";
import { Cluster } from "../../support/cluster.ts";
import { Host } from "../../support/host.ts";
import { Network } from "../../support/network.ts";
import { agentOptions, container, containerId, isReady, podCluster, Site, startSite } from "../../support/pods.ts";
import { Registry } from "../../support/registry.ts";
import { Relay } from "../../support/relay.ts";
import { mobileLink, slowDown } from "../../support/slow-wire.ts";
import { lacksRoot } from "../../support/tools.ts";

const STORY_MS = 420_000;

const randomText = (bytes) => randomBytes(0.75 * bytes).toString("base64");
const md5 = (data) => new Bun.CryptoHasher("md5").update(data).digest("hex");

function mounting(source, fields = {}) {
  const volumeMounts = [{ name: "data", mountPath: "/data" }];
  return { volumes: [{ name: "data", ...source }], containers: [container({ volumeMounts, ...fields })] };
}

async function bytesOf({ wire }) {
  const { sent, received } = await wire.bytes();
  return sent + received;
}

describe.skipIf(lacksRoot("slow links")).concurrent("over a bad link", () => {
  let network;
  let cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
  }, 240_000);

  test.each([
    ["600 kB at 128 kbit/s on HTTP/1.1", 600_000, 128, "http1"],
    ["300 kB at 32 kbit/s, whose list would just miss the server's minute,", 300_000, 32, undefined],
    ["a Secret of 450 kB at 48 kbit/s, which only a watch can carry,", 450_000, 48, undefined],
  ])(
    "%s is downloaded once, on the connection that the agent has",
    async (name, size, kilobits, terminate) => {
      await using host = await Host.start({ network });
      await using relay = await Relay.start(cluster, { terminate });
      await network.publish(relay.port);
      const server = terminate ? `https://${network.address}:${relay.port}` : undefined;
      await using _slow = await slowDown(network, host.wire, mobileLink(kilobits));
      const { agent, site } = await startSite(cluster, host, { ...agentOptions(), server });
      await agent.until("its start to be over", async () => (await agent.status()).heartbeat.renewals >= 2);
      const isSecret = name.includes("Secret");
      const file = isSecret ? randomBytes(size) : randomText(size);
      await site.add(isSecret ? "secrets" : "configmaps", "large", { data: { file: file.toString("base64") } });
      const before = await bytesOf(host);
      await site.create(
        "reader",
        mounting(isSecret ? { secret: { secretName: "large" } } : { configMap: { name: "large" } }),
      );
      let lostReady = false;
      const running = async () => {
        lostReady ||= !(await cluster.api.isReady(host.name));
        return isReady(await site.get("reader"));
      };
      await site.until("reader", "to be Ready", running, 300_000);
      expect(await site.exec(await site.get("reader"), "md5sum </data/file")).toStartWith(md5(file));
      const { connection, bytes } = await agent.status();
      expect({ lostReady, reconnects: connection.reconnects }).toEqual({ lostReady: false, reconnects: 0 });
      expect((await bytesOf(host)) - before).toBeLessThan(1.5 * size);
      expect(bytes.byPurpose.configMapsAndSecrets).toBeGreaterThan(0.7 * size);
      expect((await agent.run(["status"])).stdout).toMatch(/Data went to +heartbeat .*ConfigMaps and Secrets \d+/);
    },
    STORY_MS,
  );

  test(
    "large ConfigMaps that all fit in the server's minute are each asked for once",
    async () => {
      await using host = await Host.start({ network });
      await using _slow = await slowDown(network, host.wire, mobileLink(128));
      const { agent, site } = await startSite(cluster, host);
      await agent.until("its start to be over", async () => (await agent.status()).heartbeat.renewals >= 2);
      const sizes = { a: 200_000, b: 80_000, c: 80_000 };
      const names = Object.keys(sizes);
      for (const name of names) await site.add("configmaps", name, { data: { [name]: randomText(sizes[name]) } });
      await site.create("reader", mounting({ projected: { sources: names.map((name) => ({ configMap: { name } })) } }));
      await site.until("reader", "to be Ready", async () => isReady(await site.get("reader")), 300_000);
      const lists = (await cluster.audit(host.name)).filter(
        ({ verb, stage, objectRef }) =>
          verb === "list" && stage === "ResponseComplete" && names.includes(objectRef.name),
      );
      expect(lists.map(({ objectRef }) => objectRef.name).sort()).toEqual(names);
    },
    STORY_MS,
  );

  test(
    "an unchanged ConfigMap and Secret are not downloaded again after their versions have aged, nor the first after a restart",
    async () => {
      await using ownNetwork = await Network.create();
      await using own = await Cluster.start({ network: ownNetwork });
      await using host = await Host.start({ network: ownNetwork });
      const { agent, site } = await startSite(own, host);
      // As kubectl apply leaves it, with a copy in its metadata. A byte-order mark must survive too.
      const text = `\ufeff${randomText(200_000)}`;
      await site.add("configmaps", "large", { metadata: { annotations: { applied: text } }, data: { file: text } });
      await site.add("secrets", "large", { data: { secret: randomText(200_000) } });
      const pod = await site.run("reader", mounting({ configMap: { name: "large" } }));
      await site.run("keeper", mounting({ secret: { secretName: "large" } }));
      expect(await site.exec(pod, "md5sum </data/file")).toStartWith(md5(text));
      const watches = async () =>
        (await own.audit(host.name)).filter(
          ({ verb, stage, objectRef }) => verb === "watch" && stage === "ResponseStarted" && objectRef.name === "large",
        ).length;
      const costOf = async (happen, newWatches) => {
        const [before, watchesBefore] = [await bytesOf(host), await watches()];
        await happen();
        await agent.until("its watches", async () => (await watches()) >= watchesBefore + newWatches, 120_000);
        return (await bytesOf(host)) - before;
      };

      // Each watch is refused as too old, and then opened again.
      const ageVersions = async () => {
        await site.add("configmaps", "other", {});
        await own.stopApiServer();
        await own.startApiServer();
      };
      expect(await costOf(ageVersions, 4)).toBeLessThan(120_000);
      await own.api.delete(site.path("pods", "keeper"));
      await site.untilGone("keeper");
      expect(await costOf(() => agent.stop("SIGKILL").then(() => agent.start()), 1)).toBeLessThan(120_000);

      await own.api.patch(site.path("configmaps", "large"), { data: { file: "changed" } });
      await site.until(
        "reader",
        "to see the change",
        async () => (await site.exec(pod, "cat /data/file")) === "changed",
      );

      // The copy of etcd lacks a pod that runs by then, and is far behind the versions that the agent holds.
      const restore = await own.backUpEtcd();
      for (let at = 0; at < 300; at++) await own.api.patch(site.path("configmaps", "other"), { data: { at: `${at}` } });
      const undone = await site.run("undone");
      await restore();
      await site.run("new");
      await agent.until(
        "the undone pod to stop",
        async () => !(await host.containerd.tasks()).has(containerId(undone)),
      );
      expect(containerId(await site.get("reader"))).toBe(containerId(pod));
    },
    STORY_MS,
  );

  test(
    "a path that silently drops large packets is survived, by join too, and --once names it",
    async () => {
      await using host = await Host.start({ network });
      await host.wire.filter("meta length > 1300 drop");
      const agent = await host.prepareAgent(cluster, { ...agentOptions(), kubeconfig: false });
      expect(await agent.run(cluster.joinArgs())).toMatchObject({ exitCode: 0 });
      await agent.start();
      await agent.untilReady();
      const site = await Site.create(cluster, host, agent);
      await site.add("configmaps", "large", { data: { file: randomText(20_000) } });
      await site.run("reader", mounting({ configMap: { name: "large" } }));
      const { ok, checks } = JSON.parse((await agent.run(["--once", "--output=json"])).stdout);
      expect({ ok, code: checks.find(({ name }) => name === "tls").problem?.code }).toEqual({
        ok: true,
        code: "large-packets-dropped",
      });
    },
    STORY_MS,
  );

  test(
    "images are pulled one at a time, and a pull that is stuck lets the next begin",
    async () => {
      await using host = await Host.start({ network });
      await using stuck = await Registry.start(network);
      await using registry = await Registry.start(network);
      const [first, second] = [await stuck.push("app:1"), await registry.push("app:2")];
      for (const { address } of [stuck, registry]) await host.containerd.trust(address);
      const { site } = await startSite(cluster, host);
      stuck.process.signal("SIGSTOP");
      try {
        await site.create("first", { containers: [container({ image: first })] });
        await site.untilEvent("first", /^Pulling/);
        await site.create("second", { containers: [container({ image: second })] });
        await site.untilEvent("second", /^Pulling/);
        await site.run("local");
        expect(registry.process.output).not.toContain("containerd/");
        await site.untilPod("second", "to be Ready", isReady, 120_000);
        expect(registry.process.output).toContain("containerd/");
      } finally {
        stuck.process.signal("SIGCONT");
      }
      await site.untilReady("first");
    },
    STORY_MS,
  );

  test(
    "with --metered a pod follows its labels and its readiness gate, is damped when it flaps, and is deleted",
    async () => {
      await using host = await Host.start({ network });
      const { site } = await startSite(cluster, host, agentOptions({ metered: true }));
      const items = [{ path: "labels", fieldRef: { fieldPath: "metadata.labels" } }];
      const readinessProbe = {
        exec: { command: ["test", "!", "-e", "/tmp/ill"] },
        periodSeconds: 1,
        failureThreshold: 1,
        timeoutSeconds: 10,
      };
      await site.create(
        "gated",
        {
          ...mounting({ downwardAPI: { items } }, { readinessProbe }),
          readinessGates: [{ conditionType: "example.com/open" }],
          // A reply to a write would bring these back, unless it is asked for as a table.
        },
        { annotations: { large: randomText(100_000) } },
      );
      const containersReady = (pod) => condition(pod, "ContainersReady")?.status === "True";
      const pod = await site.untilPod("gated", "to run", containersReady);
      await cluster.api.patch(site.path("pods", "gated"), { metadata: { labels: { colour: "red" } } });
      await site.until("gated", "to see its label", async () =>
        (await site.exec(pod, "cat /data/labels")).includes("red"),
      );
      const conditions = [{ type: "example.com/open", status: "True" }];
      await cluster.api.patch(`${site.path("pods", "gated")}/status`, { status: { conditions } }, "strategic");
      await site.untilReady("gated");

      const before = await bytesOf(host);
      await site.exec(pod, "touch /tmp/ill");
      await site.untilPod("gated", "not to be ready", (now) => !isReady(now));
      const mendedMs = performance.now();
      await site.exec(pod, "rm /tmp/ill");
      await site.untilPod("gated", "to be Ready again", isReady, 120_000);
      expect(performance.now() - mendedMs).toBeGreaterThan(29_000);
      expect((await bytesOf(host)) - before).toBeLessThan(50_000);
      await cluster.api.delete(site.path("pods", "gated"));
      await site.untilGone("gated");
    },
    STORY_MS,
  );
});
