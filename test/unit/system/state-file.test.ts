import { expect, test } from "bun:test";
import { join } from "node:path";
import * as v from "valibot";
import { realDisk } from "../../../src/system/disk.ts";
import { StateFile } from "../../../src/system/state-file.ts";
import { tempDir } from "../../support/cleanup.ts";

const schema = v.object({ version: v.literal(1), count: v.number() });
const stateFile = (disk = realDisk()) => new StateFile(disk, join(tempDir("state"), "folder/state.json"), schema);

test("of writes that overlap, the last call's stands, though an earlier one failed", async () => {
  const disk = realDisk();
  let creations = 0;
  const create = async (...args) => {
    if (++creations === 1) throw new Error("the disk is full");
    if (creations === 2) await Bun.sleep(20);
    return disk.create(...args);
  };
  const file = stateFile({ ...disk, create });
  const results = await Promise.allSettled([1, 2, 3].map((count) => file.write({ version: 1, count })));
  expect(results.map(({ status }) => status)).toEqual(["rejected", "fulfilled", "fulfilled"]);
  expect(await file.read()).toEqual({ version: 1, count: 3 });
});

test.each(['{"version": 1, "count": "hunter2"}', '{"hunter2', '{"version": 2, "count": 1}'])(
  "a file that holds %s is damaged, not absent, and its content is not repeated",
  async (text) => {
    const file = stateFile();
    expect(await file.read()).toBeUndefined();
    await Bun.write(file.path, text);
    expect(await file.read().catch(String)).toBe("Error: it is damaged, or from a later version of limpet");
  },
);
