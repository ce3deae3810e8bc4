import { isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { checked } from "../config/config-error.ts";
import { duration } from "../config/kinds.ts";
import { healthAddressOf } from "../config/running-agent.ts";
import { SETTING_FLAGS } from "../config/settings.ts";
import { LocalAgent } from "../health/local-agent.ts";
import { awaited } from "../health/status-report.ts";
import { sleep } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import { messageOf, oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatDuration } from "../values/duration.ts";

export const HELP = `Usage: limpet wait [--ready] [--timeout DURATION]

Returns as soon as the agent on this device is healthy. If the time runs out, it says why and exits with 1.

  --ready             Wait until the node is Ready too
  --timeout DURATION  How long to wait (155s; 30m for a healthy agent to be Ready)
`;

const HEALTHY_TIMEOUT_MS = 155_000;
const READY_TIMEOUT_MS = 1_800_000;
const REQUEST_MS = 3000;
/** An agent that has just started or been joined passes through problems that it mends itself. Their remedies mislead. */
const SETTLE_MS = 5000;

type Goal = "healthy" | "Ready";

const LIKELY_CAUSES: Record<Goal, string[]> = {
  healthy: [
    "the agent is not running",
    "it exits on a mistake in its configuration",
    "it serves health on another address or port (--healthz-bind-address, --healthz-port)",
  ],
  Ready: [
    "the device has not joined, or its certificate request awaits approval",
    "the API server cannot be reached from here",
    "the clock is wrong",
    "the container runtime is not ready",
  ],
};

/** The first goal that is not met, and why not. */
async function unmet(
  agent: LocalAgent,
  ready: boolean,
  timeoutMs: () => number,
): Promise<{ goal: Goal; why: string; problem?: { code: string; meanwhile: string } } | undefined> {
  const routes: [Goal, string][] = [
    ["healthy", "/healthz"],
    ["healthy", "/healthz/syncloop"],
  ];
  for (const [goal, route] of ready ? [...routes, ["Ready", "/readyz"] as const] : routes) {
    try {
      if (await agent.passes(route, timeoutMs())) continue;
      const report = (await agent.status(timeoutMs()).catch(() => undefined))?.report;
      const first = report?.problems[0];
      const state = report && goal === "Ready" ? awaited(report) : `${route} does not answer ok`;
      if (!first) return { goal, why: state };
      const why = `${first.code}: ${first.message}. ${first.remedy}`;
      return { goal, why, problem: { code: first.code, meanwhile: state } };
    } catch (error) {
      return { goal: "healthy", why: messageOf(error) };
    }
  }
  return undefined;
}

function advice(goal: Goal, why: string, waitedMs: number): string {
  return [
    `limpet: the agent is not ${goal} after ${formatDuration(waitedMs)}: ${oneLine(why)}`,
    "",
    "Likely causes:",
    ...LIKELY_CAUSES[goal].map((cause) => `  - ${cause}`),
    "",
    "To find out:",
    "  systemctl status limpet",
    "  journalctl -u limpet -n 50 --no-pager",
    "  sudo limpet --once",
    "",
  ].join("\n");
}

/** `limpet wait`: returns as soon as the local agent is healthy, or Ready. */
export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { ...SETTING_FLAGS, ready: "switch", timeout: "value" });
  refusePositionals(args);
  const ready = isOn(args, "ready");
  const given = lastUse(args, "timeout");
  const timeoutMs = given === undefined ? undefined : checked("--timeout", duration(0, 365 * 86_400_000).schema, given);
  const agent = new LocalAgent(await healthAddressOf(args, system));
  const { clock } = system;
  const startedMs = clock.monotonicMs();
  const backoff = new Backoff(system.random, 40, 500);
  const forever = new AbortController().signal;
  let endMs = startedMs + (timeoutMs ?? HEALTHY_TIMEOUT_MS);
  let shown = "";
  let seen: { code: string | undefined; sinceMs: number } = { code: undefined, sinceMs: startedMs };
  for (;;) {
    const pending = await unmet(agent, ready, () => Math.max(250, Math.min(REQUEST_MS, endMs - clock.monotonicMs())));
    const nowMs = clock.monotonicMs();
    if (!pending) {
      system.stdout(`The agent is ${ready ? "Ready" : "healthy"} after ${formatDuration(nowMs - startedMs)}.\n`);
      return 0;
    }
    // A healthy agent gets the longer wait for Ready. If it stops being healthy, the short wait starts again.
    if (pending.goal === "Ready" && timeoutMs === undefined)
      endMs = Math.min(startedMs + READY_TIMEOUT_MS, nowMs + HEALTHY_TIMEOUT_MS);
    if (nowMs >= endMs) {
      system.stderr(advice(pending.goal, pending.why, nowMs - startedMs));
      return 1;
    }
    const { problem } = pending;
    if (problem?.code !== seen.code) seen = { code: problem?.code, sinceMs: nowMs };
    const isSettled = nowMs - seen.sinceMs >= SETTLE_MS;
    const why = problem && !isSettled ? problem.meanwhile : pending.why;
    // A problem's message may change with each look, so only a new code is printed.
    const state = `${pending.goal} ${problem && isSettled ? problem.code : why}`;
    const limitMs = timeoutMs ?? (pending.goal === "Ready" ? READY_TIMEOUT_MS : HEALTHY_TIMEOUT_MS);
    if (state !== shown)
      system.stdout(`Waiting up to ${formatDuration(limitMs)} for the agent to be ${pending.goal}: ${oneLine(why)}\n`);
    shown = state;
    await sleep(clock, Math.min(backoff.nextMs(), endMs - nowMs), forever);
  }
}
