import { Api, CALL_TIMEOUT_MS } from "../kube/api.ts";
import { hasStatus } from "../kube/status-error.ts";
import { nameMismatch } from "../kube/who-am-i.ts";
import { type Problem, type ProblemError, problem, problemOf } from "../problems/problem.ts";
import { abortable, Topic, Wakeup } from "../system/async.ts";
import { Backoff, TokenBucket } from "../system/backoff.ts";
import type { Pulse } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import type { ConnectionConfig, CredentialSource } from "../transport/access.ts";
import type { Link, LinkParts } from "../transport/link.ts";
import { type Credential, usableForMs } from "./credential.ts";
import type { Profile } from "./kubeconfig-file.ts";
import type { Offer, Sources } from "./sources.ts";
import { TimeCheck } from "./time-check.ts";
import { whyNoCredential } from "./why-no-credential.ts";

export interface CredentialManagerParts extends Pick<LinkParts, "time" | "metered" | "signal"> {
  /** Where credentials are tested and put to use. */
  link: Pick<Link, "tryOut" | "install" | "redialNow">;
  system: System;
  sources: Sources;
  kubeconfigPath: string;
  /** Absent for the bootstrap credential. */
  nodeName?: string;
  /** What to do about a credential that is missing or expired, if not the usual. */
  remedy?: string | undefined;
  pollMs: number;
  execTimeoutMs: number;
  /** A request that succeeds only with a credential fit to replace the one in use. */
  probe(api: Api, signal: AbortSignal): Promise<unknown>;
}

export interface Held {
  credential: Credential;
  access: ConnectionConfig;
}

/** A credential that failed, and is not tried again before `retryMs`. */
interface RetryState {
  rejected: boolean;
  problem: Problem | undefined;
  retryMs: number;
  /** When it began to fail. */
  sinceMs: number;
  backoff: Backoff;
}

/** After a burst of rejections, each further credential that is rejected rests at least this long. */
const REST_MS = 20_000;

/** Chooses the credential in use. One that works is replaced only by one that the API server has accepted. */
export class CredentialManager implements CredentialSource {
  /** Published after each look at the sources, and when the credential is first accepted. */
  readonly changed = new Topic();
  /** Published when one credential has replaced another. */
  readonly rotated = new Topic<Credential>();
  readonly #wakeup = new Wakeup();
  readonly #retries = new Map<string, RetryState>();
  /** An acceptance ends a back-off, so a server that rejects only some requests would have credentials take turns. */
  readonly #quickRetries = new TokenBucket(4, REST_MS);
  readonly #timeCheck: TimeCheck;
  #offer: Offer = { profile: undefined, kubeconfigUnusable: true, credentials: [], faults: [], warnings: [] };
  #held: Held | undefined;
  #accepted: ConnectionConfig | undefined;
  /** Until then the credential in use may still be waiting for its first answer. */
  #turnEndsMs = 0;
  #running: Promise<void> = Promise.resolve();
  #queued: Promise<void> | undefined;

  constructor(private readonly parts: CredentialManagerParts) {
    this.#timeCheck = new TimeCheck(parts.link, parts.system, parts.metered);
  }

  get offer(): Offer {
    return this.#offer;
  }

  /** The credential in use, unless it has expired. */
  get held(): Held | undefined {
    return this.#held && this.#isUsable(this.#held.credential) ? this.#held : undefined;
  }

  /** What the API server last said to the credential in use. */
  get standing(): "accepted" | "rejected" | "untried" {
    if (this.#retries.get(this.#held?.credential.id ?? "")?.rejected) return "rejected";
    return this.#held && this.#accepted === this.#held.access ? "accepted" : "untried";
  }

  /** There is a credential in use, and the API server has not rejected it. */
  get isValid(): boolean {
    return this.held !== undefined && this.standing !== "rejected";
  }

  /** Why there is no credential in use. */
  whyNoCredential(): ProblemError {
    return (
      this.#timeCheck.wrongClock ??
      whyNoCredential(this.#offer, this.#held?.credential, this.parts, this.parts.time.nowMs())
    );
  }

  problems(): Problem[] {
    const failedTests = [...this.#retries.values()].flatMap((retry) => retry.problem ?? []);
    const faults = this.#offer.faults.map((fault) => fault.problem);
    return [...(this.held ? [] : [this.whyNoCredential().problem]), ...faults, ...failedTests, ...this.#offer.warnings];
  }

  async current(signal: AbortSignal): Promise<ConnectionConfig> {
    if (!this.held) await abortable(this.refresh(), signal);
    if (!this.held) throw this.whyNoCredential();
    return this.held.access;
  }

  async rejected(access: ConnectionConfig, signal: AbortSignal): Promise<boolean> {
    if (access === this.#held?.access) {
      this.#turnEndsMs = 0;
      this.#retryLater(this.#held.credential, true, undefined);
      await abortable(this.refresh(), signal);
    }
    return this.held !== undefined && this.held.access !== access;
  }

  accepted(access: ConnectionConfig): void {
    if (access !== this.#held?.access || this.standing === "accepted") return;
    this.#accepted = access;
    this.#retries.delete(this.#held.credential.id);
    this.changed.publish();
  }

  clockJumped(): void {
    this.#timeCheck.reset();
    this.parts.link.redialNow();
    this.#wakeup.ring();
  }

  /** Looks at every source again. If a look is under way, it starts another after it, so the result is never stale. */
  refresh(): Promise<void> {
    this.#queued ??= this.#running.then(() => {
      this.#queued = undefined;
      const turn = this.#turn();
      this.#running = turn.catch(() => {});
      return turn;
    });
    return this.#queued;
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { system, sources, pollMs, execTimeoutMs } = this.parts;
    for (;;) {
      // Time for two looks, one under way and this loop's own. Each may run a plugin and wait for a slow dial.
      pulse(2 * ((sources.exec ? execTimeoutMs : 0) + CALL_TIMEOUT_MS) + pollMs);
      await abortable(this.refresh(), signal);
      const dueMs = Math.min(pollMs, sources.exec?.dueInMs() ?? pollMs);
      await this.#wakeup.wait(system.clock, Math.max(50, Math.ceil(dueMs)), signal);
    }
  }

  async #turn(): Promise<void> {
    const { sources, signal } = this.parts;
    const isGood = (credential: Credential): boolean => this.#isUsable(credential) && !this.#retries.has(credential.id);
    const endpointBefore = this.#offer.profile?.endpoint;
    this.#offer = await sources.gather(isGood, signal);
    const { profile, credentials } = this.#offer;
    const [held, best] = [this.#held?.credential, credentials[0]];
    for (const id of this.#retries.keys()) {
      const stillKnown = id === held?.id || credentials.some((credential) => credential.id === id);
      if (!stillKnown || profile?.endpoint !== endpointBefore) this.#retries.delete(id);
    }
    this.#vouchForTime(held ?? best);
    // The credential may only look expired because the device's clock is ahead. The server's date settles that.
    if (profile && best && !this.held && usableForMs(best, this.parts.time.nowMs()) <= 0) {
      await this.#timeCheck.run(profile.endpoint, signal);
    } else this.#timeCheck.reset();
    if (profile) await this.#choose(profile, held ? [...credentials, held] : credentials);
    this.changed.publish();
  }

  async #choose(profile: Profile, candidates: Credential[]): Promise<void> {
    const nowMs = this.parts.system.clock.monotonicMs();
    const usable = candidates.filter((credential) => this.#isUsable(credential));
    for (const credential of usable) {
      const access = accessOf(profile, credential);
      const held = this.#held;
      if (credential.id === held?.credential.id && held.access.endpoint === access.endpoint) {
        held.credential = credential;
        if (this.standing === "rejected") continue;
        return;
      }
      const retry = this.#retries.get(credential.id);
      if ((retry?.retryMs ?? 0) > nowMs) continue;
      // Two that were rejected would otherwise replace each other before either had been answered.
      if (retry?.rejected && this.held && !this.isValid && nowMs < this.#turnEndsMs) continue;
      // No working credential is at risk, so this one is used untested. The first real request tests it.
      if (!this.isValid) return this.#hold({ credential, access });
      if (await this.#prove({ credential, access })) return;
    }
    const [last] = usable;
    if (last && !this.held) this.#hold({ credential: last, access: accessOf(profile, last) });
  }

  async #prove(candidate: Held): Promise<boolean> {
    const { system, probe, signal } = this.parts;
    try {
      await this.parts.link.tryOut(candidate.access, CALL_TIMEOUT_MS, signal, async (session, own) => {
        await probe(new Api(session, system.clock), own);
        this.#hold(candidate);
        this.parts.link.install(session, "credential-changed");
        this.accepted(candidate.access);
      });
      return true;
    } catch (error) {
      signal.throwIfAborted();
      const { code, message, remedy } = problemOf(error);
      const changed = candidate.credential.id === this.#held?.credential.id ? "server or CA" : "credential";
      const kept = `kept what works, since the new ${changed} (${candidate.credential.location}) failed its test: ${message}`;
      const isRefusal = hasStatus(error, 401, 403);
      const worthTelling = isRefusal || this.#held?.access.endpoint !== candidate.access.endpoint;
      this.#retryLater(candidate.credential, isRefusal, worthTelling ? problem(code, kept, remedy) : undefined);
      return false;
    }
  }

  #hold(next: Held): void {
    const before = this.#held?.credential;
    this.#held = next;
    this.#turnEndsMs = this.parts.system.clock.monotonicMs() + CALL_TIMEOUT_MS;
    this.#vouchForTime(next.credential);
    this.parts.link.redialNow();
    if (before && before.id !== next.credential.id) this.rotated.publish(next.credential);
  }

  /** A plugin may have dated its certificate by the device's own clock, which would prove nothing. */
  #vouchForTime(credential: Credential | undefined): void {
    if (!this.parts.nodeName || !credential?.pair || credential.source === "exec") return;
    this.parts.time.noteIssued(credential.notBeforeMs ?? 0);
  }

  #retryLater(credential: Credential, rejected: boolean, why: Problem | undefined): void {
    const { system, sources } = this.parts;
    const nowMs = system.clock.monotonicMs();
    const { backoff = new Backoff(system.random, 2000, 1_800_000), sinceMs = nowMs } =
      this.#retries.get(credential.id) ?? {};
    // A test that failed for an outage says nothing about the credential, so it is repeated within 30 s.
    // Nor may a server's short spell of rejections leave the device on a worse credential for long.
    const mostMs = Math.max(30_000, rejected ? (nowMs - sinceMs) / 4 : 0);
    const leastMs = rejected && !this.#quickRetries.take(nowMs) ? REST_MS : 0;
    const retryMs = nowMs + Math.max(leastMs, Math.min(mostMs, backoff.nextMs()));
    this.#retries.set(credential.id, { rejected, problem: why, backoff, sinceMs, retryMs });
    if (rejected && credential.id === sources.exec?.credential?.id) sources.exec.rejected();
  }

  #isUsable(credential: Credential): boolean {
    const { time, nodeName } = this.parts;
    return usableForMs(credential, time.nowMs()) > 0 && !(nodeName && nameMismatch(credential.subject, nodeName));
  }
}

function accessOf({ endpoint, config }: Profile, { pair, token }: Credential): ConnectionConfig {
  if (endpoint.server.protocol === "http:") return { endpoint, pair: undefined, headers: {} };
  return { endpoint, pair, headers: { ...config.user.headers, ...(token && { authorization: `Bearer ${token}` }) } };
}
