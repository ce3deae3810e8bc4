import { expect, test } from "bun:test";
import { realFiles } from "../../../../src/pods/host/files.ts";
import { realPrograms } from "../../../../src/pods/host/programs.ts";
import { sleep } from "../../../../src/system/async.ts";
import { DeviceClock, MINUTE, Time } from "../../../sim/world/time.ts";

test("a volume that takes ten minutes to measure is measured, so that its pod can be evicted", async () => {
  const time = new Time();
  const clock = new DeviceClock(time, 0);
  const { signal } = new AbortController();
  const run = (_, own) => sleep(clock, 10 * MINUTE, own).then(() => ({ exit: 0, stdout: "2\t/v\n" }));
  const files = realFiles(realPrograms({ clock, run, env: {} }, signal), clock, signal);
  const [bytes] = await Promise.all([files.usedBytes(["/v"], signal), time.run(11 * MINUTE)]);
  expect(bytes).toBe(2048);
});
