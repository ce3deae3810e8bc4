/** The arm64 release, on a Cortex-A53. */
import { expect } from "bun:test";
import { nodePath } from "../../support/api.ts";
import { RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";

const IDLE_TARGET_MIB = 7;
const SETTLE_MS = 75_000;

export async function arm64(story: Story): Promise<void> {
  const device = await story.device({ architecture: "arm64" });
  const { guest, cluster } = device;

  await story.step("install and join end Ready", async () => {
    await guest.sh(`/media/limpet install; ${device.joinCommand}`);
    expect((await device.untilReady()).status.nodeInfo.architecture).toBe("arm64");
  });

  await story.step(`idle, its private memory is at most ${IDLE_TARGET_MIB} MiB`, async () => {
    await Bun.sleep(SETTLE_MS);
    const samples: number[] = [];
    for (; samples.length < 11; await Bun.sleep(6000)) samples.push(await device.memoryMib("RssAnon"));
    const median = samples.sort((a, b) => a - b)[5] ?? Number.NaN;
    expect(median).toBeLessThanOrEqual(IDLE_TARGET_MIB);
    return `${median.toFixed(1)} MiB`;
  });

  await story.step("with a runtime, a pod runs and can be deleted", async () => {
    await device.configure(RUNS_PODS);
    await guest.sh("limpet install");
    await cluster.api.patch(nodePath(guest.name), { spec: { taints: null } });
    await device.untilReady();
    await device.runPod("one", { resources: { limits: { memory: "16Mi" } } });
    expect(await device.exec("one", "uname -m")).toBe("aarch64");
    await device.deletePods("one");
    expect(await device.problems()).toEqual([]);
  });
}
