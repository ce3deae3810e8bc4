import { describe, expect, test } from "bun:test";
import { ProblemBoard } from "../../src/problems/board.ts";
import { problem } from "../../src/problems/problem.ts";
import { createLog } from "../../src/system/log.ts";

function logged(options = {}) {
  const lines = [];
  const clock = { nowMs: 0, wallMs: () => 0, monotonicMs: () => clock.nowMs };
  const log = createLog(clock, (line) => lines.push(line), {
    format: "text",
    debug: false,
    journal: false,
    ...options,
  });
  return { lines, clock, log, board: new ProblemBoard(clock, log) };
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

describe("the problem board", () => {
  test("puts errors first, and hides a symptom behind its cause", () => {
    const { board } = logged();
    const codes = () => board.list().map(({ code }) => code);
    board.reportAll("a", [problem("http1-only", "h"), problem("connection-lost", "e"), problem("dns-failed", "c")]);
    expect(codes()).toEqual(["dns-failed", "http1-only"]);
    board.reportAll("a", [problem("connection-lost", "e")]);
    expect(codes()).toEqual(["connection-lost"]);
  });

  test("logs a problem that flaps for an hour only a few times", () => {
    const { board, lines, clock } = logged();
    for (; clock.nowMs < 3_600_000; clock.nowMs += 5000) {
      board.report("link", clock.nowMs % 10_000 ? undefined : problem("connection-refused", `try ${clock.nowMs}`));
    }
    expect(lines).toHaveLength(12);
  });

  test("logs a lasting problem every 10 minutes, though its source reported it only once", () => {
    const { board, lines, clock } = logged();
    board.report("manifest", problem("manifest-invalid", "web.yaml: it is empty"));
    for (; clock.nowMs < 3_600_000; clock.nowMs += 10_000) board.report("heartbeat", undefined);
    expect(lines).toHaveLength(6);
  });
});
