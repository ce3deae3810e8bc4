import type { KeyObject } from "node:crypto";
import type { Api } from "../../kube/api.ts";
import { retryAfterMs } from "../../kube/status-error.ts";
import { keyToPem } from "../../pki/pem.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { type Problem, problemOf } from "../../problems/problem.ts";
import { scoped, Wakeup } from "../../system/async.ts";
import { Backoff, handshakeBackoff } from "../../system/backoff.ts";
import type { Log } from "../../system/log.ts";
import type { System } from "../../system/system.ts";
import { formatTime } from "../../values/time.ts";
import { type Credential, credentialOf, usableForMs } from "../credential.ts";
import { type CertificateStore, unwritable } from "../store.ts";
import { RequestEnded, requestCertificate, type Signer } from "./request.ts";

/** What to ask for now. */
export interface Renewal {
  /** Part of the request's name. A request is dropped once another is wanted. */
  via: string;
  extensions?: Buffer[];
  /** The certificate that still works, if there is one. */
  replaces: Credential | undefined;
  /** What to ask through, until the signal aborts. */
  connect(signal: AbortSignal): Promise<Api>;
}

/** What differs between the client certificate and the serving certificate. */
export interface CertificateUse {
  /** For the log and for problems. */
  readonly name: string;
  readonly signer: Signer;
  readonly store: CertificateStore;
  /** `undefined` while no certificate is needed. */
  renewal(): Renewal | undefined;
  /** When `renewal` should be asked again, at the latest. */
  recheckInMs(): number;
  /** Resolves once the certificate is in use, and throws if it will not be. */
  adopt(issued: Credential, signal: AbortSignal): Promise<void>;
  /** Whether the certificate that was adopted turns out to work. */
  confirm(issued: Credential, signal: AbortSignal): Promise<boolean>;
  /** Writes whatever else belongs on disk. `justSaved` is the renewal whose certificate has just been stored. */
  save(justSaved: Renewal | undefined): Promise<void>;
  /** The problem to show for a request that fails or waits. */
  explain(found: Problem, renewal: Renewal): Problem | undefined;
}

export interface CertificateManagerParts {
  use: CertificateUse;
  nodeName: string;
  metered: boolean;
  system: Pick<System, "clock" | "random" | "generateKey">;
  nowMs(): number;
  problems: ProblemBoard;
  log: Log;
}

const MIN_PAUSE_MS = 2000;
const LAST_CHANCES_MS = 30_000;
const OUTDATED = Symbol("another certificate is wanted");

/** Keeps one certificate fresh: requests it, has it adopted, and stores it. A full disk does not stop a renewal. */
export class CertificateManager {
  readonly #wakeup = new Wakeup();
  /** By how a renewal ended. A node cannot delete its requests, so those that did no good must not pile up. */
  readonly #pauses: Record<"failed" | "denied" | "no-better", Backoff>;
  #pausedUntilMs = 0;
  /** The key of the request under way. The request's name follows from it, so a retry makes no second request. */
  #key: KeyObject | undefined;
  #isKeySaved = true;
  #saving: Promise<void> = Promise.resolve();
  #unsaved: { issued: Credential; renewal?: Renewal } | undefined;

  constructor(private readonly parts: CertificateManagerParts) {
    const { random } = parts.system;
    this.#pauses = {
      failed: handshakeBackoff(random, parts.metered),
      denied: new Backoff(random, 8000, 3_600_000),
      "no-better": new Backoff(random, 8000, 6 * 3_600_000),
    };
  }

  /** False while a certificate that has been adopted may not survive a power cut. */
  get isSaved(): boolean {
    return this.#unsaved === undefined;
  }

  readonly recheck = this.#wakeup.ring;

  /** For when a request may end better than the last. */
  endPause(): void {
    this.#pauses["no-better"].reset();
    this.#pausedUntilMs = 0;
    this.recheck();
  }

  async run(signal: AbortSignal): Promise<never> {
    const { use, system, problems } = this.parts;
    const { clock } = system;
    await this.#resume();
    for (;;) {
      await this.#save();
      const renewal = use.renewal();
      const pauseMs = this.#pausedUntilMs - clock.monotonicMs();
      if (!renewal) problems.report(use.name, undefined);
      if (renewal && pauseMs <= 0) await this.#renew(renewal, signal);
      else await this.#wakeup.wait(clock, Math.ceil(Math.min(use.recheckInMs(), renewal ? pauseMs : Infinity)), signal);
    }
  }

  /** A pending key that the stored certificate has means that the last agent stopped while it stored that certificate. */
  async #resume(): Promise<void> {
    const { store } = this.parts.use;
    this.#key = await store.pendingKey();
    const stored = this.#key && (await store.current().catch(() => undefined));
    if (!this.#key || !stored || stored.pair?.keyPem !== keyToPem(this.#key)) return;
    this.#unsaved = { issued: stored };
    this.#setKey(undefined);
  }

  async #renew(renewal: Renewal, signal: AbortSignal): Promise<void> {
    const { use, problems } = this.parts;
    try {
      const issued = await this.#request(renewal, signal);
      problems.report(use.name, undefined);
      await use.adopt(issued, signal);
      this.#unsaved = { issued, renewal };
      await this.#save();
      if (await use.confirm(issued, signal)) this.#setKey(undefined);
      const isBetter = !use.renewal() && (issued.expiresMs ?? 0) > (renewal.replaces?.expiresMs ?? 0);
      if (isBetter) for (const backoff of Object.values(this.#pauses)) backoff.reset();
      this.#pause(isBetter ? 0 : this.#pauses[this.#key ? "failed" : "no-better"].nextMs());
    } catch (error) {
      signal.throwIfAborted();
      if (error === OUTDATED) return this.#pause(0);
      problems.report(use.name, use.explain(problemOf(error), renewal));
      if (error instanceof RequestEnded) this.#setKey(undefined);
      this.#pause(retryAfterMs(error) + this.#pauses[error instanceof RequestEnded ? "denied" : "failed"].nextMs());
    }
  }

  /** Approval may take days. */
  async #request(renewal: Renewal, parent: AbortSignal): Promise<Credential> {
    const { use, nodeName, system, nowMs, problems, log } = this.parts;
    const { via, extensions } = renewal;
    const key = this.#key ?? system.generateKey();
    this.#setKey(key);
    await this.#save();
    const pair = await scoped(parent, async (signal, abort) => {
      this.#untilOutdated(renewal, signal).then(() => abort(OUTDATED), abort);
      const request = { key, nodeName, via, signer: use.signer, extensions };
      const onWaiting = (why: Problem): void => problems.report(use.name, use.explain(why, renewal));
      return requestCertificate(await renewal.connect(signal), system, request, onWaiting, signal);
    });
    const issued = credentialOf("store", use.store.currentPath, pair);
    if (usableForMs(issued, nowMs()) <= 0)
      throw new RequestEnded("the certificate that was issued has expired already");
    log.info(`${use.name} issued`, { subject: issued.subject, expires: formatTime(issued.expiresMs ?? 0), via });
    return issued;
  }

  async #untilOutdated({ via }: Renewal, signal: AbortSignal): Promise<void> {
    const { use, system } = this.parts;
    while (use.renewal()?.via === via) {
      await this.#wakeup.wait(system.clock, Math.ceil(use.recheckInMs()), signal);
      await this.#save();
    }
  }

  /** Pauses shorten as the certificate nears its end, since an expired one cannot renew itself. */
  #pause(wantedMs: number): void {
    const { use, system, nowMs } = this.parts;
    const inUse = use.renewal()?.replaces;
    const mostMs = inUse ? Math.max(LAST_CHANCES_MS, usableForMs(inUse, nowMs()) / 2) : Infinity;
    this.#pausedUntilMs = system.clock.monotonicMs() + Math.max(MIN_PAUSE_MS, Math.min(wantedMs, mostMs));
  }

  #setKey(key: KeyObject | undefined): void {
    this.#key = key;
    this.#isKeySaved = false;
  }

  /** Brings the disk up to date. A request that has ended may leave a save under way, so they take turns. */
  #save(): Promise<void> {
    this.#saving = this.#saving.then(() => this.#write());
    return this.#saving;
  }

  /** The key goes last, so that `#resume` can finish the rest. */
  async #write(): Promise<void> {
    const { use, nowMs, problems } = this.parts;
    const [unsaved, key] = [this.#unsaved, this.#key];
    try {
      if (unsaved) await use.store.save(unsaved.issued, nowMs(), unsaved.renewal?.replaces);
      await use.save(unsaved?.renewal);
      if (this.#unsaved === unsaved) this.#unsaved = undefined;
      if (!this.#isKeySaved) await use.store.setPendingKey(key);
      this.#isKeySaved = this.#key === key;
      problems.report(`${use.name} store`, undefined);
    } catch (error) {
      problems.report(`${use.name} store`, unwritable(use.store.folder, error).problem);
    }
  }
}
