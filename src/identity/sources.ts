import type { TrustedTime } from "../pki/trusted-time.ts";
import { type Problem, ProblemError, problem } from "../problems/problem.ts";
import type { System } from "../system/system.ts";
import { NODE_USER_PREFIX } from "../values/names.ts";
import type { CaStore } from "./ca-store.ts";
import { type Credential, momentOfLife, renewalShare } from "./credential.ts";
import { pluginOf } from "./exec-plugin.ts";
import { ExecSource } from "./exec-source.ts";
import type { KubeconfigFile, Profile } from "./kubeconfig-file.ts";
import type { CertificateStore } from "./store.ts";

/** What the disk and the plugin offer at one moment. */
export interface Offer {
  /** The last kubeconfig that could be read. */
  profile: Profile | undefined;
  /** The kubeconfig is missing or unusable now, so `profile` is an earlier one or the bootstrap kubeconfig's. */
  kubeconfigUnusable: boolean;
  /** Most wanted first. */
  credentials: Credential[];
  /** Why a credential could not be read. */
  faults: ProblemError[];
  warnings: Problem[];
}

export interface SourceParts {
  system: System;
  time: TrustedTime;
  kubeconfig: KubeconfigFile;
  execTimeoutMs: number;
  /** Absent for the bootstrap credential, which does not belong to a node and is never stored. */
  node?: {
    store: CertificateStore;
    bootstrap: KubeconfigFile | undefined;
    caStore: CaStore | undefined;
    renews: boolean;
  };
}

/** Every place that a credential can come from, in order of preference. */
export class Sources {
  /** A certificate that has been issued and is not in the store yet. */
  issued: Credential | undefined;
  #exec: ExecSource | undefined;
  #profile: Profile | undefined;
  #firstSeenMs = new Map<string, number>();

  constructor(private readonly parts: SourceParts) {}

  get exec(): ExecSource | undefined {
    return this.#exec;
  }

  /** The store's older pairs are read only if no other credential passes `isGood`. */
  async gather(isGood: (credential: Credential) => boolean, signal: AbortSignal): Promise<Offer> {
    const { kubeconfig, node, time } = this.parts;
    const faults: ProblemError[] = [];
    const noting = <T>(work: Promise<T> | undefined): Promise<T | undefined> | undefined =>
      work?.catch((error: unknown) => {
        if (!(error instanceof ProblemError) || signal.aborted) throw error;
        faults.push(error);
        return undefined;
      });
    const read = await noting(kubeconfig.profile());
    const vanished = node && this.#profile && !read && faults.length === 0;
    this.#profile = read ?? this.#profile;
    const profile = this.#profile ?? (await noting(node?.bootstrap?.profile()));
    const own = this.#profile && (await noting(this.#own(this.#profile, signal)));
    if (this.#exec?.failure) faults.push(this.#exec.failure);
    const stored = await noting(node?.store.current());

    const found = [this.issued, own, stored].filter((credential) => credential !== undefined);
    if (node && !found.some(isGood)) found.push(...(await node.store.previous()));
    const nowMs = time.nowMs();
    this.#firstSeenMs = new Map(found.map(({ id }) => [id, this.#firstSeenMs.get(id) ?? nowMs]));
    // A certificate that the operator supplied comes first until it is due for renewal. After that, the store's does.
    const outlived = (credential: Credential): number =>
      Number(credential === own && this.renewAtMs(credential) <= nowMs);
    const credentials = found
      .filter((credential, at) => found.findIndex(({ id }) => id === credential.id) === at)
      .sort((a, b) => (b.source === "previous" || a.source === "previous" ? 0 : outlived(a) - outlived(b)));
    const warnings = profile ? warningsOf(profile) : [];
    if (vanished)
      warnings.push(problem("kubeconfig-missing", `${kubeconfig.path} is gone; what it held is still in use`));
    return { profile, kubeconfigUnusable: !read, credentials, faults, warnings };
  }

  /** When a CSR should replace the credential, by the cluster's clock. Infinite for one that limpet does not renew. */
  renewAtMs(credential: Credential): number {
    const isNodes = credential.subject?.startsWith(NODE_USER_PREFIX) && !credential.token;
    if (!this.parts.node?.renews || !isNodes || credential.source === "exec") return Number.POSITIVE_INFINITY;
    return this.momentOfLife(credential, this.hasOtherIssuer(credential) ? 0 : renewalShare(credential));
  }

  /** With `--ca-config-map`, whether it is a certificate that the first CA of the bundle did not issue. */
  hasOtherIssuer(credential: Credential): boolean {
    return this.parts.node?.caStore?.hasOtherIssuer(credential, this.#profile?.endpoint.ca) ?? false;
  }

  momentOfLife(credential: Credential, share: number): number {
    return momentOfLife(credential, this.#firstSeenMs.get(credential.id) ?? this.parts.time.nowMs(), share);
  }

  async #own({ config, endpoint }: Profile, signal: AbortSignal): Promise<Credential | undefined> {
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
    if (pair?.certificate.kind === "file" && pair.certificate.path === node?.store.currentPath) return undefined;
    // Plain HTTP carries no credential, as with `kubectl proxy`: whatever listens there adds its own.
    if (endpoint.server.protocol === "http:") return NO_CREDENTIAL;
    return kubeconfig.staticCredential(config);
  }
}

const NO_CREDENTIAL: Credential = {
  ...{ id: "none", source: "kubeconfig", location: "plain HTTP", pair: undefined, token: undefined },
  ...{ subject: undefined, notBeforeMs: undefined, expiresMs: undefined },
};

function warningsOf({ config: { user }, endpoint }: Profile): Problem[] {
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
