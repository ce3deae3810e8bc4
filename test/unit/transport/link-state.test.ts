import { expect, test } from "bun:test";
import { initialState, isWorthReplacing, next } from "../../../src/transport/link-state.ts";

const config = { name: "config" };
const session = { config, openedMs: 0 };
const NOW = { nowMs: 100_000, random: 0, maxRedialMs: 7000, metered: false };

const PHASES = {
  idle: { is: "idle" },
  waiting: { is: "waiting", untilMs: 105_000, earliestMs: 101_000, config },
  dialing: { is: "dialing" },
  up: { is: "up", session },
  suspect: { is: "replacing", session, cause: "unresponsive" },
  rotating: { is: "replacing", session, cause: "credential-changed" },
};
const failed = (how) => ({ type: "dial-failed", config, startedMs: NOW.nowMs, how, error: "why" });
const closed = { type: "ended", how: "closed", wasRejected: false };
const silent = { type: "exchanged", wasSilent: true };

const after = (state, events, now = NOW) => events.reduce((each, event) => next(each, event, now), state);
const inPhase = (name) => ({ ...initialState(), phase: PHASES[name] });
const nameOf = ({ phase }) =>
  phase.is === "replacing" ? (phase.cause === "credential-changed" ? "rotating" : "suspect") : phase.is;
const pauseOf = ({ phase }) => phase.untilMs - NOW.nowMs;

// From: idle, waiting, dialing, up, suspect, rotating.
test.each([
  ["a dial", [{ type: "dial" }], "dialing dialing dialing rotating rotating rotating"],
  ["a new connection", [{ type: "connected", session }], "up up up up up up"],
  ["a failed dial", [failed("cheap")], "idle waiting waiting up suspect waiting"],
  ["the connection's end", [closed], "idle waiting dialing waiting waiting dialing"],
  ["a possible cure", [{ type: "redial-now" }], "idle idle dialing up suspect rotating"],
  ["a due heartbeat", [{ type: "heartbeat-due" }], "idle waiting dialing up suspect rotating"],
  ["a suspicion", [{ type: "suspected", cause: "unresponsive" }], "idle waiting dialing suspect suspect rotating"],
  ["the end of a trial", [{ type: "cleared" }], "idle waiting dialing up up rotating"],
  ["one silent heartbeat", [silent], "idle waiting dialing up suspect rotating"],
  ["two silent heartbeats", [silent, silent], "idle waiting dialing idle idle dialing"],
  [
    "two with an answer between",
    [silent, { ...silent, wasSilent: false }, silent],
    "idle waiting dialing up suspect rotating",
  ],
])("%s leads from each phase to the next", (_, events, expected) => {
  expect(Object.keys(PHASES).map((name) => nameOf(after(inPhase(name), events)))).toEqual(expected.split(" "));
});

test.each([
  ["cheap", false, [250, 500, 1000], 7000],
  ["costly", false, [1000, 2000, 4000], 60_000],
  ["costly", true, [1000, 2000, 4000], 600_000],
])("%s failures, metered %p, back off from %j to %d ms", (how, metered, first, last) => {
  let state = initialState();
  const pauses = Array.from({ length: 2000 }, () => {
    state = after(state, [{ type: "dial" }, failed(how)], { ...NOW, random: 1, metered });
    return pauseOf(state);
  });
  expect([pauses.slice(0, 3), pauses.at(-1)]).toEqual([first, last]);
});

test.each([
  ["steady", 0, 125],
  ["short", NOW.nowMs - 9000, 3500],
])("the back-off after a %s connection", (_, openedMs, pauseMs) => {
  const phase = { is: "up", session: { ...session, openedMs } };
  expect(pauseOf(after({ ...initialState(), phase, failedDials: { cheap: 9, costly: 0 } }, [closed]))).toBe(pauseMs);
});

test("a due heartbeat skips the wait that spreads a fleet, and not the back-off", () => {
  const now = { ...NOW, random: 1 };
  const waiting = after(inPhase("up"), [closed], now);
  expect([pauseOf(waiting), pauseOf(after(waiting, [{ type: "heartbeat-due" }], now))]).toEqual([7250, 250]);
});

test.each([
  [1, 1000, false],
  [2, 1000, true],
  [5, 1000, true],
  [6, 59_000, false],
  [6, 60_000, true],
])(
  "after %d failed heartbeats, and %d ms since the last forced dial, a new connection is tried: %p",
  (count, sinceMs, is) => {
    const events = [
      { type: "suspected", cause: "renewals-failing" },
      ...Array(count).fill({ type: "heartbeat", failed: true }),
    ];
    expect(isWorthReplacing(after(inPhase("up"), events), NOW.nowMs + sinceMs)).toBe(is);
  },
);
