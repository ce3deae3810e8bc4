import { Topic } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { Log } from "../system/log.ts";
import { CATALOGUE, type Code } from "./catalogue.ts";
import type { Problem } from "./problem.ts";

export interface ActiveProblem extends Problem {
  sinceMonotonicMs: number;
}

const UNREACHABLE: Code[] = [
  "dns-failed",
  "proxy-failed",
  "network-unreachable",
  "connection-refused",
  "connection-timeout",
];

/** While the node has no credential, these can only come from using the bootstrap credential. */
const BOOTSTRAP_FAILED: Code[] = [
  ...UNREACHABLE,
  "tls-failed",
  "server-untrusted",
  "server-name-mismatch",
  "credential-rejected",
  "forbidden",
];

/** For a symptom, the root causes that make it not worth showing. */
const HIDDEN_BY: Partial<Record<Code, Code[]>> = {
  "credential-missing": [...BOOTSTRAP_FAILED, "csr-pending", "csr-denied", "exec-plugin-failed", "credential-invalid"],
  "credential-expiring": ["credential-expired"],
  "clock-skew": ["clock-wrong"],
  "connection-lost": UNREACHABLE,
  "node-status-overwritten": ["node-name-in-use"],
  forbidden: ["node-name-mismatch"],
  "gateway-unavailable": [...UNREACHABLE, "connection-lost", "credential-expired", "credential-rejected"],
};

/** A problem that lasts, or keeps coming back, is logged this often. */
const REMINDER_MS = 600_000;

/** What is wrong now. Logs, `/status`, `/readyz` and systemd's status line all read it. */
export class ProblemBoard {
  readonly changed = new Topic();
  readonly #bySource = new Map<string, ActiveProblem>();
  /** Oldest first. */
  readonly #loggedAtMs = new Map<string, number>();
  readonly #announced = new Set<Code>();

  constructor(
    private readonly clock: Clock,
    private readonly log: Log,
  ) {}

  /** Sets the one problem that `source` has, or clears it. */
  report(source: string, problem: Problem | undefined): void {
    const old = this.#bySource.get(source);
    // Some sources report only once. Their reminders are logged when any other source reports.
    if (!problem && !old && !this.#isReminderDue()) return;
    if (problem) {
      const sinceMonotonicMs = old?.code === problem.code ? old.sinceMonotonicMs : this.clock.monotonicMs();
      this.#bySource.set(source, { ...problem, sinceMonotonicMs });
    } else this.#bySource.delete(source);
    this.#logChanges();
    if (old?.code !== problem?.code || old?.message !== problem?.message) this.changed.publish();
  }

  /** Sets all the problems that `source` has. */
  reportAll(source: string, problems: Problem[]): void {
    for (let at = 0; at < problems.length || this.#bySource.has(`${source} ${at}`); at++) {
      this.report(`${source} ${at}`, problems[at]);
    }
  }

  /** Errors first and root causes first, without duplicates and without symptoms. */
  list(): ActiveProblem[] {
    const all = [...this.#bySource.values()];
    const codes = new Set(all.map((entry) => entry.code));
    const order = Object.keys(CATALOGUE);
    const rank = (entry: Problem): number =>
      order.indexOf(entry.code) + (entry.severity === "error" ? 0 : order.length);
    return all
      .filter(
        (entry, at) => all.findIndex((other) => other.code === entry.code && other.message === entry.message) === at,
      )
      .filter((entry) => !HIDDEN_BY[entry.code]?.some((cause) => codes.has(cause)))
      .sort((a, b) => rank(a) - rank(b));
  }

  #isReminderDue(): boolean {
    const [oldestMs] = this.#loggedAtMs.values();
    return oldestMs !== undefined && this.clock.monotonicMs() - oldestMs >= REMINDER_MS;
  }

  #logChanges(): void {
    const nowMs = this.clock.monotonicMs();
    for (const [key, atMs] of this.#loggedAtMs) if (nowMs - atMs >= REMINDER_MS) this.#loggedAtMs.delete(key);
    const shown = this.list();
    for (const [at, { code, severity, message, remedy }] of shown.entries()) {
      // Several problems may share a code, one for each broken manifest say, and each deserves its line.
      const key = `${code} ${shown.slice(0, at).filter((other) => other.code === code).length}`;
      if (this.#loggedAtMs.has(key)) continue;
      this.#loggedAtMs.set(key, nowMs);
      this.#announced.add(code);
      this.log[severity === "error" ? "error" : "warn"](message, { problem: code, remedy });
    }
    for (const code of this.#announced) {
      if ([...this.#bySource.values()].some((entry) => entry.code === code)) continue;
      this.#announced.delete(code);
      this.log.info("problem gone", { problem: code });
    }
  }
}
