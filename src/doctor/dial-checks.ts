import { type Check, type Finding, skip } from "../problems/checklist.ts";
import { hasCode, type Problem, problem } from "../problems/problem.ts";
import type { Clock } from "../system/clock.ts";
import type { ConnectionConfig } from "../transport/access.ts";
import type { Link } from "../transport/link.ts";
import type { DialStep } from "../transport/network.ts";
import type { Session } from "../transport/session.ts";

function pathProblem({ server, connection }: Session): Problem | undefined {
  if (connection.hasSmallSegments) {
    const message = `the path to ${server.host} silently drops large packets: the TLS handshake hung, and passed with small ones`;
    return problem("large-packets-dropped", message);
  }
  if (connection.protocol === "h2") return undefined;
  return problem("http1-only", `${server.host} offers only HTTP/1.1, so each watch needs a connection of its own`);
}

/** Dials once, with the agent's own dialer, and tells each step of that dial as a check. */
export class DialChecks {
  readonly #steps = new Map<DialStep, Finding>();
  #lastStepMs = 0;
  #failure: { at: DialStep | "clock"; error: unknown } | undefined;
  #session: Session | undefined;

  constructor(private readonly clock: Clock) {}

  readonly onStep = (step: DialStep, detail: string): void => {
    const nowMs = this.clock.monotonicMs();
    this.#steps.set(step, { detail, durationMs: nowMs - this.#lastStepMs });
    this.#lastStepMs = nowMs;
  };

  /** `target` is asked once the credential has been checked. */
  checks(target: () => { link: Link; access: ConnectionConfig }): Record<DialStep, Check> {
    return {
      dns: async (signal) => {
        await this.#dial(target().link, target().access, signal);
        return this.finding("dns") ?? { detail: "nothing to look up", durationMs: 0 };
      },
      proxy: async () =>
        this.finding("proxy") ?? (target().access.endpoint.proxy ? skip("not reached") : { detail: "none is set" }),
      tcp: async () => this.finding("tcp") ?? skip("not reached"),
      tls: async () => {
        const found = this.finding("tls");
        if (!found) return skip(this.#failure ? "needs clock" : "the server is plain HTTP");
        return { ...found, warning: this.#session && pathProblem(this.#session) };
      },
    };
  }

  /** What the step found. Throws if the dial failed there. */
  finding(step: DialStep | "clock"): Finding | undefined {
    if (this.#failure?.at === step) throw this.#failure.error;
    return step === "clock" ? undefined : this.#steps.get(step);
  }

  async #dial(link: Link, access: ConnectionConfig, signal: AbortSignal): Promise<void> {
    this.#steps.clear();
    this.#lastStepMs = this.clock.monotonicMs();
    try {
      const session = await link.open(access, signal);
      this.#session = session;
      link.install(session, "closed");
    } catch (error) {
      const byCode = (["dns", "proxy"] as const).find((step) => hasCode(error, `${step}-failed`));
      const at = hasCode(error, "clock-wrong") ? "clock" : (byCode ?? (this.#steps.has("tcp") ? "tls" : "tcp"));
      this.#failure = { at, error };
    }
  }
}
