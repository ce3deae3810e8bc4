import { describe, expect, test } from "bun:test";
import { ProblemBoard } from "../../../src/problems/board.ts";
import { problem } from "../../../src/problems/problem.ts";
import { createLog } from "../../../src/system/log.ts";

function logged() {
  const lines = [];
  const clock = { nowMs: 0, wallMs: () => 0, monotonicMs: () => clock.nowMs };
  const log = createLog(clock, (line) => lines.push(line), {
    format: "text",
    debug: false,
    journal: false,
  });
  return { lines, clock, board: new ProblemBoard(clock, log) };
}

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
