/** The present root cause as a condition of the Node, so that a fleet's trouble shows in kubectl. */
import type { Condition } from "../kube/objects.ts";
import type { Code } from "../problems/catalogue.ts";
import { describeWithCode, type Problem } from "../problems/problem.ts";
import { TokenBucket } from "../system/backoff.ts";
import { formatTime } from "../values/time.ts";

const PROBLEM_CONDITION = "LimpetProblem";

/** limpet copes with these, or they were chosen. They may stand for ever, and would hide whatever came next. */
const ADVICE: ReadonlySet<Code> = new Set([
  "clock-wrong",
  "clock-skew",
  "server-throttling",
  "http1-only",
  "not-a-node",
  "tls-unverified",
  "exec-plugin-disabled",
  "setting-not-honoured",
  "kernel-tunables-differ",
  "node-ip-not-found",
  "cluster-domain-assumed",
]);
/** A problem is shown once it has lasted this long, and until it has been gone this long. */
const STEADY_MS = 15_000;
/** A new agent needs this long to find again what the last one had found. */
const START_MS = 60_000;
const BURST = 5;
const MAX_MESSAGE_LENGTH = 1024;

/** The figures in a message, such as a clock's error, may change at every look. */
function gistOf(message = ""): string {
  return message.replace(/\d[\w.:]*/g, "");
}

function messageOf(shown: Problem): string {
  return describeWithCode({ ...shown, message: shown.message.slice(0, MAX_MESSAGE_LENGTH).toWellFormed() });
}

/** Decides which problem the Node shows. */
export class ShownProblem {
  /** Null for none. Undefined until it is known, and the Node then keeps what it has. */
  current: Problem | null | undefined;
  #sinceMs = new Map<Code, number>();
  #keepUntilMs: number | undefined;
  readonly #changes: TokenBucket;

  /** After a burst, it changes once in each `refillMs`. */
  constructor(refillMs: number) {
    this.#changes = new TokenBucket(BURST, refillMs);
  }

  /**
   * To be called after each heartbeat that succeeds, and only then. What cuts the device off is thus never written: it
   * would be over before the cluster could read it. `afterFailures` says that heartbeats failed since the last call.
   */
  update(problems: Problem[], afterFailures: boolean, nowMs: number): void {
    const { current } = this;
    const listed = problems.filter(({ code }) => !ADVICE.has(code));
    if (afterFailures) this.#sinceMs.clear();
    this.#sinceMs = new Map(listed.map(({ code }) => [code, this.#sinceMs.get(code) ?? nowMs]));
    this.#keepUntilMs ??= nowMs + START_MS;
    const rank = listed.findIndex(({ code }) => code === current?.code);
    if (rank >= 0) this.#keepUntilMs = nowMs + STEADY_MS;
    const next = listed.find(({ code }) => nowMs - (this.#sinceMs.get(code) ?? nowMs) >= STEADY_MS) ?? null;
    const takesOver = next && (!current || listed.indexOf(next) <= rank);
    if (!takesOver && nowMs < this.#keepUntilMs) return;
    const isSame = next?.code === current?.code && gistOf(next?.message) === gistOf(current?.message);
    // A first problem never waits, so one that comes and goes ends up shown rather than hidden.
    if (isSame || !current || this.#changes.take(nowMs)) this.current = next;
  }
}

/**
 * The entry for a strategic merge patch of the conditions, if one is needed. With no problem there is no condition, so
 * a healthy Node is no larger for it. New figures alone are no change: they go with the next report.
 */
export function problemConditionPatch(
  shown: Problem | null | undefined,
  held: Condition[] | undefined,
  nowMs: number,
): { entry: object; isChange: boolean } | undefined {
  const type = PROBLEM_CONDITION;
  const old = held?.find((condition) => condition.type === type);
  if (!shown) return shown === null && old ? { entry: { type, $patch: "delete" }, isChange: true } : undefined;
  const reason = shown.code.replace(/(?:^|-)(.)/g, (_, letter: string) => letter.toUpperCase());
  const message = messageOf(shown);
  const isSame = old?.status === "True" && old.reason === reason;
  if (isSame && old.message === message) return undefined;
  const now = formatTime(nowMs);
  const lastTransitionTime = (isSame && old.lastTransitionTime) || now;
  const entry = { type, status: "True", reason, message, lastHeartbeatTime: now, lastTransitionTime };
  return { entry, isChange: !isSame || gistOf(old.message) !== gistOf(message) };
}
