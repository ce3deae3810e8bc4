import type { KeyObject } from "node:crypto";
import { Api } from "../kube/api.ts";
import { retryAfterMs } from "../kube/status-error.ts";
import { keyToPem } from "../pki/pem.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { type Problem, problem, problemOf } from "../problems/problem.ts";
import { onAbort, scoped, Wakeup } from "../system/async.ts";
import { Backoff, handshakeBackoff } from "../system/backoff.ts";
import type { Log } from "../system/log.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";
import { CLIENT_SIGNER, RequestEnded, requestCertificate } from "./certificate-request.ts";
import { type Credential, credentialOf, usableForMs } from "./credential.ts";
import type { Identity } from "./identity.ts";
import type { Profile } from "./kubeconfig-file.ts";
import { unwritable } from "./store.ts";

/** A node renews with its own certificate while that works. Otherwise only the bootstrap credential gets it back in. */
type Need = "self" | "bootstrap";

/** The deadline is compared with the clock this often, because a sleep would miss a clock step or a suspend. */
const CHECK_EVERY_MS = 30_000;
const MIN_GAP_MS = 2000;
/** How long a new certificate may fail its test before it is asked for again. */
const PROOF_PATIENCE_MS = 600_000;

/** Gets certificates by CSR, and stores each once the API server has accepted it. */
export class CertificateManager {
  readonly #wakeup = new Wakeup();
  readonly #retries: Backoff;
  /**
   * Slows new requests after one was denied or gave no later expiry. A node cannot delete its requests, so they pile
   * up.
   */
  readonly #futile: Backoff;
  /** Slows new requests while the cluster signs with another CA than the bundle's first, which may be so for weeks. */
  readonly #otherIssuer: Backoff;
  #notBeforeMs = 0;
  #issuedAtMs = 0;
  #key: KeyObject | undefined;
  #keySpent = false;
  /** The pair that was in use when the issued one was asked for. */
  #outgoing: Credential | undefined;

  constructor(
    private readonly identity: Identity,
    private readonly system: System,
    private readonly problems: ProblemBoard,
    private readonly log: Log,
  ) {
    this.#retries = handshakeBackoff(system.random, identity.metered);
    this.#futile = new Backoff(system.random, 8000, 3_600_000);
    this.#otherIssuer = new Backoff(system.random, 8000, 6 * 3_600_000);
    let trustedCa: string | undefined;
    identity.credentialManager.changed.subscribe(() => {
      const ca = identity.credentialManager.offer.profile?.endpoint.ca;
      // The cluster may have begun to sign with the new bundle's first CA.
      if (ca !== trustedCa && this.#otherIssuer.failures > 0) {
        this.#otherIssuer.reset();
        this.#notBeforeMs = 0;
      }
      trustedCa = ca;
      this.#wakeup.ring();
    });
  }

  async run(signal: AbortSignal): Promise<never> {
    const { credentialManager, sources, time } = this.identity;
    const { clock } = this.system;
    await credentialManager.refresh();
    for (;;) {
      await this.#store();
      const need = this.#need();
      if (!need) this.problems.report("renewal", undefined);
      else if (clock.monotonicMs() >= this.#notBeforeMs) await this.#attempt(need, signal);
      const renewInMs = credentialManager.held
        ? sources.renewAtMs(credentialManager.held.credential) - time.nowMs()
        : 0;
      const waits = [renewInMs, this.#notBeforeMs - clock.monotonicMs()].filter((ms) => ms > 0);
      await this.#wakeup.wait(clock, Math.ceil(Math.min(CHECK_EVERY_MS, ...waits)), signal);
    }
  }

  #need(): Need | undefined {
    const { credentialManager, sources, time, bootstrap } = this.identity;
    const credential = credentialManager.held?.credential;
    if (sources.issued && sources.issued.id !== credential?.id) {
      const waiting = this.system.clock.monotonicMs() - this.#issuedAtMs < PROOF_PATIENCE_MS;
      if (waiting && usableForMs(sources.issued, time.nowMs()) > 0) return undefined;
    }
    if (!credential || credentialManager.standing === "rejected") return bootstrap && "bootstrap";
    // Until the server has answered, the only date is the device's, which may be wrong.
    if (credentialManager.standing !== "accepted") return undefined;
    const renewAtMs = sources.renewAtMs(credential);
    const offDisk = !credentialManager.offer.credentials.some(({ id }) => id === credential.id);
    const storeHurt = credential.source === "previous" || (credential.source === "store" && offDisk);
    if (renewAtMs <= time.nowMs() || (storeHurt && Number.isFinite(renewAtMs))) return "self";
    return storeHurt && offDisk ? bootstrap && "bootstrap" : undefined;
  }

  async #attempt(need: Need, parent: AbortSignal): Promise<void> {
    const { credentialManager, sources } = this.identity;
    const outdated = Symbol("the need has changed");
    let waitMs = MIN_GAP_MS;
    try {
      const gainedTime = await scoped(parent, (signal, abort) => {
        onAbort(
          signal,
          credentialManager.changed.subscribe(() => this.#need() !== need && abort(outdated)),
        );
        return this.#obtain(need, signal);
      });
      this.#retries.reset();
      this.problems.report("renewal", undefined);
      if (sources.issued && sources.hasOtherIssuer(sources.issued)) waitMs = this.#waitMs(this.#otherIssuer);
      else if (gainedTime) this.#futile.reset();
      else waitMs = this.#waitMs(this.#futile);
      if (need === "bootstrap") await this.#store(true);
      await credentialManager.refresh();
    } catch (error) {
      parent.throwIfAborted();
      if (error !== outdated) {
        this.problems.report("renewal", this.#explain(need, error));
        this.#keySpent ||= error instanceof RequestEnded;
        waitMs = retryAfterMs(error) + this.#waitMs(error instanceof RequestEnded ? this.#futile : this.#retries);
      }
    }
    this.#notBeforeMs = this.system.clock.monotonicMs() + waitMs;
  }

  /** Retries come sooner as the certificate nears its end, since an expired one cannot renew itself. */
  #waitMs(backoff: Backoff): number {
    const { credentialManager, time } = this.identity;
    const leftMs = credentialManager.held
      ? usableForMs(credentialManager.held.credential, time.nowMs())
      : Number.POSITIVE_INFINITY;
    return Math.min(backoff.nextMs(), Math.max(CHECK_EVERY_MS, leftMs / 2));
  }

  #explain(need: Need, error: unknown): Problem | undefined {
    const found = problemOf(error);
    if (need === "self" || error instanceof RequestEnded) return found;
    // kubeadm deletes the bootstrap file after a join. The credential manager already reports what is then needed.
    if (found.code === "credential-missing") return undefined;
    if (found.code !== "credential-rejected") return found;
    const message = `the API server rejects the bootstrap credential in ${this.identity.bootstrap?.path}`;
    return problem(found.code, message, "Put a new token there (kubeadm token create), or run `limpet join`.");
  }

  /** Resolves to whether the new certificate outlasts the old. */
  async #obtain(need: Need, signal: AbortSignal): Promise<boolean> {
    const { credentialManager, sources, store, nodeName, time } = this.identity;
    const { clock } = this.system;
    const outgoing = credentialManager.held?.credential;
    const link = need === "self" ? this.identity.link : await this.identity.openBootstrap(signal);
    const certificateRequest = { key: await this.#requestKey(outgoing), nodeName, via: need, signer: CLIENT_SIGNER };
    const api = new Api(link, clock, link.connected);
    const pair = await requestCertificate(
      api,
      this.system,
      certificateRequest,
      (why) => this.problems.report("renewal", why),
      signal,
    );
    const issued = credentialOf("store", store.currentPath, pair);
    if (usableForMs(issued, time.nowMs()) <= 0)
      throw new RequestEnded("the certificate that was issued has expired already");
    this.log.info("certificate issued", {
      subject: issued.subject,
      expires: formatTime(issued.expiresMs ?? 0),
      via: need,
    });
    this.#outgoing = outgoing?.source === "store" || outgoing?.source === "previous" ? outgoing : undefined;
    this.#issuedAtMs = clock.monotonicMs();
    sources.issued = issued;
    return (issued.expiresMs ?? 0) > (outgoing?.expiresMs ?? 0);
  }

  /** The key of the request that is under way, or a fresh one. A full disk does not stop a renewal. */
  async #requestKey(inUse: Credential | undefined): Promise<KeyObject> {
    const { store, credentialManager } = this.identity;
    const resumed = this.#keySpent ? undefined : (this.#key ?? (await store.pendingKey()));
    // A crash just after a pair was stored can leave its key as the pending one. That key must not be used again.
    const served = resumed && credentialManager.standing !== "rejected" && inUse?.pair?.keyPem === keyToPem(resumed);
    this.#key = resumed && !served ? resumed : this.system.generateKey();
    this.#keySpent = false;
    await store.setPendingKey(this.#key).catch((error: unknown) => {
      this.problems.report("store", unwritable(store.folder, error).problem);
    });
    return this.#key;
  }

  /**
   * The bootstrap kubeconfig, if the node's own should be copied from it: the node has none, or one for another server
   * or CA.
   */
  async #kubeconfigModel(justBootstrapped: boolean): Promise<Profile | undefined> {
    const { credentialManager, bootstrap } = this.identity;
    const { profile, kubeconfigUnusable } = credentialManager.offer;
    if (!profile) return undefined;
    if (kubeconfigUnusable && profile.config.file === bootstrap?.path) {
      return justBootstrapped || credentialManager.held?.credential.source === "store" ? profile : undefined;
    }
    // A plugin or a token file is the operator's own arrangement, and may work again.
    if (!justBootstrapped || profile.config.user.exec || profile.config.user.tokenFile) return undefined;
    const model = await bootstrap?.profile().catch(() => undefined);
    const same =
      model?.endpoint.server.href === profile.endpoint.server.href && model.endpoint.ca === profile.endpoint.ca;
    return same ? undefined : model;
  }

  /** With nothing else that works, `unproved` stores the certificate at once: the bootstrap token may not last. */
  async #store(unproved = false): Promise<void> {
    const { credentialManager, sources, store, kubeconfig, time } = this.identity;
    const { issued } = sources;
    const isInUse = issued && credentialManager.held?.credential.id === issued.id;
    const proved = isInUse && credentialManager.standing === "accepted";
    try {
      const isDue = issued && (proved || unproved);
      if (isDue) await store.save(issued, time.nowMs(), this.#outgoing);
      const model = await this.#kubeconfigModel(unproved);
      if (model) await kubeconfig.write(model.endpoint, model.config.cluster.proxy, store.currentPath);
      if (proved) {
        await store.setPendingKey(undefined);
        this.#key = undefined;
        sources.issued = undefined;
      }
      // With nothing left to write, an earlier failure no longer matters.
      if (isDue || !(isInUse || this.#need())) this.problems.report("store", undefined);
      if (proved || model) await credentialManager.refresh();
    } catch (error) {
      this.problems.report("store", unwritable(store.folder, error).problem);
    }
  }
}
