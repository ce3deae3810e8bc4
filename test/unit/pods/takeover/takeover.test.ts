import { expect, test } from "bun:test";
import { mkdir, mkdtemp, rm } from "node:fs/promises";
import { join } from "node:path";
import { Layout } from "../../../../src/pods/layout.ts";
import { realHost } from "../../../../src/pods/real-host.ts";
import { Takeover } from "../../../../src/pods/volumes/takeover.ts";
import { realSystem } from "../../../../src/system/system.ts";
import { tempDir } from "../../../support/cleanup.ts";
import { box, podOf } from "../examples.ts";

function podUnder(kubeletDir) {
  const volumeMounts = [{ name: "data", mountPath: "/data" }];
  const pod = podOf({
    volumes: [{ name: "data", emptyDir: {} }],
    containers: [box("a", { volumeMounts }), box("b", { volumeMounts })],
  });
  pod.metadata.uid = "uid";
  const folder = join(kubeletDir, "pods/uid");
  const layout = new Layout({ rootDir: tempDir("root"), podLogsDir: "/unused" }, pod.metadata);
  const runs = [{ id: "1", name: "a", state: "running", kubelet: { folder } }];
  const killed = [];
  const host = realHost(realSystem(), new AbortController().signal);
  const parts = { settings: { kubeletDir: "/unused" }, host };
  return {
    ...{ folder, runs, killed, file: join(layout.volume("data"), "file") },
    startAgent: () => new Takeover(parts, { pod, layout, observed: { runs } }, (id) => killed.push(id)),
    async runKubelet(text) {
      await Bun.write(join(folder, "volumes/kubernetes.io~empty-dir/data/file"), text);
      await mkdir(join(folder, "plugins"));
    },
  };
}

test("a volume that was taken over is kept, though a kubelet has had the node since and made another", async () => {
  const { startAgent, runKubelet, file, killed } = podUnder(tempDir("kubelet"));
  for (const text of ["in use", "never mounted"]) {
    await runKubelet(text);
    expect(await startAgent().adoptVolumes()).toBe(true);
  }
  expect([await Bun.file(file).text(), killed, await startAgent().adoptVolumes()]).toEqual(["in use", [], false]);
});

test("the kubelet's container is restarted if another of the pod already has limpet's own volume", async () => {
  const { startAgent, runKubelet, file, runs, killed } = podUnder(tempDir("kubelet"));
  await runKubelet("the kubelet's");
  await Bun.write(file, "limpet's");
  runs.push({ id: "2", name: "b", state: "running", specImage: "app:1" });
  await startAgent().adoptVolumes();
  expect([await Bun.file(file).text(), killed]).toEqual(["limpet's", ["1"]]);
});

test("a volume on another file system is used where it is, and goes with the pod", async () => {
  const kubeletDir = await mkdtemp("/dev/shm/limpet-test-");
  try {
    const { startAgent, runKubelet, file, folder } = podUnder(kubeletDir);
    await runKubelet("kept");
    const takeover = startAgent();
    await takeover.adoptVolumes();
    expect(await Bun.file(file).text()).toBe("kept");
    await takeover.tearDown();
    expect(await Bun.file(join(folder, "volumes/kubernetes.io~empty-dir/data/file")).exists()).toBe(false);
  } finally {
    await rm(kubeletDir, { recursive: true });
  }
});

test("under its own name, limpet looks in the kubelet's usual folder for a pod that has no container yet", async () => {
  const removed = [];
  const parts = {
    settings: { kubeletDir: "/var/lib/limpet" },
    host: { files: { remove: async (path) => removed.push(path) } },
  };
  await new Takeover(parts, { pod: { metadata: { uid: "uid" } }, layout: {}, observed: { runs: [] } }).tearDown();
  expect(removed).toEqual(["/var/lib/kubelet/pods/uid"]);
});
