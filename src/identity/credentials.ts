import { Api, CALL_TIMEOUT_MS } from "../kube/api.ts";
import { hasStatus } from "../kube/status-error.ts";
import { nameMismatch } from "../kube/who-am-i.ts";
import type { TrustedTime } from "../pki/trusted-time.ts";
import { hasCode, type Problem, ProblemError, problem, problemOf } from "../problems/problem.ts";
import { abortable, IDLE_MS, Topic, Wakeup } from "../system/async.ts";
import { BoundedMap } from "../system/bounded-map.ts";
import type { Clock } from "../system/clock.ts";
import type { Pulse } from "../system/loops.ts";
import type { ConnectionConfig, CredentialSource } from "../transport/access.ts";
import type { Link } from "../transport/link.ts";
import { afterFailure, type CredentialFailure, type CredentialVerdict, chooseCredential } from "./choice.ts";
import { type Credential, usableForMs } from "./credential.ts";
import type { LoadedKubeconfig } from "./sources/kubeconfig-file.ts";
import { type Available, NOTHING_AVAILABLE, type Sources } from "./sources/sources.ts";
import { expiredCredential } from "./sources/why-unusable.ts";
import type { TimeCheck } from "./time-check.ts";

export interface CredentialsParts {
  link: Pick<Link, "tryOut" | "install" | "redialNow">;
  clock: Clock;
  time: TrustedTime;
  timeCheck: TimeCheck;
  sources: Sources;
  /** Absent for a credential that is not a node's. */
  nodeName: string | undefined;
  pollMs: number;
  /** A request that succeeds only with a credential fit to replace the one in use. */
  probe(api: Api, signal: AbortSignal): Promise<unknown>;
  signal: AbortSignal;
}

/** A credential for one server and CA. */
export interface Candidate {
  key: string;
  credential: Credential;
  config: ConnectionConfig;
}

export interface ActiveCredential extends Candidate {
  verdict: CredentialVerdict;
}

const MAX_FAILURES_KEPT = 16;

/** Holds the credential in use. One that works is replaced only by one that the API server has accepted. */
export class Credentials implements CredentialSource {
  /** Published after each poll of the sources, and when the credential is first accepted. */
  readonly changed = new Topic();
  /** Published when one credential has replaced another. */
  readonly rotated = new Topic<Credential>();
  readonly #wakeup = new Wakeup();
  readonly #failures = new BoundedMap<string, CredentialFailure>(MAX_FAILURES_KEPT);
  #available = NOTHING_AVAILABLE;
  #active: ActiveCredential | undefined;
  /** Issued, and not in the store yet. */
  #adopted: Credential | undefined;
  #polling: Promise<void> = Promise.resolve();
  #nextPoll: Promise<void> | undefined;

  constructor(private readonly parts: CredentialsParts) {}

  get available(): Available {
    return this.#available;
  }

  /** The credential in use, unless it has expired. */
  get active(): Readonly<ActiveCredential> | undefined {
    return this.#active && this.#isUsable(this.#active.credential) ? this.#active : undefined;
  }

  get isValid(): boolean {
    return this.active !== undefined && this.active.verdict !== "rejected";
  }

  /** Why there is no credential in use. */
  whyNone(): ProblemError {
    const { timeCheck, sources, nodeName } = this.parts;
    return timeCheck.wrongClock ?? sources.whyUnusable(this.#available, this.#active?.credential, nodeName);
  }

  problems(): Problem[] {
    const { faults, warnings } = this.#available;
    const failedTests = this.#candidates().flatMap(({ key }) => this.#failures.get(key)?.problem ?? []);
    return [
      ...(this.active ? [] : [this.whyNone().problem]),
      ...faults.map((it) => it.problem),
      ...failedTests,
      ...warnings,
    ];
  }

  async current(signal: AbortSignal): Promise<ConnectionConfig> {
    if (!this.active) await abortable(this.refresh(), signal);
    if (!this.active) throw this.whyNone();
    return this.active.config;
  }

  async rejected(config: ConnectionConfig, signal: AbortSignal): Promise<boolean> {
    if (config === this.#active?.config) {
      this.#active.verdict = "rejected";
      this.#noteFailure(this.#active, true);
      await abortable(this.refresh(), signal);
    }
    return this.active !== undefined && this.active.config !== config;
  }

  accepted(config: ConnectionConfig): void {
    if (config !== this.#active?.config || this.#active.verdict === "accepted") return;
    this.#active.verdict = "accepted";
    this.changed.publish();
  }

  /** Resolves once `issued` is in use, which an outage may put off. Throws if the API server refuses it. */
  async adopt(issued: Credential, signal: AbortSignal): Promise<void> {
    const failure = (): CredentialFailure | undefined => this.#failures.get(this.#candidateOf(issued)?.key ?? "");
    const earlierFailure = failure();
    this.#adopted = issued;
    await abortable(this.refresh(), signal);
    while (this.active?.credential.id !== issued.id) {
      const refusal = failure() !== earlierFailure && failure()?.wasRefused ? failure()?.problem : undefined;
      if (refusal || !this.#isUsable(issued)) {
        this.#adopted = undefined;
        const { code, message, remedy } =
          refusal ?? problem("credential-expired", "the new certificate expired untested");
        throw new ProblemError(code, message, remedy);
      }
      await this.changed.next(this.parts.clock, IDLE_MS, signal);
    }
  }

  clockJumped(): void {
    this.parts.timeCheck.reset();
    this.parts.link.redialNow();
    this.#wakeup.ring();
  }

  /** Polls every source. If a poll is under way, another follows it, so the result is never stale. */
  refresh(): Promise<void> {
    this.#nextPoll ??= this.#polling.then(() => {
      this.#nextPoll = undefined;
      const poll = this.#poll();
      this.#polling = poll.catch(() => {});
      return poll;
    });
    return this.#nextPoll;
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { clock, sources, pollMs } = this.parts;
    for (;;) {
      // Time for two polls, one under way and this loop's own. Each may run a plugin and wait for a slow dial.
      pulse(2 * ((sources.exec?.timeoutMs ?? 0) + CALL_TIMEOUT_MS) + pollMs);
      await abortable(this.refresh(), signal);
      const dueMs = Math.min(pollMs, sources.exec?.dueInMs() ?? pollMs);
      await this.#wakeup.wait(clock, Math.max(50, Math.ceil(dueMs)), signal);
    }
  }

  async #poll(): Promise<void> {
    const { sources, timeCheck, clock, time, signal } = this.parts;
    this.#available = await sources.gather(this.#adopted, (credential) => this.#seemsToWork(credential), signal);
    const { kubeconfig, credentials, stored } = this.#available;
    if (stored?.id === this.#adopted?.id) this.#adopted = undefined;
    const [best] = credentials;
    this.#raiseFloor(this.#active?.credential ?? best);
    // The credential may only look expired because the device's clock is ahead. The server's date settles that.
    if (kubeconfig && best && !this.active && usableForMs(best, time.nowMs()) <= 0) {
      await timeCheck.run(kubeconfig.endpoint, signal);
    } else timeCheck.reset();

    const history = { active: this.active, failures: this.#failures };
    const choice = chooseCredential(this.#candidates(), history, clock.monotonicMs());
    if (choice.action === "keep" && this.#active) this.#active.credential = choice.candidate.credential;
    if (choice.action === "use") this.#use(choice.candidate);
    if (choice.action === "test") await this.#test(choice.candidate);
    this.changed.publish();
  }

  /** The one in use comes last if no source has it any more. */
  #candidates(): Candidate[] {
    const all = this.#available.credentials.flatMap((credential) => this.#candidateOf(credential) ?? []);
    if (this.#active && all.every(({ key }) => key !== this.#active?.key)) all.push(this.#active);
    return all.filter(({ credential }) => this.#isUsable(credential));
  }

  #candidateOf(credential: Credential): Candidate | undefined {
    const { kubeconfig } = this.#available;
    if (!kubeconfig) return undefined;
    const key = `${credential.id} ${kubeconfig.endpointId}`;
    return {
      key,
      credential,
      config: { ...configOf(kubeconfig, credential), checkUnexpired: () => this.#checkUnexpired(key, credential) },
    };
  }

  #checkUnexpired(key: string, given: Credential): void {
    // A plugin may have given the one in use a later end.
    const credential = key === this.#active?.key ? this.#active.credential : given;
    const nowMs = this.parts.time.nowMs();
    if (usableForMs(credential, nowMs) <= 0) throw expiredCredential(credential, nowMs);
  }

  #seemsToWork(credential: Credential): boolean {
    const key = this.#candidateOf(credential)?.key ?? "";
    return key === this.#active?.key
      ? this.isValid
      : this.#isUsable(credential) && !this.#failures.get(key)?.wasRefused;
  }

  #use(candidate: Candidate): void {
    const before = this.#active?.credential;
    const failure = this.#failures.get(candidate.key);
    if (failure) failure.problem = undefined;
    this.#active = { ...candidate, verdict: failure?.wasRefused ? "rejected" : "untried" };
    this.#raiseFloor(candidate.credential);
    this.parts.link.redialNow();
    if (before && before.id !== candidate.credential.id) this.rotated.publish(candidate.credential);
  }

  async #test(candidate: Candidate): Promise<void> {
    const { link, clock, probe, signal } = this.parts;
    try {
      await link.tryOut(candidate.config, CALL_TIMEOUT_MS, signal, async (session, own) => {
        await probe(new Api(session, clock), own);
        this.#use(candidate);
        link.install(session, "credential-changed");
        this.accepted(candidate.config);
      });
    } catch (error) {
      signal.throwIfAborted();
      const isRefusal =
        hasStatus(error, 401, 403) || hasCode(error, "server-untrusted", "server-name-mismatch", "tls-failed");
      const isSameCredential = candidate.credential.id === this.#active?.credential.id;
      const { code, message, remedy } = problemOf(error);
      const what = `${isSameCredential ? "server or CA" : "credential"} (${candidate.credential.location})`;
      const why = problem(code, `kept what works, since the new ${what} failed its test: ${message}`, remedy);
      // The heartbeat reports an outage of the server in use, and a rejection of the credential in use.
      this.#noteFailure(candidate, isRefusal, this.isValid && (isRefusal || isSameCredential) ? why : undefined);
    }
  }

  #noteFailure({ key, credential }: Candidate, isRefusal: boolean, why?: Problem): void {
    const { clock, sources } = this.parts;
    this.#failures.set(key, { ...afterFailure(this.#failures.get(key), isRefusal, clock.monotonicMs()), problem: why });
    if (isRefusal && credential.id === sources.exec?.credential?.id) sources.exec.rejected();
  }

  /** A plugin may have dated its certificate by the device's own clock, which would prove nothing. */
  #raiseFloor(credential: Credential | undefined): void {
    if (!this.parts.nodeName || !credential?.pair || credential.source === "exec") return;
    this.parts.time.noteIssued(credential.notBeforeMs ?? 0);
  }

  #isUsable(credential: Credential): boolean {
    const { time, nodeName } = this.parts;
    return usableForMs(credential, time.nowMs()) > 0 && !(nodeName && nameMismatch(credential.subject, nodeName));
  }
}

function configOf({ endpoint, config }: LoadedKubeconfig, { pair, token }: Credential): ConnectionConfig {
  if (endpoint.server.protocol === "http:") return { endpoint, pair: undefined, headers: config.user.headers };
  return { endpoint, pair, headers: { ...config.user.headers, ...(token && { authorization: `Bearer ${token}` }) } };
}
