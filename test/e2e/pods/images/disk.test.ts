/** Images on a disk that loses unflushed files, or that is too small. Each test has a host, and they run at once. */
import { describe, expect, test } from "bun:test";
import { randomBytes } from "node:crypto";
import { join } from "node:path";
import type { Json } from "../../../support/api.ts";
import { Host } from "../../../support/host.ts";
import {
  agentOptions,
  container,
  containerId,
  isReady,
  mainStatus,
  podCluster,
  startSite,
  staying,
} from "../../../support/pods.ts";
import { plainEnv } from "../../../support/process.ts";
import { Registry } from "../../../support/registry.ts";
import { RegistryLink } from "../../../support/registry-link.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;
const MB = 1_000_000;
const SNAPSHOTS = "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots";
const BLOBS = "/var/lib/containerd/io.containerd.content.v1.content/blobs";

async function device(stack: AsyncDisposableStack, containerdVersion?: number) {
  const { network, cluster } = await podCluster();
  const registry = stack.use(await Registry.start(network));
  const host = stack.use(await Host.start({ network, containerdVersion }));
  await host.containerd.trust(registry.address);
  return { cluster, registry, host, link: await RegistryLink.between(network, registry, host.wire.address) };
}

async function useSmallDisk(host: Host): Promise<void> {
  await host.stopRuntime();
  await host.sh(`cp -a /var/lib/containerd /run/old && mount -t tmpfs -o size=64m tmpfs /var/lib/containerd
    cp -a /run/old/. /var/lib/containerd`);
  await host.startRuntime();
}

describe.skipIf(lacksRoot("images on the disk")).concurrent("images", () => {
  test.each([1, 1.7, 2])(
    "whose files a power cut left empty are unpacked again with no download, on containerd %p",
    async (containerdVersion) => {
      await using stack = new AsyncDisposableStack();
      const { cluster, registry, host, link } = await device(stack, containerdVersion);
      // While /run/slow is there, the disk never finishes a flush.
      const sync = join(host.dir, "bin/sync");
      await Bun.write(sync, "#!/bin/sh\n[ ! -e /run/slow ] || { touch /run/flushing; sleep 3600; }\n");
      await host.must(["chmod", "+x", sync]);
      const env = { PATH: `${host.dir}/bin:${plainEnv().PATH}` };
      const { agent, site } = await startSite(cluster, host, { ...agentOptions(), env });
      const first = await registry.push("app:1", {}, [{ version: "one" }]);
      const second = await registry.push("app:2", {}, [{ data: "whole " }, { version: "two" }]);
      const command = staying("cat /data /version; echo");
      const before = await site.run("app", { containers: [container({ image: first, command })] });
      const listSnapshots = async () => new Set((await host.sh(`ls -d ${SNAPSHOTS}/*`)).trim().split("\n"));
      const flushed = await listSnapshots();

      await host.sh("touch /run/slow");
      await host.containerd.importImage("localhost/by-hand:1", { files: { version: "by hand" } });
      await site.run("loaded", { containers: [container({ image: "localhost/by-hand:1", command })] });
      const patch = { spec: { containers: [{ name: "main", image: second }] } };
      await site.api.patch(site.path("pods", "app"), patch, "strategic");
      await agent.until("the image to be unpacked and wait for its flush", async () => {
        await host.sh("test -e /run/flushing");
        return (
          (await host.containerd.ctr("images", "list", "-q")).includes("app@sha256:") &&
          host.sh(`grep -x two ${SNAPSHOTS}/*/fs/version`)
        );
      });
      expect(await host.containerd.tasks()).toSatisfy((tasks) => tasks.has(containerId(before)));
      await host.reboot();
      const unflushed = [...(await listSnapshots()).difference(flushed)];
      await host.sh(`find ${unflushed.join(" ")} -type f -exec truncate -s 0 {} +`);
      const bytes = await link.bytes();
      await agent.start();

      await site.untilOutput("loaded", /by hand/, "main", 1);
      const after = await site.untilPod("app", "to swap", (pod) => isReady(pod) && mainStatus(pod).image === second);
      expect(await site.exec(after, "cat /data /version")).toBe("whole two");
      expect((await link.bytes()) - bytes).toBeLessThan(10_000);
      expect(agent.log).toMatch(/will be unpacked again.*count=3/);
      expect(agent.log).not.toMatch(/cannot (unpack|check|flush)/);
    },
    STORY_MS,
  );

  test(
    "that lose their layers in a boot keep what those are made from, and are pulled again if a blob's file is gone",
    async () => {
      await using stack = new AsyncDisposableStack();
      const { cluster, registry, host } = await device(stack);
      const ctr = (...args: string[]): Promise<string> => host.containerd.ctr(...args);
      const { agent, site } = await startSite(cluster, host);
      const base = { files: { base: "shared " } };
      const [old, held, lost] = [
        await registry.push("app:1", base),
        await registry.push("app:2", base, [{ version: "two" }]),
        await registry.push("lost:1", {}, [{ version: "lost" }]),
      ];
      await site.run("old", { containers: [container({ image: old })] });
      await site.api.delete(site.path("pods", "old"));
      await site.untilGone("old");
      await agent.stop();

      const manifestOf = async (image: string): Promise<{ digest: string; layers: string[] }> => {
        await ctr("images", "pull", "--plain-http", image);
        const [digest = ""] = /sha256:\w+/.exec(await ctr("images", "list", `name==${image}`)) ?? [];
        return { digest, layers: JSON.parse(await ctr("content", "get", digest)).layers.map((it: Json) => it.digest) };
      };
      const [kept, damaged] = [await manifestOf(held), await manifestOf(lost)];
      // As under discard_unpacked_layers: the base has no blob, and only a lease holds the new layer's.
      await ctr("content", "label", kept.layers[1], "containerd.io/gc.root=lease");
      await ctr(
        "content",
        "label",
        kept.digest,
        "containerd.io/gc.ref.content.l.0=",
        "containerd.io/gc.ref.content.l.1=",
      );
      const [oldDigest] = /sha256:\w+/.exec(await ctr("images", "list", `name==${old}`)) ?? [];
      const oldNames = (await ctr("images", "list", "-q", `target.digest==${oldDigest}`)).trim().split("\n");
      await ctr("images", "remove", "--sync", ...oldNames);
      await host.sh(`rm ${BLOBS}/${damaged.layers[1].replace(":", "/")}`);
      await host.reboot();
      await agent.start();
      await agent.untilLogged(/will be unpacked again.*count=2/);
      await ctr("content", "label", kept.layers[1], "containerd.io/gc.root=");
      await ctr("leases", "create", "--id", "collect");
      await ctr("leases", "delete", "--sync", "collect");

      const [first, second] = await Promise.all([
        site.run("held", { containers: [container({ image: held, imagePullPolicy: "Never" })] }),
        site.run("lost", { containers: [container({ image: lost })] }),
      ]);
      expect([await site.exec(first, "cat /base /version"), await site.exec(second, "cat /version")]).toEqual([
        "shared two",
        "lost",
      ]);
    },
    STORY_MS,
  );

  test.each([
    ["download", () => [{ pad: randomBytes(30 * MB) }], 30 * MB, 2 * MB],
    ["unpacked files", () => [{ pad: randomBytes(8 * MB) }, { zeros: new Uint8Array(90 * MB) }], 8 * MB, 10 * MB],
    ["last few files", () => [{ pad: randomBytes(8 * MB) }, { zeros: new Uint8Array(40 * MB) }], 8 * MB, 10 * MB],
  ])(
    "wait while the disk has no room for their %s, evict nothing, and are downloaded once",
    async (_, layers, bytes, allowedBytes) => {
      await using stack = new AsyncDisposableStack();
      const { cluster, registry, host, link } = await device(stack);
      await useSmallDisk(host);
      const options = agentOptions({ evictionHard: { "imagefs.available": "15%" } });
      const { agent, site } = await startSite(cluster, host, options);
      const before = await site.run("old");
      const image = await registry.push("large:1", {}, layers());
      // At this machine's speed, megabytes would be in flight when the pull stops.
      await link.allow(allowedBytes);
      await site.create("large", { containers: [container({ image })] });
      const untilTold = (): Promise<Json> =>
        agent.until("the problem", async () =>
          (await agent.status()).problems.find(({ message }: Json) => /large:1.*no room/.test(message)),
        );
      expect(await untilTold()).toMatchObject({
        code: "image-pull-failing",
        remedy: expect.stringMatching(/^Free space/),
      });
      await site.untilPod("large", "to say so", (pod) => /no room/.test(mainStatus(pod).state.waiting.message));
      await agent.stop();
      await agent.start();
      await untilTold();

      await link.heal();
      await host.sh("mount -o remount,size=256m /var/lib/containerd");
      await site.untilReady("large");
      expect(await link.bytes()).toBeLessThan(1.15 * bytes);
      expect(containerId(await site.untilReady("old"))).toBe(containerId(before));
    },
    STORY_MS,
  );

  test(
    "that are unused stay for a pull that cannot fit, and go once its tag has moved to an image that can",
    async () => {
      await using stack = new AsyncDisposableStack();
      const { cluster, registry, host, link } = await device(stack);
      await useSmallDisk(host);
      const { site } = await startSite(cluster, host, agentOptions({ evictionHard: { "imagefs.available": "15%" } }));
      // Half of its room is in its unpacked files, which CRI does not count.
      await host.containerd.addPulledImage("localhost/idle:1", { files: { zeros: new Uint8Array(15 * MB) } });
      const images = (): Promise<string> => host.containerd.ctr("images", "list", "-q");
      const image = await registry.push("app:1", {}, [{ pad: randomBytes(40 * MB) }]);
      await link.allow(2 * MB);
      await site.create("app", { containers: [container({ image })] });
      await site.untilPod("app", "to wait", (pod) => /no room/.test(mainStatus(pod).state.waiting.message));
      await link.heal();
      const pulls = (): number => host.runtimeProcess?.output.match(/msg="PullImage \S+ failed/g)?.length ?? 0;
      const stored = (): Promise<string> => host.sh("cat /var/lib/containerd/*.content/ingest/*/data | wc -c");
      const before = await stored();
      await site.until("app", "to have its tag looked up", () => pulls() > 1);
      expect(await stored()).toBe(before);
      expect(await images()).toContain("idle:1");

      await registry.push("app:1", {}, [{ pad: randomBytes(19 * MB) }]);
      await site.untilReady("app");
      expect(await images()).not.toContain("idle:1");
      // Megabytes are in flight whenever a pull is ended, but the image does not come twice.
      expect(await link.bytes()).toBeLessThan(2 * 19 * MB);
    },
    STORY_MS,
  );

  test(
    "in use stay when the disk fills during their pull under another name",
    async () => {
      await using stack = new AsyncDisposableStack();
      const { cluster, registry, host, link } = await device(stack, 2);
      await useSmallDisk(host);
      const { site } = await startSite(cluster, host, agentOptions({ evictionHard: { "imagefs.available": "15%" } }));
      const image = await registry.push("app:1", {}, [{ version: "one" }]);
      const critical = (name: string): Json => ({
        priorityClassName: "system-node-critical",
        containers: [container({ image: name })],
      });
      await site.run("tagged", critical(image));
      const [digest] = /sha256:\w+/.exec(await host.containerd.ctr("images", "list", `name==${image}`)) ?? [];
      const byDigest = `${registry.address}/app@${digest}`;
      await host.containerd.ctr("images", "remove", byDigest);
      await link.allow(0);
      await site.create("pinned", critical(byDigest));
      await site.until("pinned", "to be pulled", () => host.sh(`ss -Htn state syn-sent dst ${registry.address}`));
      await host.sh(`cd /var/lib/containerd; fallocate -l $(($(df -k --output=avail . | tail -1) - 4000))KiB filler`);
      await link.heal();
      const hasEnded = (pod: Json): boolean => isReady(pod) || /no room/.test(mainStatus(pod).state.waiting.message);
      await site.untilPod("pinned", "to start or to wait", hasEnded);
      expect(await host.containerd.ctr("images", "list", "-q")).toContain(image);
    },
    STORY_MS,
  );

  test(
    "from a file stay on a short disk until a later version has run, and are named in a problem",
    async () => {
      await using stack = new AsyncDisposableStack();
      const { cluster, host } = await device(stack);
      const { agent, site } = await startSite(cluster, host);
      for (const name of ["app:1", "app:2", "app:3", "idle:1"])
        await host.containerd.importImage(`localhost/${name}`, { files: { name } });
      const running = (name: string): Json => ({ containers: [container({ image: `localhost/${name}` })] });
      await Promise.all([site.run("old", running("app:1")), site.run("idle", running("idle:1"))]);
      await site.run("new", { ...running("app:2"), priorityClassName: "system-node-critical" });
      for (const name of ["old", "idle"]) await site.api.delete(site.path("pods", name));
      await agent.until(
        "their containers to go",
        async () => (await host.containerd.ctr("containers", "list", "-q")).trim().split("\n").length === 2,
      );
      for (const name of ["old", "idle"]) await site.untilGone(name);
      await agent.stop();
      await agent.start(["--eviction-hard=imagefs.available<99.999%"]);
      await agent.untilLogged("removed an unused image");
      expect((await agent.untilProblem("housekeeping-failing")).message).toContain("came from a file");
      const images = (await host.containerd.ctr("images", "list", "-q")).match(/(app|idle):\d/g);
      expect(images?.sort()).toEqual(["app:2", "app:3", "idle:1"]);
    },
    STORY_MS,
  );
});
