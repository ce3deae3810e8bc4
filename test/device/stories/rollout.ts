/** A DaemonSet's update over a link that stops, with real power cuts in the pull, the flush and the handover. */
import { expect } from "bun:test";
import type { Json } from "../../support/api.ts";
import { container, isReady } from "../../support/pods.ts";
import { Registry } from "../../support/registry.ts";
import { padded, RegistryLink } from "../../support/registry-link.ts";
import { PATIENCE_MS } from "../guest.ts";
import type { Story } from "../story.ts";

const MB = 1_000_000;
const DAEMON_SETS = "/apis/apps/v1/namespaces/default/daemonsets";

export async function rollout(story: Story): Promise<void> {
  const device = await story.device({ cluster: { scheduler: true } });
  const { guest, cluster } = device;
  await using registry = await Registry.start(guest.network);
  const link = await RegistryLink.between(guest.network, registry, guest.address);

  // A version that finds the lock taken runs beside another. It lies on a tmpfs, as a lock is gone after a power cut.
  const script = `mkdir /lock/held || { echo both >>/log/runs; sync; }
    trap 'rmdir /lock/held; exit' TERM; echo $V >>/log/runs; sync; echo $V >/lock/version; sleep 86400 & wait`;
  const template = async (version: number, bytes: number): Promise<Json> => ({
    metadata: { labels: { app: "daemon" }, annotations: { "limpet/pull-before-stop": "true" } },
    spec: {
      tolerations: [{ operator: "Exists" }],
      volumes: Object.entries({ log: "/var/lib/daemon", lock: "/run/daemon" }).map(([name, path]) => ({
        name,
        hostPath: { path, type: "DirectoryOrCreate" },
      })),
      containers: [
        container({
          image: await registry.push(`daemon:${version}`, padded(bytes)),
          command: ["sh", "-c", script],
          env: [{ name: "V", value: `v${version}` }],
          volumeMounts: ["log", "lock"].map((name) => ({ name, mountPath: `/${name}` })),
        }),
      ],
    },
  });
  const rollOut = async (version: number, bytes: number): Promise<Json> =>
    cluster.api.patch(`${DAEMON_SETS}/daemon`, { spec: { template: await template(version, bytes) } });
  const untilRunning = (version: number): Promise<boolean> =>
    device.until(`v${version} to run`, async () => (await guest.sh("cat /run/daemon/version")) === `v${version}`);
  const untilSettled = (): Promise<boolean> =>
    device.until("one Ready pod, and no problem", async () => {
      const { pods, problems } = await device.status();
      expect([pods.length, problems]).toEqual([1, []]);
      return (await cluster.api.list("/api/v1/namespaces/default/pods")).every(isReady);
    });

  await story.step("the first version runs", async () => {
    await guest.sh(`mkdir -p /etc/containerd/certs.d/${registry.address}
      echo '[host."http://${registry.address}"]' >/etc/containerd/certs.d/${registry.address}/hosts.toml
      sed -i '/^sandbox_image/a registry.config_path = "/etc/containerd/certs.d"' /etc/containerd/config.toml
      systemctl restart containerd`);
    await device.setUp();
    const spec = { selector: { matchLabels: { app: "daemon" } }, template: await template(1, 100) };
    await cluster.api.create(DAEMON_SETS, { metadata: { name: "daemon" }, spec });
    await untilRunning(1);
    await untilSettled();
  });

  let [before, size] = [0, 0];
  await story.step(
    "half-way through the second, a power cut and a boot with no network bring the first back",
    async () => {
      before = await link.bytes();
      await link.allow(7 * MB);
      await rollOut(2, 10 * MB);
      await link.untilHeld(PATIENCE_MS);
      const pull = await device.until("the pull to show", async () =>
        (await device.status()).pulls.find(({ bytes }: Json) => bytes > 6.5 * MB),
      );
      size = pull.totalBytes;
      // As long as the kernel takes to write a file back by itself.
      await Bun.sleep(40_000);
      await guest.cutPower();
      await guest.setOnline(false);
      await guest.boot();
      await untilRunning(1);
    },
  );

  await story.step("back online, the pull resumes and the second takes over", async () => {
    await link.reset();
    await guest.setOnline(true);
    await untilRunning(2);
    await untilSettled();
    const ratio = ((await link.bytes()) - before) / size;
    expect(ratio).toBeLessThan(1.15);
    return `${ratio.toFixed(2)} times the image's size`;
  });

  await story.step("the third runs though a power cut before its flush has left its files empty", async () => {
    const snapshots = "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots";
    const emptied = (): Promise<string> => guest.sh(`find ${snapshots} -name busybox -type f -size 0`);
    // Neither limpet nor the kernel gets to write the files, and after the boot limpet waits until they have been seen.
    await guest.sh(`printf '#!/bin/sh\\ntouch /run/flushing; sleep 3600' >/usr/local/bin/sync; chmod +x /usr/local/bin/sync
      systemctl disable limpet; /usr/bin/sync; echo 0 >/proc/sys/vm/dirty_writeback_centisecs`);
    await rollOut(3, MB);
    await device.until("the flush to begin", () => guest.sh("ls /run/flushing"));
    await guest.cutPower();
    await guest.boot();
    expect(await emptied()).not.toBe("");
    const bytes = await link.bytes();
    await guest.sh("rm /usr/local/bin/sync; systemctl enable limpet; /usr/bin/sync; systemctl start --no-block limpet");
    await untilRunning(3);
    await untilSettled();
    const again = (await link.bytes()) - bytes;
    expect(again).toBeLessThan(10_000);
    return `${again} bytes from the registry`;
  });

  for (let cut = 0; cut < story.cuts; cut++) {
    const afterMs = Math.round(story.random() * 8000);
    await story.step(`a rollout ends though power is cut ${afterMs} ms after its last layer begins`, async () => {
      const bytes = await link.bytes();
      await rollOut(4 + cut, MB);
      await device.until("the pull to begin", async () => (await link.bytes()) > bytes + MB);
      await Bun.sleep(afterMs);
      await guest.cutPower();
      await guest.boot();
      await untilRunning(4 + cut);
      await untilSettled();
    });
  }

  await story.step("no two versions ever ran at once, and none came back after a newer one", async () => {
    const runs = (await guest.sh("cat /var/lib/daemon/runs")).split("\n");
    expect(runs).not.toContain("both");
    expect(runs).toEqual(runs.toSorted((a, b) => a.localeCompare(b, "en", { numeric: true })));
    return runs.join(" ");
  });
}
