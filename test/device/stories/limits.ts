import { expect } from "bun:test";
import { parseQuantity } from "../../../src/values/quantity.ts";
import { condition, nodePath } from "../../support/api.ts";
import { isReady, mainStatus, staying } from "../../support/pods.ts";
import { RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";

/** A container that holds that much memory in a file, which no reclaim can take. */
const holding = (mebibytes: number): { command: string[] } => ({
  command: staying(`dd if=/dev/zero of=/dev/shm/held bs=1M count=${mebibytes}`),
});

export async function limits(story: Story): Promise<void> {
  const device = await story.device();
  const { guest, cluster } = device;
  const agentPid = (): Promise<string> => guest.sh("systemctl show --value -p MainPID limpet");
  const untilPressure = (): Promise<unknown> =>
    device.until("MemoryPressure", async () => {
      return condition(await cluster.api.get(nodePath(guest.name)), "MemoryPressure").status === "True";
    });
  await device.setUp();
  await device.runPod("bystander", { resources: { requests: { memory: "8Mi" } } });
  const pid = await agentPid();

  await story.step("a container over its memory limit is killed whole, as OOMKilled", async () => {
    const main = { command: staying("sleep 5; tail /dev/zero &"), resources: { limits: { memory: "16Mi" } } };
    await device.createPod("greedy", main, { restartPolicy: "Never" });
    const pod = await device.untilPod("greedy", "to fail", ({ status }) => status.phase === "Failed");
    expect(mainStatus(pod).state.terminated).toMatchObject({ reason: "OOMKilled", exitCode: 137 });
    await device.deletePods("greedy");
  });

  await story.step("a container over its CPU limit is throttled", async () => {
    await device.runPod("busy", { command: staying("while :; do :; done &"), resources: { limits: { cpu: "200m" } } });
    expect(await device.exec("busy", "grep nr_throttled /sys/fs/cgroup/cpu.stat")).toMatch(/ [1-9]/);
    await device.deletePods("busy");
  });

  await story.step(
    "a container with no limit that takes all memory costs no other pod, and not the agent",
    async () => {
      await device.createPod("runaway", { command: ["tail", "/dev/zero"] }, { restartPolicy: "Never" });
      const pod = await device.untilPod("runaway", "to fail", ({ status }) => status.phase === "Failed");
      await device.deletePods("runaway");
      expect([await agentPid(), mainStatus(await device.pod("bystander")).restartCount]).toEqual([pid, 0]);
      return pod.status.reason ?? mainStatus(pod).state.terminated.reason;
    },
  );

  await story.step("under the default threshold, a pod that fills memory with files is evicted", async () => {
    await guest.sh("systemctl restart limpet");
    await device.untilReady();
    const before = await agentPid();
    // The kernel kills its writer at the limit of all pods, which frees nothing.
    const main = {
      command: ["sh", "-c", "cat /dev/zero >/held/file"],
      volumeMounts: [{ name: "held", mountPath: "/held" }],
    };
    await device.createPod("hog", main, { volumes: [{ name: "held", emptyDir: { medium: "Memory" } }] });
    const pod = await device.untilPod("hog", "to be evicted", ({ status }) => status.reason === "Evicted");
    await untilPressure();
    await device.deletePods("hog");
    await device.untilPod("bystander", "to be Ready", isReady);
    expect(await agentPid()).toBe(before);
    return pod.status.message;
  });

  await story.step("with memory reserved, a pod is evicted while the device still has room", async () => {
    await device.configure(`${RUNS_PODS}systemReserved: {memory: 130Mi}\n`);
    await guest.sh("systemctl restart limpet");
    const node = await device.until("no pressure, and less to allocate", async () => {
      const found = await cluster.api.get(nodePath(guest.name));
      const allocatableMib = parseQuantity(found.status.allocatable.memory) / 2 ** 20;
      return condition(found, "MemoryPressure").status === "False" && allocatableMib < 100 && { allocatableMib };
    });
    await device.createPod("large", holding(Math.ceil(node.allocatableMib) + 2));
    await device.untilPod("large", "to be evicted", ({ status }) => status.reason === "Evicted");
    await untilPressure();
    await device.deletePods("large", "bystander");
  });
}
