/** The pass that CI runs: the quick start, three pods and a power cut. */
import { expect } from "bun:test";
import { join } from "node:path";
import { REPOSITORY } from "../../../build/compile.ts";
import { condition, nodePath } from "../../support/api.ts";
import { BUSYBOX } from "../../support/images.ts";
import { publishClusterDns } from "../../support/joining.ts";
import { isReady } from "../../support/pods.ts";
import { must } from "../../support/process.ts";
import { CONFIG } from "../device.ts";
import { PATIENCE_MS } from "../guest.ts";
import type { Story } from "../story.ts";

export async function short(story: Story): Promise<void> {
  const device = await story.device({ cluster: { scheduler: true } });
  const { guest, cluster } = device;

  await story.step("the device is stock: 256 MiB, no swap, cgroup v2 alone, AppArmor, ext4, containerd 2", async () => {
    const facts = await guest.sh(`cat /proc/sys/vm/overcommit_memory /sys/module/apparmor/parameters/enabled
      findmnt -no FSTYPE /sys/fs/cgroup; findmnt -no FSTYPE /; grep -E '^(Mem|Swap)Total' /proc/meminfo; containerd --version`);
    expect(facts).toMatch(/^0\nY\ncgroup2\next4\nMemTotal: +2[0-5]\d{4} kB\nSwapTotal: +0 kB\ncontainerd .* v?2\./);
  });

  await story.step("the README's quick start ends with one pod calling another, and no problem", async () => {
    const readme = await Bun.file(join(REPOSITORY, "README.md")).text();
    const [, onDevice, withKubectl] = [...readme.split("## From a bare device")[1].matchAll(/```sh\n(.*?)```/gs)].map(
      ([, block]) => block,
    );
    await publishClusterDns(cluster.api);
    // The device has no registry to pull from, and is root already.
    await guest.sh(`ctr -n k8s.io images tag ${BUSYBOX} docker.io/library/${/--image=(\S+)/.exec(withKubectl)[1]}`);
    const printed = cluster.joinArgs().join(" ");
    await guest.sh(`cp /media/limpet .; sudo() { "$@"; }\n${onDevice.replace(/join 192.*sha256:HEX/, printed)}`);
    const kubectl = (await cluster.kubectlCommand([])).join(" ");
    await must(["sh", "-ec", `kubectl() { ${kubectl} "$@"; }\n${withKubectl}`], { timeoutMs: 630_000 });
    expect(
      await cluster.kubectl(["exec", "hello", "--", "cat", "/etc/resolv.conf"], { timeoutMs: PATIENCE_MS }),
    ).toContain("nameserver 10.96.0.10");
    expect(await cluster.kubectl(["logs", "caller"], { timeoutMs: PATIENCE_MS })).toMatch(/^hello$/m);
    expect(await device.problems()).toEqual([]);
    await cluster.kubectl(["delete", "pod", "hello", "caller", "--now"], { timeoutMs: PATIENCE_MS });
    expect(await guest.sh("limpet --once")).toContain("All checks passed.");
  });

  await story.step("three pods run with no pressure, confined and held to their limits", async () => {
    await device.createPod("a", { resources: { limits: { memory: "16Mi", cpu: "500m" } } });
    await device.createPod("b", { resources: { requests: { memory: "8Mi" } } });
    await device.createPod("c");
    for (const name of ["a", "b", "c"]) await device.untilPod(name, "to be Ready", isReady);
    const seen = await device.exec(
      "a",
      "cd /sys/fs/cgroup; cat memory.max memory.oom.group cpu.max /proc/1/attr/current",
    );
    expect(seen).toBe(`${16 << 20}\n1\n50000 100000\ncri-containerd.apparmor.d (enforce)`);
    expect(await device.exec("c", "cat /sys/fs/cgroup/memory.swap.max")).toBe("0");
    const node = await cluster.api.get(nodePath(guest.name));
    expect(["Memory", "Disk", "PID"].map((kind) => condition(node, `${kind}Pressure`).status)).not.toContain("True");
    expect(await device.problems()).toEqual([]);
    return (await guest.sh("grep MemAvailable /proc/meminfo")).replace(/\s+/g, " ");
  });

  await story.step("after a typo in the config and a power cut, it is Ready with its pods and says so", async () => {
    await guest.sh(`echo 'meterd: true' >>${CONFIG}; sync ${CONFIG}; echo lost >/unsynced`);
    await guest.cutPower();
    await guest.boot();
    expect(await guest.sh("cat /unsynced 2>/dev/null || true")).toBe("");
    for (const name of ["a", "b", "c"]) await device.untilRunning(name);
    await device.until("Ready", async () => (await device.status()).ready);
    expect(await device.problems()).toEqual(["config-invalid"]);
  });

  await story.step("each pod can be deleted", () => device.deletePods("a", "b", "c"));
}
