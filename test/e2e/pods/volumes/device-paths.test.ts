/** Volumes that lead to the device's own disks and device files, and subPaths. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { addClaim } from "../../../support/claims.ts";
import { Host } from "../../../support/host.ts";
import {
  agentOptions,
  container,
  containerId,
  isReady,
  mainStatus,
  podCluster,
  Site,
  startSite,
  staying,
} from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 240_000;

function mounting(volume, mount = {}, fields = {}) {
  const volumeMounts = [{ name: volume.name, mountPath: "/v", ...mount }];
  return { volumes: [volume], containers: [container({ volumeMounts, ...fields })] };
}

const mountDisk = (path) => `mkdir -p ${path}; mount -t tmpfs disk ${path}; echo kept >${path}/file`;

describe.skipIf(lacksRoot("the device's paths")).concurrent("the device's paths", () => {
  const stack = new AsyncDisposableStack();
  let network, cluster, host, site;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
    host = stack.use(await Host.start({ network }));
    ({ site } = await startSite(cluster, host));
  }, STORY_MS);
  afterAll(() => stack.disposeAsync());

  test(
    "disks that are mounted in or on the kubelet's volumes stay mounted as limpet takes over and the pod ends",
    async () => {
      await using device = await Host.start({ network });
      const kubelet = await device.startKubelet(cluster);
      await cluster.api.untilReady(device.name);
      const at = await Site.create(cluster, device);
      await device.sh("mkdir -p /var/lib/below /var/lib/covered /var/lib/part/sub");
      const volumes = [
        await addClaim(at, "below", { local: { path: "/var/lib/below" } }),
        await addClaim(at, "covered", { local: { path: "/var/lib/covered" } }),
        { name: "part", hostPath: { path: "/var/lib/part" } },
      ];
      const volumeMounts = volumes.map(({ name }) => ({ name, mountPath: `/${name}` }));
      volumeMounts[2].subPath = "sub";
      const { metadata } = await at.run("app", { volumes, containers: [container({ volumeMounts })] });
      const disks = ["below/disk", "covered", "part/sub/disk"].map((path) => `/var/lib/${path}`);
      await device.sh(disks.map(mountDisk).join("\n"));
      const contents = () => device.sh(`cat ${disks.map((disk) => `${disk}/file`).join(" ")} || true`);
      await kubelet.stop("SIGTERM");

      const agent = await device.startAgent(cluster, agentOptions());
      await agent.until("the kubelet's mounts to go", () =>
        device.sh(`! grep /var/lib/kubelet/pods/${metadata.uid} /proc/mounts && echo gone`),
      );
      expect(await contents()).toBe("kept\nkept\nkept");
      await cluster.api.delete(at.path("pods", "app"));
      await at.untilGone("app");
      expect(await contents()).toBe("kept\nkept\nkept");
    },
    STORY_MS,
  );

  test(
    "a disk that is mounted under a Bidirectional subPath stays mounted when the pod ends",
    async () => {
      await host.sh("mkdir -p /var/lib/both/sub");
      const mount = { subPath: "sub", mountPropagation: "Bidirectional" };
      const volume = { name: "v", hostPath: { path: "/var/lib/both" } };
      // It needs no privilege, but the API server asks for it.
      await site.create("both", mounting(volume, mount, { securityContext: { privileged: true } }));
      await site.until("both", "to be bound", () => host.sh("grep '/both/sub .*/subpaths/' /proc/self/mountinfo"));
      await host.sh(mountDisk("/var/lib/both/sub/disk"));
      await cluster.api.delete(site.path("pods", "both"));
      await site.untilGone("both");
      expect(await host.sh("cat /var/lib/both/sub/disk/file")).toBe("kept");
    },
    STORY_MS,
  );

  test.each([
    ["typed", "CharDevice"],
    ["untyped", ""],
  ])(
    "a container whose %s device is unplugged waits for it, and no folder takes its name",
    async (name, type) => {
      const path = `/run/${name}`;
      const plugIn = `mknod ${path} c 1 3`;
      await host.sh(plugIn);
      const pod = await site.run(name, mounting({ name: "v", hostPath: { path, type } }));
      await host.sh(`rm ${path}`);
      await host.containerd.ctr("tasks", "kill", containerId(pod));
      await site.untilPod(name, "to wait for it", (it) => mainStatus(it).state.waiting.message.includes(path));
      await host.sh(plugIn);
      await site.untilPod(name, "to run again", (it) => isReady(it) && mainStatus(it).restartCount === 1);
      expect(await host.sh(`stat -c %F ${path}`)).toBe("character special file");
    },
    STORY_MS,
  );

  test(
    "new pods wait for a disk that /etc/fstab lists, and write nothing beneath its mount point",
    async () => {
      await host.sh("mkdir /var/lib/ssd; echo 'ssd /var/lib/ssd tmpfs nofail 0 0' >>/etc/fstab");
      const volumes = {
        claimed: await addClaim(site, "ssd", { local: { path: "/var/lib/ssd" } }),
        direct: { name: "v", hostPath: { path: "/var/lib/ssd/made", type: "DirectoryOrCreate" } },
      };
      for (const [name, volume] of Object.entries(volumes)) {
        await site.create(name, mounting(volume, {}, { command: staying("touch /v/written") }));
        await site.untilEvent(name, /on the disk at \/var\/lib\/ssd, which is not mounted/);
      }
      expect(await host.sh("ls /var/lib/ssd; mount /var/lib/ssd")).toBe("");
      for (const name of Object.keys(volumes)) await site.untilReady(name);
    },
    STORY_MS,
  );

  test(
    "run-once pods with a subPath of a ConfigMap that keeps changing all succeed, each on one version",
    async () => {
      const path = site.path("configmaps", "changing");
      await site.add("configmaps", "changing", { data: { a: "0", b: "0" } });
      let isChanging = true;
      const changes = (async () => {
        for (let version = 1; isChanging; version++) {
          await cluster.api.patch(path, { data: { a: `${version}`, b: `${version}` } });
          await Bun.sleep(50);
        }
      })();
      const volumeMounts = ["a", "b"].map((key) => ({ name: "v", mountPath: `/${key}`, subPath: key }));
      const names = [..."123456"].map((digit) => `once-${digit}`);
      for (const name of names) {
        await site.create(name, {
          restartPolicy: "Never",
          volumes: [{ name: "v", configMap: { name: "changing" } }],
          containers: [container({ volumeMounts, command: ["cmp", "/a", "/b"] })],
        });
      }
      const ended = names.map((name) => site.untilPod(name, "to end", (it) => mainStatus(it).state.terminated));
      const pods = await Promise.all(ended).finally(() => {
        isChanging = false;
      });
      await changes;
      expect(pods.map((pod) => mainStatus(pod).state.terminated.reason)).toEqual(names.map(() => "Completed"));
    },
    STORY_MS,
  );

  test(
    "a subPath that is a folder of a ConfigMap keeps its files through a change",
    async () => {
      await site.add("configmaps", "nested", { data: { a: "old", b: "old" } });
      const items = ["a", "b"].map((key) => ({ key, path: `${key}/file` }));
      const spec = mounting({ name: "v", configMap: { name: "nested", items } });
      spec.containers[0].volumeMounts.push({ name: "v", mountPath: "/part", subPath: "a" });
      const pod = await site.run("nested", spec);
      await cluster.api.patch(site.path("configmaps", "nested"), { data: { a: "new", b: "new" } });
      await site.until("nested", "to keep only the old part", async () => {
        return (await site.exec(pod, "cat /v/a/file; grep -rl old /v/..2* | wc -l")) === "new1";
      });
      expect(await site.exec(pod, "cat /part/file")).toBe("old");
    },
    STORY_MS,
  );
});
