/** `limpet upgrade` on a device that an earlier version installed, with three pods and with power cuts. */
import { expect } from "bun:test";
import { version } from "../../../package.json";
import { binary } from "../../support/agent.ts";
import { mainStatus } from "../../support/pods.ts";
import {
  earlierBinary,
  fileEnding,
  makeRelease,
  OWN_PLATFORM,
  RELEASE_PUBLIC_KEY,
  WebServer,
} from "../../support/releases.ts";
import { RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";
import { underCuts } from "./power.ts";

const PODS = ["one", "two", "three"];
const HISTORY = "/usr/local/lib/limpet/upgrade/history.json";

export async function release(story: Story): Promise<void> {
  const device = await story.device({ binaries: ["earlier", "next"] });
  const { guest } = device;
  const binaries = { [OWN_PLATFORM]: { path: await binary(), previous: [await earlierBinary()] } };
  using server = await WebServer.start(await makeRelease([], { version, binaries }));
  await guest.network.publish(server.port);
  const containers = async (): Promise<unknown> => {
    for (const name of PODS) await device.untilRunning(name);
    return Promise.all(PODS.map(async (name) => mainStatus(await device.pod(name)).containerID));
  };

  await device.setUp("earlier");
  for (const name of PODS) await device.runPod(name, { resources: { limits: { memory: "16Mi" } } });
  const first = await containers();

  await story.step("a delta upgrades it, restarts no container and adds the timer", async () => {
    const from = `http://${guest.network.address}:${server.port}/limpet/`;
    await guest.sh(`printf %s '${RELEASE_PUBLIC_KEY}' >/etc/limpet/release.pub`);
    await device.configure(`${RUNS_PODS}upgrade: {from: "${from}", key: release.pub}\n`);
    await guest.sh("/media/limpet upgrade --timeout 5m");
    expect([await device.runningBinary(), await containers()]).toEqual(["limpet", first]);
    expect(server.downloads.map(({ file }) => file)).toEqual([fileEnding(server.files, ".delta")]);
    expect(await guest.sh("systemctl is-active limpet-upgrade.timer")).toBe("active");
  });

  server.files = await makeRelease([await binary()]);
  await story.step("the timer's service upgrades beside three pods, with no OOM kill and no pressure", async () => {
    await guest.sh("systemctl start limpet-upgrade.service");
    expect([await device.runningBinary(), await containers()]).toEqual(["next", first]);
    expect(await guest.sh("grep oom_kill /proc/vmstat")).toBe("oom_kill 0");
    const reasons = (await device.cluster.api.events(guest.name)).map(({ reason }) => reason);
    expect(reasons).not.toContain("EvictionThresholdMet");
  });

  await underCuts(story, device, "the timer's upgrade", {
    prepare: () => guest.sh(`/media/limpet install --timeout 5m; rm ${HISTORY}; sync`),
    perform: () => guest.sh("systemctl start limpet-upgrade.service"),
    async check(): Promise<string> {
      await device.untilReady();
      await containers();
      const ran = await device.runningBinary();
      expect(ran).toBeOneOf(["limpet", "next"]);
      expect(await guest.sh("systemctl is-active limpet-upgrade.timer")).toBe("active");
      await guest.sh("systemctl start limpet-upgrade.service");
      expect([await device.runningBinary(), await device.problems()]).toEqual(["next", []]);
      return ran === "next" ? "the new version ran" : "the old version ran, and the next check upgraded";
    },
  });
  await device.deletePods(...PODS);
}
