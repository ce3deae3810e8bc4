import type { KeyObject } from "node:crypto";
import { join } from "node:path";
import { RequestEnded, requestCertificate } from "../../identity/certificate-request.ts";
import { type Credential, credentialOf, momentOfLife, renewalShare, usableForMs } from "../../identity/credential.ts";
import { CertificateStore, unwritable } from "../../identity/store.ts";
import { retryAfterMs } from "../../kube/status-error.ts";
import { keyToPem, parseCertificates } from "../../pki/pem.ts";
import { covers, namesExtension } from "../../pki/x509.ts";
import { type Problem, problemOf } from "../../problems/problem.ts";
import { onAbort, scoped, sleep } from "../../system/async.ts";
import { Backoff } from "../../system/backoff.ts";
import { writeDurably } from "../../system/durable.ts";
import { formatTime } from "../../values/time.ts";
import { type Context, servingNames } from "../context.ts";

const SERVING_SIGNER = { signerName: "kubernetes.io/kubelet-serving", usages: ["digital signature", "server auth"] };
/** The date and the addresses are looked at this often, because one long sleep would miss a change in either. */
const CHECK_EVERY_MS = 5000;

/** The serving certificate that the cluster signs (`serverTLSBootstrap`). Somebody must approve each request. */
export class IssuedCertificate {
  readonly #store: CertificateStore;
  #held: { credential: Credential; renewAtMs: number; covers(names: string[]): boolean } | undefined;
  /** The key of the request that is under way. */
  #key: KeyObject | undefined;
  /** In use, and not yet on disk. */
  #unsaved: Credential | undefined;
  /**
   * Names the bundle under which the cluster signed with another CA than the first. Some clusters have one CA for clients
   * and one for servers, and asking those again would bring the same.
   */
  #askedUnder: string | undefined;
  readonly #askedUnderPath: string;

  constructor(private readonly context: Context) {
    this.#store = new CertificateStore(context.system.disk, context.settings.certDir, "kubelet-server");
    this.#askedUnderPath = join(context.settings.certDir, "serving-bundle.json");
  }

  /** `undefined` until one is issued, and after it expires. */
  get pair(): Credential["pair"] {
    const credential = this.#held?.credential;
    return credential && usableForMs(credential, this.context.nowMs()) > 0 ? credential.pair : undefined;
  }

  async run(signal: AbortSignal): Promise<never> {
    const { clock, random, disk } = this.context.system;
    const retries = new Backoff(random, 1000, 60_000);
    // Slows new requests after one was denied or did not help. A node cannot delete its requests, so they pile up.
    const futile = new Backoff(random, 8000, 3_600_000);
    const stored = await this.#store.current().catch(() => undefined);
    if (stored) this.#hold(stored);
    this.#askedUnder = await disk.read(this.#askedUnderPath, 1024).then(String, () => undefined);
    const pending = await this.#store.pendingKey();
    this.#key = pending && keyToPem(pending) !== stored?.pair?.keyPem ? pending : undefined;
    for (;;) {
      let waitMs = this.context.nodeIps().length > 0 ? CHECK_EVERY_MS : 1000;
      try {
        if (this.#isDue()) {
          await this.#obtain(signal);
          retries.reset();
          if (this.#isDue()) waitMs = futile.nextMs();
          else futile.reset();
        }
        this.#report(undefined);
      } catch (error) {
        signal.throwIfAborted();
        this.#report(problemOf(error));
        if (error instanceof RequestEnded) this.#key = undefined;
        waitMs = error instanceof RequestEnded ? futile.nextMs() : retryAfterMs(error) + retries.nextMs();
      }
      const unsaved = this.#unsaved;
      if (unsaved) await this.#write(() => this.#save(unsaved));
      await sleep(clock, waitMs, signal);
    }
  }

  #isDue(): boolean {
    if (this.context.nodeIps().length === 0) return false;
    if (!this.#held?.covers(servingNames(this.context))) return true;
    if (this.context.hasOtherIssuer(this.#held.credential) && this.#askedUnder !== this.#bundleMark()) return true;
    // A clock that is ahead would otherwise cause a request at every boot, each for somebody to approve.
    return this.context.isDateKnown() && this.#held.renewAtMs <= this.context.nowMs();
  }

  #bundleMark(): string {
    const sha256 = Bun.CryptoHasher.hash("sha256", this.context.clusterCa() ?? "", "hex");
    return `${JSON.stringify({ version: 1, sha256 })}\n`;
  }

  #hold(credential: Credential): void {
    const [leaf] = parseCertificates(credential.pair?.certificatePem ?? "");
    const renewAtMs = momentOfLife(credential, this.context.nowMs(), renewalShare(credential));
    this.#held = { credential, renewAtMs, covers: (names) => covers(leaf, names) };
  }

  /** Reports only problems of the request itself, and as warnings. The heartbeat reports connection problems. */
  #report(found: Problem | undefined): void {
    const ours = found && /^(csr-|forbidden$|request-refused$)/.test(found.code);
    this.context.problems.report("serving certificate", ours ? { ...found, severity: "warning" } : undefined);
  }

  async #obtain(parent: AbortSignal): Promise<void> {
    const { api, system, settings, log } = this.context;
    const store = this.#store;
    const key = this.#key ?? system.generateKey();
    this.#key = key;
    await this.#write(() => store.setPendingKey(key));
    const names = servingNames(this.context);
    const via = `serving ${names}`;
    const certificateRequest = {
      key,
      via,
      nodeName: settings.nodeName,
      signer: SERVING_SIGNER,
      extensions: [namesExtension(names)],
    };
    const pair = await scoped(parent, (signal, abort) => {
      // Approval may take days, and a request for an address that the device has lost is of no use.
      const checkNames = (): void => {
        if (`${servingNames(this.context)}` !== `${names}`) abort(new Error("the Node's addresses changed"));
        else cancel = system.clock.after(CHECK_EVERY_MS, checkNames);
      };
      let cancel = system.clock.after(CHECK_EVERY_MS, checkNames);
      onAbort(signal, () => cancel());
      return requestCertificate(api, system, certificateRequest, (why) => this.#report(why), signal);
    });
    const issued = credentialOf("store", store.currentPath, pair);
    this.#hold(issued);
    if (this.context.hasOtherIssuer(issued)) this.#askedUnder = this.#bundleMark();
    this.#key = undefined;
    log.info("serving certificate issued", { names: names.join(), expires: formatTime(issued.expiresMs ?? 0) });
    this.#unsaved = issued;
  }

  async #save(issued: Credential): Promise<void> {
    await this.#store.save(issued, this.context.nowMs());
    await this.#store.setPendingKey(this.#key);
    if (this.#askedUnder) await writeDurably(this.context.system.disk, this.#askedUnderPath, this.#askedUnder);
    this.#unsaved = undefined;
  }

  /** A failed write is reported, and the certificate is still served from memory. */
  async #write(work: () => Promise<void>): Promise<void> {
    const failure = await work().then(
      () => undefined,
      (error: unknown) => unwritable(this.#store.folder, error).problem,
    );
    this.context.problems.report("serving store", failure);
  }
}
