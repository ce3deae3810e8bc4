import { describe, expect, test } from "bun:test";
import { appendFile, rename, rm, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import * as fc from "fast-check";
import { readLog } from "../../../src/server/logs/reader.ts";
import { Decoder } from "../../../src/server/logs/records.ts";
import { realClock } from "../../../src/system/clock.ts";
import { tempDir } from "../../support/cleanup.ts";
import { until } from "../../support/wait.ts";

const START_MS = Date.parse("2030-01-01T00:00:00Z");
const timeOf = (second) => new Date(START_MS + second * 1000).toISOString();
const record = (text, tag = "F", second = 0) => `${timeOf(second)} stdout ${tag} ${text}\n`;
const rotated = (live, index) => `${live}.20300101-${String(index).padStart(6, "0")}`;
const newLog = () => join(tempDir("logs"), "0.log");
const open = (live, query = {}) => readLog(live, query, realClock(), new AbortController().signal);
const read = async (live, query = {}) => (await Array.fromAsync(open(live, query))).join("");

function follow(live, query = {}) {
  const follower = { text: "", running: true, done: Promise.resolve() };
  follower.done = (async () => {
    for await (const text of open(live, { ...query, followWhile: () => follower.running })) follower.text += text;
  })();
  return follower;
}

describe("a container's log", () => {
  const Fragment = fc.oneof(
    fc.string({ unit: fc.constantFrom("a", " ", "\r", "\xff", "\0", "F"), maxLength: 5 }),
    fc.integer({ min: 65_400, max: 65_560 }).map((length) => "y".repeat(length)),
  );
  const Lines = fc.array(fc.array(Fragment, { minLength: 1, maxLength: 3 }), { maxLength: 8 });
  const maybe = (min, max) => fc.option(fc.integer({ min, max }), { nil: undefined });

  test("reads the same however its lines are split and its files rotated, with any options", async () => {
    const Query = fc.record({
      tailLines: maybe(0, 9),
      limitBytes: maybe(1, 200_000),
      since: maybe(0, 8),
      timestamps: fc.boolean(),
    });
    const property = fc.asyncProperty(
      Lines,
      fc.array(fc.nat(24), { maxLength: 4 }),
      fc.boolean(),
      Query,
      async (lines, cuts, unfinished, query) => {
        const isWhole = (line) => !(unfinished && line === lines.length - 1);
        // Later fragments are stamped later, and must not bring back a line that began too early.
        const records = lines.flatMap((fragments, line) =>
          fragments.map((text, at) =>
            record(text, at === fragments.length - 1 && isWhole(line) ? "F" : "P", line + at),
          ),
        );
        const live = newLog();
        const edges = [0, ...cuts.sort((a, b) => a - b)];
        for (const [at, from] of edges.entries()) {
          await writeFile(
            at === cuts.length ? live : rotated(live, at),
            records.slice(from, edges[at + 1]).join(""),
            "latin1",
          );
        }
        const stamp = (line) => (query.timestamps ? timeOf(line).replace("Z", "000000Z ") : "");
        const expected = lines
          .map((fragments, line) =>
            line < (query.since ?? 0) ? "" : `${stamp(line)}${fragments.join("")}${isWhole(line) ? "\n" : ""}`,
          )
          .slice(Math.max(0, lines.length - (query.tailLines ?? lines.length)))
          .join("");
        const sinceMs = query.since === undefined ? undefined : START_MS + query.since * 1000;
        return (await read(live, { ...query, sinceMs })) === expected.slice(0, query.limitBytes);
      },
    );
    await fc.assert(property, { seed: 7, numRuns: 300 });
  });

  test("decodes the same wherever a read ends", () => {
    const text = `${record("one ", "P")}${"\0".repeat(200)}\n${record("two")}2030-01-01T02:00:00+02:00 stderr F:x \n`;
    for (let cut = 0; cut <= text.length; cut++) {
      const decoder = new Decoder({ sinceMs: START_MS, timestamps: true });
      expect(decoder.decode(text.slice(0, cut)) + decoder.decode(text.slice(cut))).toBe(
        "2030-01-01T00:00:00.000000000Z one two\n2030-01-01T02:00:00.000000000+02:00 \n",
      );
    }
  });

  test("skips damage, and does not join a torn record to the next file", async () => {
    const live = newLog();
    await writeFile(rotated(live, 1), `${record("a")}junk\n${record("torn").trimEnd()}`);
    await writeFile(live, `${record("b")}\0\0\0\n`);
    expect(await read(live)).toBe("a\ntorn\nb\n");
    expect(await read(live, { tailLines: 2 })).toBe("torn\nb\n");
  });

  test("comes in bounded pieces, even from one enormous record", async () => {
    const live = newLog();
    await writeFile(live, record("z".repeat(5 << 20)));
    const lengths = (await Array.fromAsync(open(live))).map(({ length }) => length);
    expect(Math.max(...lengths)).toBeLessThanOrEqual(64 << 10);
    expect(lengths.reduce((sum, length) => sum + length)).toBe((5 << 20) + 1);
  });

  test("is followed through rotations that race with the reader, losing and repeating nothing", async () => {
    const live = newLog();
    const follower = follow(live);
    let expected = "";
    for (let round = 0; round < 60; round++) {
      await appendFile(live, record(`${round} `, "P"));
      await rename(live, rotated(live, round));
      await writeFile(live, "");
      if (round % 10 === 0) await Bun.sleep(60);
      // The runtime goes on writing to the old file for a moment after it has made the new one.
      await appendFile(rotated(live, round), record("late"));
      expected += `${round} late\n`;
    }
    await appendFile(live, record("end"));
    follower.running = false;
    await follower.done;
    expect(follower.text).toBe(`${expected}end\n`);
  });

  test("goes on with the oldest file that is left when a slow reader's are removed", async () => {
    const live = newLog();
    for (const index of [1, 2, 3]) await writeFile(rotated(live, index), record(index));
    await writeFile(live, record("live"));
    const reader = open(live);
    expect((await reader.next()).value).toBe("1\n");
    for (const index of [1, 2]) await rm(rotated(live, index));
    expect((await Array.fromAsync(reader)).join("")).toBe("3\nlive\n");
  });

  test("ends, when not followed, with the file that was live at the start", async () => {
    const live = newLog();
    await writeFile(rotated(live, 1), record("old"));
    await writeFile(live, record("then live"));
    const reader = open(live);
    await reader.next();
    await rename(live, rotated(live, 2));
    await writeFile(live, record("newer"));
    expect((await Array.fromAsync(reader)).join("")).toBe("then live\n");
  });

  test("is followed from its tail, and after somebody empties it", async () => {
    const live = newLog();
    await writeFile(live, record("one") + record("two"));
    const follower = follow(live, { tailLines: 1 });
    await until("the tail", () => follower.text === "two\n");
    await writeFile(live, record("three"));
    await until("the new content", () => follower.text.endsWith("three\n"));
    follower.running = false;
    await follower.done;
    expect(follower.text).toBe("two\nthree\n");
  });

  test("is never another run's file, nor one that a link points to", async () => {
    const live = newLog();
    const other = live.replace("0.log", "10.log");
    for (const path of [other, rotated(other, 1), `${live}.tmp`]) await writeFile(path, record("not ours"));
    expect(await read(live)).toBe("");
    await symlink(other, live);
    await expect(read(live)).rejects.toThrow("ELOOP");
  });
});
