/** A board with no battery and no NTP. */
import { expect } from "bun:test";
import { RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";

const IN_1970 = new Date("1970-01-02");
const YEARS_AHEAD = new Date(`${new Date().getUTCFullYear() + 12}-06-01`);

/** What an NTP client does once it has the time: adjtimex with ADJ_MAXERROR and ADJ_STATUS, both set to 0. */
const MARK_SYNCHRONISED = `const timex = Buffer.alloc(208); timex[0] = 0x14;
  require("bun:ffi").dlopen("libc.so.6", { adjtimex: { args: ["ptr"] } }).symbols.adjtimex(timex)`;

export async function clock(story: Story): Promise<void> {
  const device = await story.device({ date: IN_1970, binaries: ["bun"] });
  const { guest } = device;
  const aheadSeconds = async (): Promise<number> => Number(await guest.sh("date +%s")) - Date.now() / 1000;
  const rebootAt = async (date: Date): Promise<void> => {
    await guest.sh("sync");
    await guest.cutPower();
    await guest.boot({ date });
    await device.untilReady();
  };
  const expectWarning = async (): Promise<void> =>
    expect((await device.status()).problems).toMatchObject([{ code: "clock-wrong", severity: "warning" }]);
  const untilSet = async (): Promise<void> => {
    await device.until("the clock to be set", async () => Math.abs(await aheadSeconds()) < 10);
    await device.until("no problem", async () => (await device.problems()).length === 0);
  };

  await story.step("in 1970 it joins, is Ready without privileges, warns, and leaves the clock alone", async () => {
    await device.setUp("limpet", "# Defaults.\n");
    await expectWarning();
    expect(await guest.sh("date +%Y")).toBe("1970");
  });

  await story.step("with setClock, the unprivileged service sets it", async () => {
    await device.configure("setClock: true\n");
    await guest.sh("limpet install");
    await untilSet();
  });

  await story.step("years ahead it joins again, is Ready and runs a pod", async () => {
    await guest.sh("limpet uninstall --purge");
    await device.cluster.api.delete(`/api/v1/nodes/${guest.name}`);
    await guest.sh(`date -s @${Math.floor(YEARS_AHEAD.getTime() / 1000)}`);
    await device.setUp();
    await device.runPod("timely");
    await expectWarning();
  });

  await story.step("once the kernel calls that clock synchronised, the server's certificate is refused", async () => {
    await guest.sh(`/media/bun -e '${MARK_SYNCHRONISED}'; systemctl restart limpet`);
    const status = await device.until("an error", async () => {
      const now = await device.status();
      return now.problems[0]?.severity === "error" && now;
    });
    expect(status).toMatchObject({
      ready: false,
      problems: expect.arrayContaining([expect.objectContaining({ code: "clock-wrong" })]),
    });
  });

  for (const [when, date] of Object.entries({ "in 1970": IN_1970, "years ahead": YEARS_AHEAD })) {
    await story.step(`booted ${when}, it is Ready with its pod`, async () => {
      await rebootAt(date);
      await device.untilRunning("timely");
      await expectWarning();
      expect(await guest.sh("date +%Y")).toBe(String(date.getUTCFullYear()));
    });
  }

  await story.step("with setClock, the pod has the right time after a boot in 1970", async () => {
    await device.configure(`${RUNS_PODS}setClock: true\n`);
    await guest.sh("limpet install");
    await untilSet();
    await rebootAt(IN_1970);
    await untilSet();
    await device.untilRunning("timely");
    expect(Math.abs(Number(await device.exec("timely", "date +%s")) - Date.now() / 1000)).toBeLessThan(60);
    await device.deletePods("timely");
  });
}
