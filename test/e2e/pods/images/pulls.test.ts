/** Pulls from a real registry, over a way that breaks. The tests mostly wait, so each has a host and they run at once. */
import { describe, expect, test } from "bun:test";
import { type Json, nodePath } from "../../../support/api.ts";
import { Host, type HostOptions } from "../../../support/host.ts";
import { agentOptions, container, mainStatus, podCluster, startSite } from "../../../support/pods.ts";
import { Registry } from "../../../support/registry.ts";
import { padded, RegistryLink } from "../../../support/registry-link.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;
const MB = 1_000_000;
const INGESTS = "/var/lib/containerd/io.containerd.content.v1.content/ingest";

async function device(stack: AsyncDisposableStack, options: HostOptions = {}) {
  const { network, cluster } = await podCluster();
  const registry = stack.use(await Registry.start(network));
  const host = stack.use(await Host.start({ network, ...options }));
  await host.containerd.trust(registry.address);
  const { agent, site } = await startSite(cluster, host, agentOptions());
  const link = await RegistryLink.between(network, registry, host.wire.address);
  const leases = async (): Promise<string[]> =>
    (await host.containerd.ctr("leases", "list", "-q")).match(/limpet-pull-\w+/g) ?? [];
  const untilArrived = (bytes: number): Promise<Json> =>
    agent.until(`${bytes} bytes to show`, async () =>
      (await agent.status()).pulls.find((it: Json) => it.bytes >= bytes),
    );
  return { cluster, registry, host, agent, site, link, leases, untilArrived };
}

describe.skipIf(lacksRoot("pulls")).concurrent("a pull", () => {
  test.each([1, 1.7, 2])(
    "shows its progress, and resumes after a reset and restarts of the agent and of containerd %p",
    async (containerdVersion) => {
      await using stack = new AsyncDisposableStack();
      const { registry, host, agent, site, link, leases, untilArrived } = await device(stack, { containerdVersion });
      const image = await registry.push("app:1", padded(18 * MB));
      await link.allow(5 * MB);
      await site.create("app", { containers: [container({ image })] });
      const { totalBytes } = await untilArrived(4 * MB);
      expect(totalBytes).toBeWithin(18 * MB, 21 * MB);
      await site.untilPod("app", "to show progress", (pod) =>
        /^Pulling image ".*app:1": \d+%, .* of /.test(mainStatus(pod).state.waiting.message),
      );
      expect((await agent.get("/metrics")).text).toContain(
        `limpet_image_pull_size_bytes{image="${image}"} ${totalBytes}`,
      );
      expect((await agent.run(["status"])).stdout).toMatch(/Pulling +\S+app:1, 2\d%/);

      await link.reset(5 * MB);
      await untilArrived(9 * MB);
      await agent.stop("SIGKILL");
      await link.reset(4 * MB);
      await agent.start();
      await untilArrived(12.5 * MB);
      await host.stopRuntime();
      await link.reset();
      await host.startRuntime();
      await site.untilReady("app");
      expect(await link.bytes()).toBeLessThan(1.15 * totalBytes);
      expect(await leases()).toEqual([]);
      expect((await agent.status()).pulls).toEqual([]);
    },
    STORY_MS,
  );

  test.each([1, 1.7, 2])(
    "downloads a layer that a power cut damaged once more, on containerd %p",
    async (containerdVersion) => {
      await using stack = new AsyncDisposableStack();
      const { registry, host, agent, site, link, untilArrived } = await device(stack, { containerdVersion });
      const image = await registry.push("app:1", padded(4 * MB));
      await link.allow(3 * MB);
      await site.create("app", { containers: [container({ image })] });
      const { totalBytes } = await untilArrived(2.5 * MB);
      await host.reboot();
      await host.sh(
        `for data in ${INGESTS}/*/data; do dd if=/dev/zero of=$data bs=4k seek=300 count=1 conv=notrunc; done`,
      );
      await link.reset();
      await agent.start();
      await site.untilReady("app");
      expect(agent.log).toContain("discarded a damaged layer");
      expect(await link.bytes()).toBeLessThan(2.3 * totalBytes);
    },
    STORY_MS,
  );

  test.each([1, 1.7, 2])(
    "fetches the blobs again whose files a power cut lost, on containerd %p",
    async (containerdVersion) => {
      await using stack = new AsyncDisposableStack();
      const { registry, host, agent, site, link, untilArrived } = await device(stack, { containerdVersion });
      const image = await registry.push("app:1", padded(4 * MB));
      const listBlobs = async () => (await host.sh(`find ${INGESTS}/../blobs -type f`)).split("\n");
      const before = new Set(await listBlobs());
      await link.allow(3 * MB);
      await site.create("app", { containers: [container({ image })] });
      await untilArrived(2.5 * MB);
      await host.reboot();
      await host.must(["rm", ...new Set(await listBlobs()).difference(before)]);
      await link.reset();
      await agent.start();
      await site.untilReady("app");
      expect(agent.log).toContain("discarded a damaged layer");
    },
    STORY_MS,
  );

  test(
    "is tried again when its connection dies silently",
    async () => {
      await using stack = new AsyncDisposableStack();
      const { registry, site, link, untilArrived } = await device(stack);
      const image = await registry.push("app:1", padded(8 * MB));
      await link.allow(4.5 * MB);
      await site.create("app", { containers: [container({ image })] });
      const { totalBytes } = await untilArrived(4.3 * MB);
      await link.freeze();
      // containerd alone takes over five minutes.
      await site.untilPhase("app", "Running", 150_000);
      expect(await link.bytes()).toBeLessThan(1.15 * totalBytes);
    },
    STORY_MS,
  );

  test(
    "that the Node lists gives way to a pod's, shows in the Node's status, and is given up once it is not listed",
    async () => {
      await using stack = new AsyncDisposableStack();
      const { cluster, registry, host, agent, site, link, leases, untilArrived } = await device(stack);
      const [next, own, dropped] = await Promise.all(
        ["next:1", "own:1", "dropped:1"].map((name) => registry.push(name, padded(3 * MB))),
      );
      const annotate = (value: string): Promise<Json> =>
        cluster.api.patch(nodePath(host.name), { metadata: { annotations: { "limpet/pre-pull": value } } });
      await link.allow(2 * MB);
      await annotate(next);
      await untilArrived(MB);
      await site.create("own", { containers: [container({ image: own })] });
      await agent.until("the pre-pull to wait", async () =>
        (await agent.status()).pulls.some((it: Json) => it.image === next && it.state === "waiting"),
      );
      await link.heal();
      await site.untilReady("own");
      await agent.until("the Node to list it", async () =>
        (await cluster.api.get(nodePath(host.name))).status.images[0].names.includes(next),
      );

      await link.allow(2 * MB);
      await annotate(`${next},\n ${dropped}, Not/an/Image`);
      await untilArrived(MB);
      expect((await agent.status()).problems).toMatchObject([
        { code: "image-pull-failing", message: expect.stringContaining("Not/an/Image") },
      ]);
      await annotate(next);
      await agent.until("the pull to end", async () => (await agent.status()).pulls.length === 0);
      expect(await leases()).toHaveLength(1);
      await agent.stop();
      await agent.start(["--eviction-hard=imagefs.available<99.999%"]);
      await agent.until("the partial layer to go", async () => (await host.sh(`ls ${INGESTS}`)) === "");
      expect(await leases()).toEqual([]);
      expect(await host.containerd.ctr("images", "list", "-q")).toContain(next);
    },
    STORY_MS,
  );
});
