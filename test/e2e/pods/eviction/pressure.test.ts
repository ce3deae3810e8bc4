/** Pods and images under disk and memory pressure. */
import { beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import type { Cluster } from "../../../support/cluster.ts";
import { Host } from "../../../support/host.ts";
import type { Network } from "../../../support/network.ts";
import {
  agentOptions,
  container,
  IN_SCRATCH,
  isReady,
  podCluster,
  startSite,
  staying,
  withVolume,
} from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;
const SCRATCH = { volumes: [{ name: "v", emptyDir: {} }] };

describe.skipIf(lacksRoot("pods under pressure")).concurrent("pods", () => {
  let network: Network;
  let cluster: Cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
  }, 240_000);

  test(
    "that have finished give up their disk space before one that runs is evicted",
    async () => {
      await using host = await Host.start({ network });
      await host.sh("mount -t tmpfs -o size=40m tmpfs /var/log");
      const options = agentOptions({ evictionHard: { "nodefs.available": "20Mi" }, containerLogMaxSize: "30Mi" });
      const { site } = await startSite(cluster, host, {
        ...options,
        flags: ["--root-dir=/var/log/limpet", `--kubeconfig=${join(host.dir, "lib/limpet/kubeconfig")}`],
      });
      const filling = (mebibytes: number): string => `head -c ${mebibytes}m /dev/zero | tr '\\0' x`;
      await site.create("done", {
        restartPolicy: "OnFailure",
        containers: [container({ command: ["sh", "-c", filling(15)] })],
      });
      const { status } = await site.untilPhase("done", "Succeeded");
      await site.run("busy", {
        ...SCRATCH,
        containers: [container({ command: staying(`${filling(8)} >/v/f`), ...IN_SCRATCH })],
      });
      await site.until("done", "to lose its logs", async () => !(await host.sh("ls /var/log/pods")).includes("_done_"));
      expect(isReady(await site.get("busy"))).toBe(true);
      expect((await site.get("done")).status).toEqual(status);
    },
    STORY_MS,
  );

  test(
    "lose unused images past the disk's threshold, and the largest is evicted when memory is short",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const command = staying("x=$(head -c 9000000 /dev/zero | tr '\\0' x); echo full");
      await Promise.all([site.run("large", { containers: [container({ command })] }), site.run("small")]);
      await site.untilOutput("large", /full/);
      await host.containerd.addPulledImage("localhost/unused:1", { files: { name: "unused" } });
      const images = async (): Promise<string[] | undefined> =>
        (await host.containerd.ctr("images", "list", "-q")).match(/localhost\/\w+/g)?.sort();
      await agent.stop();
      await agent.start([
        "--image-gc-high-threshold=0",
        "--image-gc-low-threshold=0",
        "--minimum-image-ttl-duration=0s",
      ]);
      await agent.untilLogged("removed an unused image");
      expect(await images()).toEqual(["localhost/busybox", "localhost/pause"]);

      await agent.stop();
      await agent.start(["--eviction-hard=memory.available<99.999%"]);
      expect((await site.untilPhase("large", "Failed")).status.message).toContain("low on resource: memory");
      expect(agent.log.match(/pod=\S+ reason=Evicted/)?.[0]).toContain("/large ");
    },
    STORY_MS,
  );

  test(
    "keep their images when the disk is short, while the one that fills it is evicted",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      for (const name of ["unused", "wanted"])
        await host.containerd.addPulledImage(`localhost/${name}:1`, { files: { name } });
      await site.run(
        "filler",
        withVolume({ emptyDir: {} }, { command: staying("dd if=/dev/urandom of=/v/f bs=1M count=5; echo full") }),
      );
      await site.untilOutput("filler", /full/);
      // No container has been made from this image yet.
      await site.create("waiting", {
        initContainers: [container({ name: "init" })],
        containers: [container({ image: "localhost/wanted:1" })],
      });
      await site.untilPod("waiting", "to start", (it) => it.status.initContainerStatuses[0].state.running);
      await agent.stop();
      await agent.start(["--eviction-hard=nodefs.available<99.999%"]);
      expect((await site.untilPhase("filler", "Failed")).status.message).toContain(
        "low on resource: ephemeral-storage",
      );
      const images = await host.containerd.ctr("images", "list", "-q");
      expect(images.match(/localhost\/\w+/g)?.sort()).toEqual([
        "localhost/busybox",
        "localhost/pause",
        "localhost/wanted",
      ]);
      await site.create("late");
      expect((await site.untilPhase("late", "Failed")).status.message).toContain("[DiskPressure]");
      expect((await site.get("waiting")).status.phase).toBe("Pending");
    },
    STORY_MS,
  );

  test(
    "that are evicted keep an image from a file for their replacement, across a restart of the agent",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const image = "localhost/by-hand:1";
      await host.containerd.importImage(image, { files: { name: "by hand".repeat(1e4) } });
      const command = staying("dd if=/dev/urandom of=/v/f bs=1M count=5; echo full");
      await site.run("app", withVolume({ emptyDir: {} }, { image, command }));
      await site.untilOutput("app", /full/);
      const short = ["--eviction-hard=nodefs.available<99.999%", "--minimum-image-ttl-duration=0s"];
      await agent.stop();
      await agent.start(short);
      await site.untilPhase("app", "Failed");
      await site.api.delete(site.path("pods", "app"));
      await agent.until("its containers to go", async () => !(await host.containerd.ctr("containers", "list", "-q")));
      await agent.stop();
      await host.containerd.addPulledImage("localhost/other:1", { config: { Cmd: ["true"] } });
      await agent.start(short);
      // The largest goes first, so the evicted pod's image has had its turn by then.
      await agent.until(
        "another image to go",
        async () => !/other/.test(await host.containerd.ctr("images", "list", "-q")),
      );
      expect(await host.containerd.ctr("images", "list", "-q")).toContain(image);
    },
    STORY_MS,
  );
});
