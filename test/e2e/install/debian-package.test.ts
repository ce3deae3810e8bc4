import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { buildDeb } from "../../../build/deb.ts";
import { binary } from "../../support/agent.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Cluster } from "../../support/cluster.ts";
import { Network } from "../../support/network.ts";
import { container, ROOMY, Site } from "../../support/pods.ts";
import { must } from "../../support/process.ts";
import { NEXT_VERSION, nextBinary } from "../../support/releases.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { lacksRoot } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const ARCH = process.arch === "x64" ? "amd64" : "arm64";

describe.skipIf(lacksRoot("the Debian package")).concurrent("the Debian package", () => {
  let network, cluster, packages;

  beforeAll(async () => {
    network = await Network.create();
    cluster = await Cluster.start({ network });
    const build = async (path, version) => buildDeb(await path, version, ARCH, tempDir("deb"));
    const [first, next, broken] = await Promise.all([
      build(binary(), "1.0.0"),
      build(nextBinary(), "2.0.0"),
      build(Bun.which("false"), "3.0.0"),
    ]);
    packages = { first, next, broken };
  }, 600_000);

  afterAll(async () => {
    await cluster?.stop();
    await network?.stop();
  });

  async function readyDevice({ runtime = false } = {}) {
    const box = await SystemdBox.start({ network, runtime, systemdCgroup: runtime });
    if (runtime) {
      const settings = { containerRuntimeEndpoint: box.containerd.endpoint, cgroupDriver: "systemd", ...ROOMY };
      await box.write("/etc/limpet/config.yaml", JSON.stringify(settings));
    }
    for (const [name, path] of Object.entries(packages)) await box.copy(path, `/root/${name}.deb`);
    // The box has the C library, but no record of it.
    await box.write("/var/lib/dpkg/status", await must(["dpkg-query", "--status", "libc6"]));
    await box.sh("dpkg --install /root/first.deb");
    await box.must(["limpet", ...cluster.joinArgs()]);
    await box.sh("limpet wait --ready --timeout=60s");
    return box;
  }

  async function runsNext(box) {
    await box.sh("limpet wait --ready --timeout=60s");
    return JSON.parse(await box.sh("limpet status --output=json")).version === NEXT_VERSION;
  }

  /** Makes the next version, and no other, exit at its start. */
  async function spoilNext(box) {
    await box.write("/etc/launch", `limpet --version | grep -qF ${NEXT_VERSION} && exit 1; exec limpet`);
    await box.write(
      "/etc/systemd/system/limpet.service.d/bad.conf",
      "[Service]\nExecStart=\nExecStart=/bin/sh /etc/launch\n",
    );
  }

  test("an upgrade to a binary that does not run is undone, and a later one passes its trial", async () => {
    await using box = await readyDevice();
    expect(await box.run(["dpkg", "--install", "/root/broken.deb"])).toMatchObject({
      exitCode: 1,
      stderr: expect.stringContaining("was undone"),
    });
    await box.reboot();
    expect(await runsNext(box)).toBe(false);
    expect((await box.run(["dpkg", "--configure", "-a"])).stderr).toContain("Install the package again");
    expect(await box.sh("dpkg --install /root/next.deb")).toContain("The node is Ready.");
    expect(await runsNext(box)).toBe(true);
  }, 240_000);

  test.each(["is interrupted", "loses power"])(
    "an upgrade whose trial %s ends on the version before",
    async (how) => {
      await using box = await readyDevice();
      await spoilNext(box);
      const dpkg = await box.spawn(["dpkg", "--install", "/root/next.deb"]);
      await until("the trial", () => dpkg.stdout.includes("Waiting"), { explain: () => dpkg.output });
      if (how === "loses power") await box.reboot();
      else {
        await box.sh("kill -TERM $(pgrep -f '^/usr/bin/limpet install')");
        expect(await dpkg.exited).toBe(1);
      }
      expect(await runsNext(box)).toBe(false);
      expect(await box.sh("find /etc/systemd -name 'limpet-rollback*'")).toBe("");
    },
    240_000,
  );

  test.each([
    ["does not run is undone", "broken", false],
    ["works stays", "next", true],
  ])(
    "after a power cut between the unpacking and postinst, a version that %s",
    async (_, name, stays) => {
      await using box = await readyDevice();
      await box.sh(`dpkg --unpack /root/${name}.deb`);
      expect(await box.sh("find /etc/systemd -name 'limpet-trial*'")).not.toBe("");
      await box.reboot();
      const hasEnded = async () => !(await box.sh("find /etc -name 'limpet-trial*' -o -name 'limpet-rollback*'"));
      await until("the trial to end", hasEnded, { intervalMs: 500, explain: () => box.journal("limpet*") });
      expect(await runsNext(box)).toBe(stays);
    },
    240_000,
  );

  test("a purge removes the key behind a linked state folder, and nothing of others", async () => {
    await using box = await readyDevice();
    const volume = `/my data/pods/${crypto.randomUUID()}/volume`;
    await box.sh(`dpkg --remove limpet; mv /var/lib/private/limpet '/my data'; ln -sfn '/my data' /var/lib/limpet
      mkdir -p /kept '${volume}'; touch /kept/file '/my data/precious'; mount --bind /kept '${volume}'`);
    expect((await box.run(["dpkg", "--purge", "limpet"])).stderr).toContain("still mounted");
    await box.sh(`umount '${volume}'; dpkg --purge limpet`);
    expect(await box.sh("find '/my data' /kept -mindepth 1")).toBe("/my data/precious\n/kept/file");
    expect(await box.sh("find /etc /usr/local/lib -maxdepth 2 -name 'limpet*'")).toBe("");
  }, 240_000);

  test("a purge removes running pods, and leaves a hostPath and the operator's file in limpet's folders", async () => {
    await using box = await readyDevice({ runtime: true });
    const files = ["/etc/limpet/release.pub", "/var/lib/limpet/data/sub/db"];
    await box.sh(`mkdir -p /var/lib/limpet/data/sub; touch ${files.join(" ")}`);
    const site = await Site.create(cluster, box);
    await site.run("daemon", {
      containers: [container({ volumeMounts: [{ name: "data", mountPath: "/data", subPath: "sub" }] })],
      volumes: [{ name: "data", hostPath: { path: "/var/lib/limpet/data" } }],
    });
    await box.sh("dpkg --purge limpet");
    expect((await box.containerd.tasks()).size).toBe(0);
    expect(await box.sh("find /etc/limpet /var/lib/limpet ! -type d")).toBe(files.join("\n"));
    const leftovers = "-maxdepth 2 -name kubelet -o -name 'kubepods*' -o -name removed";
    expect(await box.sh(`find /var/lib /usr/local/lib /sys/fs/cgroup/ ${leftovers}`)).toBe("");
  }, 240_000);
});
