import { expect } from "bun:test";
import { mainStatus } from "../../support/pods.ts";
import { NEXT_VERSION } from "../../support/releases.ts";
import { CONFIG, type Device, RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";

/** Makes the next version, and no other, exit at its start. */
export async function breakNextVersion({ guest }: Device): Promise<void> {
  await guest.sh(`echo '! limpet --version | grep -qF ${NEXT_VERSION} || exit 1; exec limpet' >/etc/launch
    printf '[Service]\\nExecStart=\\nExecStart=/bin/sh /etc/launch\\n' >/etc/systemd/system/limpet.service.d/broken.conf
    sync`);
}

export async function upgrade(story: Story): Promise<void> {
  const device = await story.device({ binaries: ["released", "next"] });
  const { guest } = device;
  const run = async (): Promise<unknown[]> => {
    await device.untilRunning("kept");
    const { containerID, restartCount } = mainStatus(await device.pod("kept"));
    return [containerID, restartCount];
  };
  // Version 0.1.0 starts on 256 MiB only this way, and takes half of it for its eviction threshold.
  await guest.sh("echo 1 >/proc/sys/vm/overcommit_memory");
  const oldConfig = `${RUNS_PODS}evictionHard: {memory.available: 10Mi}\n`;
  await device.setUp("released", oldConfig);
  await device.runPod("kept", { resources: { limits: { memory: "16Mi" } } });
  const first = await run();

  const expectUndone = async (binary: string): Promise<void> => {
    await device.configure(`${oldConfig}oomScoreAdj: -900\n`);
    const install = await guest.run("/media/next install --timeout 45s");
    expect(install).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("Put back the previous config") });
    await device.untilReady();
    expect([await device.runningBinary(), await run()]).toEqual([binary, first]);
    expect(await guest.sh(`cat ${CONFIG}`)).not.toContain("oomScoreAdj");
  };

  await story.step("an upgrade of 0.1.0 that crashes is undone, with the new key in its config", async () => {
    await breakNextVersion(device);
    await expectUndone("released");
  });

  await story.step("an upgrade of 0.1.0 restarts no container", async () => {
    expect(await guest.sh("/media/limpet install --timeout 5m")).toContain("The node is Ready.");
    expect([await device.runningBinary(), await run()]).toEqual(["limpet", first]);
  });

  await story.step("going back by hand restarts none either", async () => {
    await guest.sh("/usr/local/lib/limpet/previous install --timeout 5m");
    expect([await device.runningBinary(), await run()]).toEqual(["released", first]);
  });

  await story.step("an upgrade of this version that crashes is undone, with its last good config", async () => {
    await guest.sh("/media/limpet install --timeout 5m; echo 0 >/proc/sys/vm/overcommit_memory");
    await expectUndone("limpet");
    await device.deletePods("kept");
  });
}
