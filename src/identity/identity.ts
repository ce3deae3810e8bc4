import { basename, dirname } from "node:path";
import * as v from "valibot";
import { ConfigError } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import { leasePath } from "../kube/paths.ts";
import { TimeFile } from "../pki/time-file.ts";
import { TrustedTime } from "../pki/trusted-time.ts";
import { type Problem, problem } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import type { CredentialSource } from "../transport/access.ts";
import { Link } from "../transport/link.ts";
import type { DialOptions, Network } from "../transport/network.ts";
import { formatTime } from "../values/time.ts";
import type { CaStore } from "./ca-store.ts";
import { CSRS } from "./certificate-request.ts";
import type { Credential } from "./credential.ts";
import { CredentialManager, type CredentialManagerParts } from "./credential-manager.ts";
import { KubeconfigFile } from "./kubeconfig-file.ts";
import { Sources } from "./sources.ts";
import { CertificateStore } from "./store.ts";

export interface IdentityParts {
  settings: Settings;
  system: System;
  network: Network;
  /** Closes every link. */
  signal: AbortSignal;
  onStep?: DialOptions["onStep"];
}

/** A link, and the manager of the credential that it carries. */
export interface Client {
  link: Link;
  credentialManager: CredentialManager;
}

const NEAR_END = 0.8;

/** Who this device is to the cluster: its files, its credential, and the link that carries it. */
export class Identity {
  readonly nodeName: string;
  readonly metered: boolean;
  readonly bootstrap: KubeconfigFile | undefined;
  readonly sources: Sources;
  readonly credentialManager: CredentialManager;
  readonly link: Link;

  private constructor(
    private readonly parts: IdentityParts,
    readonly kubeconfig: KubeconfigFile,
    readonly store: CertificateStore,
    readonly time: TrustedTime,
    readonly timeFile: TimeFile,
    readonly caStore: CaStore | undefined,
  ) {
    const { settings, system } = parts;
    const { nodeName, bootstrapKubeconfig } = settings;
    this.nodeName = nodeName;
    this.metered = settings.metered;
    this.bootstrap = bootstrapKubeconfig
      ? new KubeconfigFile(system, bootstrapKubeconfig, "--bootstrap-kubeconfig", caStore)
      : undefined;
    const node = { store, caStore, bootstrap: this.bootstrap, renews: settings.rotateCertificates };
    this.sources = new Sources({ system, time: this.time, kubeconfig, execTimeoutMs: settings.execTimeout, node });
    const client = this.#client({
      ...{ sources: this.sources, kubeconfigPath: kubeconfig.path, signal: parts.signal },
      nodeName,
      remedy:
        bootstrapKubeconfig &&
        `limpet asks for a certificate with ${bootstrapKubeconfig}. If that file is gone, run \`limpet join\`.`,
      probe: (api, signal) => api.find(leasePath(nodeName), v.unknown(), signal),
    });
    this.link = client.link;
    this.credentialManager = client.credentialManager;
  }

  /** Touches neither the network nor a plugin. */
  static async open(parts: IdentityParts): Promise<Identity> {
    const { settings, system } = parts;
    const caStore = settings.caConfigMap && new (await import("./ca-store.ts")).CaStore(system.disk, settings.rootDir);
    const kubeconfig = new KubeconfigFile(system, settings.kubeconfig, "--kubeconfig", caStore);
    const certificate = (await kubeconfig.profile().catch(() => undefined))?.config.user.pair?.certificate;
    // A kubelet's kubeconfig leads to that kubelet's certificate folder.
    const inKubeletsFolder =
      certificate?.kind === "file" && basename(certificate.path) === "kubelet-client-current.pem";
    const folder = inKubeletsFolder && !settings.given.has("certDir") ? dirname(certificate.path) : settings.certDir;
    const timeFile = await TimeFile.load(system, settings.rootDir);
    const time = new TrustedTime(system.clock, timeFile.storedMs);
    return new Identity(parts, kubeconfig, new CertificateStore(system.disk, folder), time, timeFile, caStore);
  }

  /** Throws a `ConfigError` for a mistake in the files. A file that the agent can replace, or wait for, is not one. */
  async checkFiles(): Promise<void> {
    const { settings } = this.parts;
    const canBootstrap = Boolean(await this.bootstrap?.profile());
    const profile = await this.kubeconfig.profile().catch((error: unknown) => {
      if (!canBootstrap) throw error;
    });
    if (!profile && !this.bootstrap && settings.given.has("kubeconfig")) {
      const remedy = "Correct the path, run limpet join to write it, or give --bootstrap-kubeconfig.";
      throw new ConfigError("--kubeconfig", `there is no file ${settings.kubeconfig}`, remedy);
    }
    const certificate = profile?.config.user.pair?.certificate;
    const isStore = certificate?.kind === "file" && certificate.path === this.store.currentPath;
    if (!profile || isStore || this.bootstrap || (await this.store.previous()).length > 0) return;
    await this.kubeconfig.staticCredential(profile.config);
  }

  /** A link that carries the bootstrap credential, and lasts until the signal aborts. */
  async openBootstrap(signal: AbortSignal): Promise<Link> {
    const { link, credentialManager } = this.bootstrapClient(signal);
    await credentialManager.current(signal);
    credentialManager.run(signal, () => {}).catch(() => {});
    return link;
  }

  bootstrapClient(signal: AbortSignal): Client {
    const { system, settings } = this.parts;
    const kubeconfig = this.bootstrap ?? this.kubeconfig;
    const sources = new Sources({ system, time: this.time, kubeconfig, execTimeoutMs: settings.execTimeout });
    const probe = (api: Api, own: AbortSignal): Promise<unknown> => api.find(`${CSRS}/limpet`, v.unknown(), own);
    return this.#client({ sources, kubeconfigPath: kubeconfig.path, signal, probe });
  }

  /** When the credential will next be replaced, if limpet replaces it. */
  nextRenewalMs(credential: Credential): number | undefined {
    const atMs = credential.source === "exec" ? this.sources.exec?.refreshAtMs : this.sources.renewAtMs(credential);
    return Number.isFinite(atMs) ? atMs : undefined;
  }

  /** What is wrong with the device's clock, as far as the API server has shown. */
  clockProblem(): Problem | undefined {
    const credential = this.credentialManager.held?.credential;
    return this.time.problem(credential?.source === "exec" ? undefined : credential?.expiresMs);
  }

  /** A warning once the credential is in the last fifth of its life, or has less than `minLeftMs` to go. */
  expiryProblem(minLeftMs = 0): Problem | undefined {
    const credential = this.credentialManager.held?.credential;
    if (!credential?.expiresMs || credential.source === "exec") return undefined;
    const warnFromMs = Math.min(this.sources.momentOfLife(credential, NEAR_END), credential.expiresMs - minLeftMs);
    if (this.time.nowMs() < warnFromMs) return undefined;
    const renewed = this.nextRenewalMs(credential) !== undefined;
    return problem(
      "credential-expiring",
      `the credential in ${credential.location} expires at ${formatTime(credential.expiresMs)}`,
      renewed ? "Keep the agent running and connected, so that it can renew it. Check: kubectl get csr" : undefined,
    );
  }

  /** Each needs the other: the link asks for the credential, and the manager tests a new one on the link. */
  #client(own: Omit<CredentialManagerParts, "link" | "system" | "time" | "pollMs" | "execTimeoutMs">): Client {
    const { settings, system, network, onStep } = this.parts;
    const shared = { system, signal: own.signal, time: this.time, metered: settings.metered };
    const credentials: CredentialSource = {
      current: (signal) => credentialManager.current(signal),
      rejected: (access, signal) => credentialManager.rejected(access, signal),
      accepted: (access) => credentialManager.accepted(access),
    };
    const maxRedialMs = Math.min(14_000, Math.max(2000, 0.7 * settings.heartbeatMs));
    const link = new Link({ ...shared, network, onStep, credentials, maxRedialMs, apiServers: settings.apiServers });
    const credentialManager: CredentialManager = new CredentialManager({
      ...{ ...own, ...shared, link },
      execTimeoutMs: settings.execTimeout,
      pollMs: Math.min(10_000, settings.heartbeatMs),
    });
    return { link, credentialManager };
  }
}
