import type { X509Certificate } from "node:crypto";
import { join } from "node:path";
import * as v from "valibot";
import { CertificateManager, type CertificateUse, type Renewal } from "../../identity/certificates/manager.ts";
import { type Credential, momentOfLife, renewalShare, usableForMs } from "../../identity/credential.ts";
import { CertificateStore } from "../../identity/store.ts";
import { parseCertificates } from "../../pki/pem.ts";
import { covers, namesExtension } from "../../pki/x509.ts";
import type { Problem } from "../../problems/problem.ts";
import { StateFile } from "../../system/state-file.ts";
import { type NodeContext, servingNames } from "../context.ts";

/** The date and the addresses are looked at this often, because one long sleep would miss a change in either. */
const RECHECK_MS = 5000;

const BundleMark = v.object({ version: v.literal(1), sha256: v.string() });

/** The serving certificate that the cluster signs (`serverTLSBootstrap`). Somebody must approve each request. */
export class ServingCertificate implements CertificateUse {
  readonly name = "serving certificate";
  readonly signer = { signerName: "kubernetes.io/kubelet-serving", usages: ["digital signature", "server auth"] };
  readonly store: CertificateStore;
  #active: { credential: Credential; leaf: X509Certificate; renewAtMs: number } | undefined;
  /**
   * The digest of the bundle under which the cluster signed with another CA than the first. Some clusters have one CA
   * for clients and one for servers, and asking those again would bring the same.
   */
  #askedUnder: string | undefined;
  readonly #askedUnderFile: StateFile<v.InferOutput<typeof BundleMark>>;

  constructor(private readonly context: NodeContext) {
    const { system, settings } = context;
    this.store = new CertificateStore(system.disk, settings.certDir, "kubelet-server");
    this.#askedUnderFile = new StateFile(system.disk, join(settings.certDir, "serving-bundle.json"), BundleMark);
  }

  /** `undefined` until one is issued, and after it expires. */
  get pair(): Credential["pair"] {
    return this.#unexpired()?.pair;
  }

  async run(signal: AbortSignal): Promise<never> {
    const { settings, system, nowMs, problems, log } = this.context;
    const stored = await this.store.current().catch(() => undefined);
    if (stored) this.#use(stored);
    this.#askedUnder = (await this.#askedUnderFile.read().catch(() => undefined))?.sha256;
    const { nodeName, metered } = settings;
    return new CertificateManager({ use: this, nodeName, metered, system, nowMs, problems, log }).run(signal);
  }

  renewal(): Renewal | undefined {
    if (!this.#isDue()) return undefined;
    const names = servingNames(this.context);
    const connect = async (): Promise<NodeContext["api"]> => this.context.api;
    return { via: `serving ${names}`, extensions: [namesExtension(names)], replaces: this.#unexpired(), connect };
  }

  recheckInMs(): number {
    return this.context.nodeIps().length > 0 ? RECHECK_MS : 1000;
  }

  async adopt(issued: Credential): Promise<void> {
    this.#use(issued);
    if (this.context.hasOtherIssuer(issued)) this.#askedUnder = this.#bundleDigest();
  }

  async confirm(): Promise<boolean> {
    return true;
  }

  async save(justSaved: Renewal | undefined): Promise<void> {
    if (justSaved && this.#askedUnder) await this.#askedUnderFile.write({ version: 1, sha256: this.#askedUnder });
  }

  /** Only problems of the request itself, and as warnings. The heartbeat reports those of the connection. */
  explain(found: Problem): Problem | undefined {
    return /^(csr-|forbidden$|request-refused$)/.test(found.code) ? { ...found, severity: "warning" } : undefined;
  }

  #isDue(): boolean {
    const { settings, nodeIps, gatewayAddress, hasOtherIssuer, isDateKnown, nowMs } = this.context;
    // Somebody approves each request, so none is made before all the names are known.
    if (nodeIps().length === 0 || (settings.gateway && !gatewayAddress?.())) return false;
    if (!this.#active || !covers(this.#active.leaf, servingNames(this.context))) return true;
    if (hasOtherIssuer(this.#active.credential) && this.#askedUnder !== this.#bundleDigest()) return true;
    // A clock that is ahead would otherwise cause a request at every boot, each for somebody to approve.
    return isDateKnown() && this.#active.renewAtMs <= nowMs();
  }

  #unexpired(): Credential | undefined {
    const credential = this.#active?.credential;
    return credential && usableForMs(credential, this.context.nowMs()) > 0 ? credential : undefined;
  }

  #bundleDigest(): string {
    return Bun.CryptoHasher.hash("sha256", this.context.clusterCa() ?? "", "hex");
  }

  #use(credential: Credential): void {
    const [leaf] = parseCertificates(credential.pair?.certificatePem ?? "");
    const renewAtMs = momentOfLife(credential, this.context.nowMs(), renewalShare(credential));
    this.#active = { credential, leaf, renewAtMs };
  }
}
