import { describe, expect, test } from "bun:test";
import { createLog } from "../../../src/system/log.ts";

function logged({ journal = false } = {}) {
  const lines = [];
  const log = createLog({ wallMs: () => 0 }, (line) => lines.push(line), { format: "text", debug: false, journal });
  return { lines, log };
}

describe("a log line", () => {
  test("stays one line, with no terminal codes, whatever text it is given", () => {
    const { lines, log } = logged();
    log.warn("a\nb\u001b[2J", { cause: 'x"\ny=z', plain: "word", absent: undefined });
    log.debug("hidden");
    expect(lines).toEqual(['1970-01-01T00:00:00.000Z WARN  a\\nb\\u001b[2J cause="x\\"\\ny=z" plain=word\n']);
  });

  test("carries its level for the journal in place of the time", () => {
    const { lines, log } = logged({ journal: true });
    log.error("down");
    expect(lines).toEqual(["<3>down\n"]);
  });
});
