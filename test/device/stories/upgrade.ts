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
  const device = await story.device({ binaries: ["next"] });
  const { guest } = device;
  const run = async (): Promise<unknown[]> => {
    await device.untilRunning("kept");
    const { containerID, restartCount } = mainStatus(await device.pod("kept"));
    return [containerID, restartCount];
  };
  await device.setUp();
  await device.runPod("kept", { resources: { limits: { memory: "16Mi" } } });
  const first = await run();

  const expectUndone = async (command: string): Promise<void> => {
    const install = await guest.run(command);
    expect(install).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("Put back the previous config") });
    await device.untilReady();
    expect([await device.runningBinary(), await run()]).toEqual(["limpet", first]);
    expect(await guest.sh(`cat ${CONFIG}`)).toBe(RUNS_PODS.trim());
  };

  await story.step("an upgrade restarts no container", async () => {
    expect(await guest.sh("/media/next install --timeout 5m")).toContain("The node is Ready.");
    expect([await device.runningBinary(), await run()]).toEqual(["next", first]);
  });

  await story.step("going back by hand restarts none either", async () => {
    await guest.sh("/usr/local/lib/limpet/previous install --timeout 5m");
    expect([await device.runningBinary(), await run()]).toEqual(["limpet", first]);
  });

  await story.step("a mistyped runtime is undone", () =>
    expectUndone("limpet install --timeout 45s --container-runtime-endpoint unix:///run/containerd.sock"),
  );

  await story.step("a config that is cut in half costs no container", async () => {
    await device.configure(RUNS_PODS.slice(0, RUNS_PODS.length / 2));
    await guest.sh("systemctl restart limpet");
    await device.untilReady();
    expect([await device.problems(), await run()]).toEqual([["config-invalid"], first]);
  });

  await story.step("an upgrade that crashes is undone, with the last good config", async () => {
    await breakNextVersion(device);
    await device.configure(`${RUNS_PODS}oomScoreAdj: -900\n`);
    await expectUndone("/media/next install --timeout 45s");
  });

  const expectGuardUndoes = async (): Promise<void> => {
    await device.until("the change to be undone", async () => (await device.problems()).includes("change-undone"));
    await device.untilReady();
    expect(await device.runningBinary()).toBe("limpet");
  };

  await story.step("half a binary that is moved into place is undone, and costs no container", async () => {
    await guest.sh(`head -c 30M /media/next >/usr/local/bin/new; chmod 755 /usr/local/bin/new
      mv /usr/local/bin/new /usr/local/bin/limpet; systemctl restart --no-block limpet`);
    await expectGuardUndoes();
    expect(await run()).toEqual(first);
  });

  await story.step("a drop-in that systemd refuses is set aside after a power cut", async () => {
    await guest.sh(`limpet install
      printf '[Service]\\nExecStart=/usr/local/bin/limpet --v=2\\n' >/etc/systemd/system/limpet.service.d/own.conf; sync`);
    await guest.cutPower();
    await guest.boot();
    await expectGuardUndoes();
    await device.untilRunning("kept");
    await device.deletePods("kept");
  });
}
