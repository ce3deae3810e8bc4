import type { TrustedTime } from "../../pki/trusted-time.ts";
import { type Problem, ProblemError, problem } from "../../problems/problem.ts";
import type { System } from "../../system/system.ts";
import { NODE_USER_PREFIX } from "../../values/names.ts";
import { type Credential, momentOfLife, renewalShare } from "../credential.ts";
import type { IdentityFiles } from "../files.ts";
import { pluginOf } from "./exec-plugin.ts";
import { ExecSource } from "./exec-source.ts";
import type { KubeconfigFile, LoadedKubeconfig } from "./kubeconfig-file.ts";
import { whyUnusable } from "./why-unusable.ts";

/** What the disk and the plugin have at one moment. */
export interface Available {
  /** The last kubeconfig that could be read, or else the bootstrap kubeconfig. */
  kubeconfig: LoadedKubeconfig | undefined;
  /** False while the kubeconfig is missing or damaged. */
  isKubeconfigUsable: boolean;
  /** Most wanted first. */
  credentials: Credential[];
  /** The store's current one. */
  stored: Credential | undefined;
  /** Why a credential could not be read. */
  faults: ProblemError[];
  warnings: Problem[];
}

export const NOTHING_AVAILABLE: Available = {
  kubeconfig: undefined,
  isKubeconfigUsable: false,
  credentials: [],
  stored: undefined,
  faults: [],
  warnings: [],
};

export interface SourceParts {
  system: System;
  time: TrustedTime;
  kubeconfig: KubeconfigFile;
  execTimeoutMs: number;
  /** Absent for a credential that does not belong to a node, and is never stored. */
  node?: { files: IdentityFiles; renews: boolean };
}

/** Every place that a credential can come from, in order of preference. */
export class Sources {
  #exec: ExecSource | undefined;
  #loaded: LoadedKubeconfig | undefined;
  #firstSeenMs = new Map<string, number>();

  constructor(private readonly parts: SourceParts) {}

  get exec(): ExecSource | undefined {
    return this.#exec;
  }

  /** `issued` is not in the store yet. The store's older pairs are read only if no other credential passes `isGood`. */
  async gather(
    issued: Credential | undefined,
    isGood: (credential: Credential) => boolean,
    signal: AbortSignal,
  ): Promise<Available> {
    const { kubeconfig, node, time } = this.parts;
    const faults: ProblemError[] = [];
    const noting = <T>(work: Promise<T> | undefined): Promise<T | undefined> | undefined =>
      work?.catch((error: unknown) => {
        if (!(error instanceof ProblemError) || signal.aborted) throw error;
        faults.push(error);
        return undefined;
      });
    const read = await noting(kubeconfig.load());
    const vanished = node && this.#loaded && !read && faults.length === 0;
    this.#loaded = read ?? this.#loaded;
    const loaded = this.#loaded ?? (await noting(node?.files.bootstrap?.load()));
    const own = this.#loaded && (await noting(this.#own(this.#loaded, signal)));
    if (this.#exec?.failure) faults.push(this.#exec.failure);
    const stored = await noting(node?.files.store.current());

    const found = [issued, own, stored].filter((credential) => credential !== undefined);
    if (node && !found.some(isGood)) found.push(...(await node.files.store.previous()));
    const nowMs = time.nowMs();
    this.#firstSeenMs = new Map(found.map(({ id }) => [id, this.#firstSeenMs.get(id) ?? nowMs]));
    // A certificate that the operator supplied comes first until it is due for renewal. After that, the store's does.
    const outlived = (credential: Credential): number =>
      Number(credential === own && this.renewAtMs(credential) <= nowMs);
    const credentials = found
      .filter((credential, at) => found.findIndex(({ id }) => id === credential.id) === at)
      .sort((a, b) => (b.source === "previous" || a.source === "previous" ? 0 : outlived(a) - outlived(b)));
    const warnings = loaded ? warningsOf(loaded) : [];
    if (vanished)
      warnings.push(problem("kubeconfig-missing", `${kubeconfig.path} is gone; what it held is still in use`));
    return { kubeconfig: loaded, isKubeconfigUsable: read !== undefined, credentials, stored, faults, warnings };
  }

  /** Why nothing that is available can be used. */
  whyUnusable(available: Available, lastUsed: Credential | undefined, nodeName: string | undefined): ProblemError {
    const { kubeconfig, node, time } = this.parts;
    const paths = { kubeconfig: kubeconfig.path, bootstrap: node?.files.bootstrap?.path };
    return (
      available.faults[0] ??
      whyUnusable(available.kubeconfig, available.credentials[0] ?? lastUsed, paths, nodeName, time.nowMs())
    );
  }

  /** When the credential will next be replaced, if limpet replaces it. */
  nextRenewalMs(credential: Credential): number | undefined {
    const atMs = credential.source === "exec" ? this.#exec?.refreshAtMs : this.renewAtMs(credential);
    return Number.isFinite(atMs) ? atMs : undefined;
  }

  /** When a CSR should replace the credential, by the cluster's clock. Infinite for one that limpet does not renew. */
  renewAtMs(credential: Credential): number {
    const isNodes = credential.subject?.startsWith(NODE_USER_PREFIX) && !credential.token;
    if (!this.parts.node?.renews || !isNodes || credential.source === "exec") return Number.POSITIVE_INFINITY;
    return this.momentOfLife(credential, this.hasOtherIssuer(credential) ? 0 : renewalShare(credential));
  }

  /** With `--ca-config-map`, whether it is a certificate that the first CA of the bundle did not issue. */
  hasOtherIssuer(credential: Credential): boolean {
    return this.parts.node?.files.caStore.hasOtherIssuer(credential, this.#loaded?.endpoint.ca) ?? false;
  }

  momentOfLife(credential: Credential, share: number): number {
    return momentOfLife(credential, this.#firstSeenMs.get(credential.id) ?? this.parts.time.nowMs(), share);
  }

  async #own({ config, endpoint }: LoadedKubeconfig, signal: AbortSignal): Promise<Credential | undefined> {
    const { system, time, kubeconfig, execTimeoutMs, node } = this.parts;
    const { exec, pair, token, tokenFile } = config.user;
    if (exec && !pair && !token && !tokenFile) {
      const plugin = pluginOf(exec, config, endpoint);
      if (!this.#exec || !Bun.deepEquals(this.#exec.plugin, plugin)) {
        this.#exec = new ExecSource(system, time, plugin, execTimeoutMs);
      }
      await this.#exec.refresh(signal);
      return this.#exec.credential;
    }
    this.#exec = undefined;
    if (pair?.certificate.kind === "file" && pair.certificate.path === node?.files.store.currentPath) return undefined;
    // Plain HTTP carries no credential, as with `kubectl proxy`: whatever listens there adds its own.
    if (endpoint.server.protocol === "http:") return NO_CREDENTIAL;
    return kubeconfig.staticCredential(config);
  }
}

const NO_CREDENTIAL: Credential = {
  id: "none",
  source: "kubeconfig",
  location: "plain HTTP",
  pair: undefined,
  token: undefined,
  subject: undefined,
  notBeforeMs: undefined,
  expiresMs: undefined,
};

function warningsOf({ config: { user }, endpoint }: LoadedKubeconfig): Problem[] {
  const warnings: Problem[] = [];
  if (user.exec && (user.pair || user.token || user.tokenFile)) {
    const winner = user.pair ? "client certificate" : "token";
    warnings.push(
      problem(
        "exec-plugin-disabled",
        `${user.where}: the ${winner} beside exec disables the plugin ${user.exec.command}`,
      ),
    );
  }
  if (endpoint.insecure || endpoint.server.protocol === "http:") {
    warnings.push(
      problem("tls-unverified", `${endpoint.server.origin} is not verified, so anyone on the way can pose as it`),
    );
  }
  return warnings;
}
