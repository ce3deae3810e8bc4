import { basename, dirname } from "node:path";
import * as v from "valibot";
import { ConfigError } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import { leasePath } from "../kube/paths.ts";
import { type Problem, problem } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import { describeSkew } from "../transport/clock-diagnosis.ts";
import { ClusterTime } from "../transport/cluster-time.ts";
import type { Link } from "../transport/link.ts";
import type { DialOptions, Network } from "../transport/network.ts";
import { formatTime } from "../values/time.ts";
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

const SKEW_WARNING_MS = 30_000;
const SKEW_WRONG_MS = 30 * 86_400_000;
const NEAR_END = 0.8;

/** Who this device is to the cluster: its files, its credential, and the link that carries it. */
export class Identity {
  readonly nodeName: string;
  readonly metered: boolean;
  readonly time: ClusterTime;
  readonly bootstrap: KubeconfigFile | undefined;
  readonly sources: Sources;
  readonly credentialManager: CredentialManager;

  private constructor(
    private readonly parts: IdentityParts,
    readonly kubeconfig: KubeconfigFile,
    readonly store: CertificateStore,
  ) {
    const { settings, system } = parts;
    const { nodeName, bootstrapKubeconfig } = settings;
    this.nodeName = nodeName;
    this.metered = settings.metered;
    this.time = new ClusterTime(system.clock);
    this.bootstrap = bootstrapKubeconfig
      ? new KubeconfigFile(system, bootstrapKubeconfig, "--bootstrap-kubeconfig")
      : undefined;
    const node = { store, bootstrap: this.bootstrap, renews: settings.rotateCertificates };
    this.sources = new Sources({ system, time: this.time, kubeconfig, execTimeoutMs: settings.execTimeout, node });
    this.credentialManager = new CredentialManager({
      ...this.#managerParts(this.sources, kubeconfig, parts.signal),
      nodeName,
      remedy:
        bootstrapKubeconfig &&
        `limpet asks for a certificate with ${bootstrapKubeconfig}. If that file is gone, run limpet join.`,
      probe: (api, signal) => api.find(leasePath(nodeName), v.unknown(), signal),
    });
  }

  get link(): Link {
    return this.credentialManager.link;
  }

  /** Touches neither the network nor a plugin. */
  static async open(parts: IdentityParts): Promise<Identity> {
    const { settings, system } = parts;
    const kubeconfig = new KubeconfigFile(system, settings.kubeconfig, "--kubeconfig");
    const certificate = (await kubeconfig.profile().catch(() => undefined))?.config.user.pair?.certificate;
    // A kubelet's kubeconfig leads to that kubelet's certificate folder.
    const inKubeletsFolder =
      certificate?.kind === "file" && basename(certificate.path) === "kubelet-client-current.pem";
    const folder = inKubeletsFolder && !settings.given.has("certDir") ? dirname(certificate.path) : settings.certDir;
    return new Identity(parts, kubeconfig, new CertificateStore(system.disk, folder));
  }

  /** Throws the `ConfigError` for a mistake in the files. What the agent can mend or wait for is no mistake. */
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
    const credentialManager = this.bootstrapCredentials(signal);
    await credentialManager.current(signal);
    credentialManager.run(signal, () => {}).catch(() => {});
    return credentialManager.link;
  }

  bootstrapCredentials(signal: AbortSignal): CredentialManager {
    const { system, settings } = this.parts;
    const kubeconfig = this.bootstrap ?? this.kubeconfig;
    const sources = new Sources({ system, time: this.time, kubeconfig, execTimeoutMs: settings.execTimeout });
    const probe = (api: Api, own: AbortSignal): Promise<unknown> => api.find(`${CSRS}/limpet`, v.unknown(), own);
    return new CredentialManager({ ...this.#managerParts(sources, kubeconfig, signal), probe });
  }

  /** When the credential will next be replaced, if limpet replaces it. */
  nextRenewalMs(credential: Credential): number | undefined {
    const atMs = credential.source === "exec" ? this.sources.exec?.refreshAtMs : this.sources.renewAtMs(credential);
    return Number.isFinite(atMs) ? atMs : undefined;
  }

  /** What is wrong with the device's clock, as far as the API server has shown. */
  clockProblem(): Problem | undefined {
    const skewMs = this.time.skewMs() ?? 0;
    if (Math.abs(skewMs) < SKEW_WARNING_MS) return undefined;
    const wallMs = this.parts.system.clock.wallMs();
    const expiresMs = this.credentialManager.held?.credential.expiresMs ?? Number.POSITIVE_INFINITY;
    const looksExpired = wallMs >= expiresMs && this.credentialManager.held?.credential.source !== "exec";
    return problem(
      looksExpired || Math.abs(skewMs) > SKEW_WRONG_MS ? "clock-wrong" : "clock-skew",
      describeSkew(wallMs, skewMs),
    );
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

  #managerParts(
    sources: Sources,
    kubeconfig: KubeconfigFile,
    signal: AbortSignal,
  ): Omit<CredentialManagerParts, "probe"> {
    const { settings, system, network, onStep } = this.parts;
    return {
      ...{ system, network, sources, signal, onStep, time: this.time, kubeconfigPath: kubeconfig.path },
      execTimeoutMs: settings.execTimeout,
      metered: settings.metered,
      pollMs: Math.min(10_000, settings.heartbeatMs),
      maxRedialMs: Math.min(14_000, Math.max(2000, 0.7 * settings.heartbeatMs)),
    };
  }
}
