/** A device that lacks something. */
import { expect } from "bun:test";
import { mainStatus } from "../../support/pods.ts";
import type { Story } from "../story.ts";

export async function host(story: Story): Promise<void> {
  const device = await story.device({ kernelArguments: "cgroup_disable=memory apparmor=0" });
  const { guest } = device;
  await device.setUp();

  await story.step("without the memory cgroup, the agent and --once name the kernel argument", async () => {
    const remedy = expect.stringContaining("cgroup_enable=memory");
    expect((await device.status()).problems).toMatchObject([{ code: "cgroup-missing", remedy }]);
    expect(await guest.run("limpet --once")).toMatchObject({ exitCode: 1, stdout: remedy });
  });

  await story.step("a pod with no memory limit runs, and one with a limit says why it waits", async () => {
    await device.runPod("plain", { resources: { limits: { cpu: "500m" } } });
    await device.createPod("limited", { resources: { limits: { memory: "16Mi" } } });
    await device.untilPod("limited", "to wait", (pod) =>
      /memory cgroup is off/.test(mainStatus(pod).state.waiting.message),
    );
  });

  await story.step("without AppArmor, a pod that asks for a profile is rejected", async () => {
    await device.createPod("confined", { securityContext: { appArmorProfile: { type: "RuntimeDefault" } } });
    await device.untilPod("confined", "to be rejected", ({ status }) => status.reason === "AppArmor");
  });

  await story.step("after a boot with the cgroup, both pods run", async () => {
    await guest.sh("sync");
    await guest.cutPower();
    await guest.boot();
    await device.untilReady();
    for (const name of ["plain", "limited"]) await device.untilRunning(name);
    expect(await device.problems()).toEqual([]);
  });

  await story.step("a read-only state folder is called read-only", async () => {
    const folder = "/var/lib/limpet/checkpoint";
    await guest.sh(`mount --bind -o ro ${folder} ${folder}`);
    await device.createPod("unstored");
    const problem = await device.until("a problem", async () => (await device.status()).problems[0]);
    expect(problem).toMatchObject({ code: "checkpoint-unwritable", remedy: expect.stringContaining("read-only") });
    await guest.sh(`umount ${folder}`);
    await device.untilRunning("unstored");
    await device.until("no problem", async () => (await device.problems()).length === 0);
  });
}
