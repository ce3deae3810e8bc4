import type { TrustedTime } from "../../pki/trusted-time.ts";
import { ProblemError } from "../../problems/problem.ts";
import { Backoff } from "../../system/backoff.ts";
import type { System } from "../../system/system.ts";
import { formatTime } from "../../values/time.ts";
import { type Credential, usableForMs } from "../credential.ts";
import { type Plugin, type Printed, runPlugin } from "./exec-plugin.ts";

const MIN_GAP_MS = 500;
/** A credential that is rejected sooner than this after its run was never good, and the next run backs off. */
const SHORT_LIVED_MS = 10_000;
/** No plugin issues a credential with less life than this. If it seems to, the plugin used the device's slow clock. */
const TOO_SOON_MS = 60_000;

/** When to run a plugin, and the last good credential that it gave. The caller owes one `refresh` at a time. */
export class ExecSource {
  credential: Credential | undefined;
  failure: ProblemError | undefined;
  /** By the cluster's clock. */
  refreshAtMs = Number.NEGATIVE_INFINITY;
  #notBeforeMonotonicMs = Number.NEGATIVE_INFINITY;
  #ranMonotonicMs = 0;
  readonly #failures: Backoff;
  readonly #rejections: Backoff;

  constructor(
    private readonly system: Pick<System, "clock" | "run" | "env" | "random">,
    private readonly time: TrustedTime,
    readonly plugin: Plugin,
    readonly timeoutMs: number,
  ) {
    this.#failures = new Backoff(system.random, 1000, 60_000);
    this.#rejections = new Backoff(system.random, 1000, 300_000);
  }

  dueInMs(): number {
    return Math.max(
      0,
      // A run that a wrong clock brought on, and that failed, is repeated even once the clock is right again.
      this.failure ? 0 : this.refreshAtMs - this.time.nowMs(),
      this.#notBeforeMonotonicMs - this.system.clock.monotonicMs(),
    );
  }

  rejected(): void {
    if (this.refreshAtMs === Number.NEGATIVE_INFINITY) return;
    this.refreshAtMs = Number.NEGATIVE_INFINITY;
    const livedMs = this.system.clock.monotonicMs() - this.#ranMonotonicMs;
    if (livedMs > SHORT_LIVED_MS && livedMs > 1000 * 2 ** this.#rejections.failures) this.#rejections.reset();
    const waitMs = this.#rejections.nextMs();
    this.#notBeforeMonotonicMs = this.#rejections.failures === 1 ? 0 : this.#ranMonotonicMs + waitMs;
  }

  async refresh(signal: AbortSignal): Promise<void> {
    if (this.dueInMs() > 0) return;
    let gapMs = MIN_GAP_MS;
    try {
      this.#take(await runPlugin(this.system, this.plugin, this.timeoutMs, signal));
      this.failure = undefined;
      this.#failures.reset();
    } catch (error) {
      if (!(error instanceof ProblemError) || signal.aborted) throw error;
      this.failure = error;
      // Retries come sooner as the current credential nears its end, so that a late recovery is still in time.
      const leftMs = this.credential ? usableForMs(this.credential, this.time.nowMs()) : 0;
      gapMs = Math.min(this.#failures.nextMs(), leftMs > 0 ? Math.max(1000, leftMs / 2) : Number.POSITIVE_INFINITY);
    }
    this.#ranMonotonicMs = this.system.clock.monotonicMs();
    this.#notBeforeMonotonicMs = this.#ranMonotonicMs + gapMs;
  }

  /**
   * The next run is at 60–70% of the time left. A plugin that keeps returning one credential is thus run only a few
   * more times.
   */
  #take(printed: Printed): void {
    const nowMs = this.time.nowMs();
    const credential = this.#onClusterClock(printed, nowMs);
    const leftMs = usableForMs(credential, nowMs);
    if (leftMs <= 0) {
      const message = `the credential plugin ${printed.location} gave a credential that expired at ${formatTime(printed.expiresMs ?? 0)}`;
      this.credential ??= credential;
      throw new ProblemError("exec-plugin-failed", message, "Check the plugin's cache, and the clock.");
    }
    const repeated = credential.id === this.credential?.id && credential.expiresMs === this.credential.expiresMs;
    this.credential = credential;
    this.refreshAtMs = nowMs + Math.max(repeated ? 2000 : 0, leftMs * (0.6 + this.system.random() / 10));
  }

  /**
   * A plugin may work out the expiry by the device's clock. If that is behind, this corrects it, up to the
   * certificate's or token's own expiry.
   */
  #onClusterClock({ ownExpiresMs, ...credential }: Printed, nowMs: number): Credential {
    const { expiresMs } = credential;
    const behindMs = -(this.time.skewMs() ?? 0);
    if (expiresMs === undefined || behindMs <= 0 || expiresMs - nowMs > Math.min(behindMs, TOO_SOON_MS))
      return credential;
    return { ...credential, expiresMs: Math.min(expiresMs + behindMs, ownExpiresMs ?? Number.POSITIVE_INFINITY) };
  }
}
