import type { Api } from "../kube/api.ts";
import { Informer } from "../kube/informer.ts";
import { hasStatus } from "../kube/status-error.ts";
import { parseCertificates } from "../pki/pem.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { hasCode, type Problem, problem } from "../problems/problem.ts";
import { IDLE_MS, Topic, Wakeup } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import { codeOf } from "../system/errors.ts";
import type { Log } from "../system/log.ts";
import type { System } from "../system/system.ts";
import type { NamespacedName } from "../values/names.ts";
import {
  bundleIn,
  type CaBundle,
  type ConfigMap,
  ConfigMapSchema,
  configMapsOf,
  forbidden,
  proveBundle,
} from "./ca-bundle.ts";
import type { CaStore } from "./ca-store.ts";
import type { Identity } from "./identity.ts";
import type { Profile } from "./kubeconfig-file.ts";
import { unwritable } from "./store.ts";

export interface CaFollowerParts {
  source: NamespacedName;
  store: CaStore;
  identity: Identity;
  api: Api;
  system: Pick<System, "clock" | "random" | "disk">;
  problems: ProblemBoard;
  log: Log;
}

/** `stored` means that the bundle is trusted, and would still be after a power cut or a rollback. */
type State =
  | { kind: "unread" }
  | { kind: "read"; configMap: ConfigMap | undefined }
  | { kind: "stored"; configMap: ConfigMap | undefined };

/** A bundle that could not be stored is trusted already, so trying again costs no handshake. */
const MAX_STORE_RETRY_MS = 60_000;

function sharesCa(a: string | undefined, b: string | undefined): boolean {
  if (!a || !b) return a === b;
  return parseCertificates(a).some((one) => parseCertificates(b).some((other) => one.raw.equals(other.raw)));
}

/** Follows the ConfigMap, and puts each bundle in the place of the trusted CAs once it has verified the API server. */
export class CaFollower {
  /** Published when `labels` may have changed. */
  readonly changed = new Topic();
  readonly #wakeup = new Wakeup();
  /** Each try of a refused bundle costs a handshake. */
  readonly #retries: Backoff;
  #state: State = { kind: "unread" };
  #storedId: string | undefined;
  #trustedCa: string | undefined;

  constructor(private readonly parts: CaFollowerParts) {
    const { credentialManager, link } = parts.identity;
    this.#retries = new Backoff(parts.system.random, 4000, IDLE_MS);
    // A new connection may have met the server's new certificate.
    link.connected.subscribe(this.#wakeup.ring);
    credentialManager.changed.subscribe(() => {
      const ca = credentialManager.offer.profile?.endpoint.ca;
      // Somebody has replaced the kubeconfig or the stored bundle.
      if (this.#state.kind === "stored" && ca !== this.#trustedCa) this.#saw(this.#state.configMap);
      parts.problems.report("ca issuer", this.#issuerProblem());
      this.changed.publish();
    });
  }

  /** For the Node. They are left as they are until the ConfigMap has been read. */
  labels(): Record<string, string> {
    const { credentialManager, sources } = this.parts.identity;
    const credential = credentialManager.held?.credential;
    if (!this.#storedId || !credential) return {};
    // A new certificate counts only once it is on disk.
    const isOld = sources.hasOtherIssuer(credential) || credential === sources.issued;
    return {
      "limpet/ca-bundle": this.#storedId,
      "limpet/issuer": credential.pair ? (isOld ? "old" : "first") : "none",
    };
  }

  watch(signal: AbortSignal): Promise<never> {
    const { api, system, source, identity, problems } = this.parts;
    const see = (configMap: ConfigMap | undefined): void => {
      if (this.#state.kind === "unread" || !Bun.deepEquals(configMap, this.#state.configMap)) this.#saw(configMap);
    };
    return new Informer<ConfigMap>(api, system, {
      path: configMapsOf(source),
      fieldSelector: `metadata.name=${source.name}`,
      schema: ConfigMapSchema,
      // A consistent read: a stale copy could bring back a CA that has left.
      notOlderThan: "",
      quiet: () => identity.link.current?.connection.protocol === "h2",
      onList: ([configMap]) => see(configMap),
      onEvent: (type, configMap) => see(type === "DELETED" ? undefined : configMap),
      onHealth: (error) => problems.report("ca watch", hasStatus(error, 403) ? forbidden(source).problem : undefined),
    }).run(signal);
  }

  async run(signal: AbortSignal): Promise<never> {
    const { system, problems } = this.parts;
    for (;;) {
      const state = this.#state;
      let mostMs = IDLE_MS;
      try {
        if (state.kind === "read") await this.#adopt(state, signal);
      } catch (error) {
        signal.throwIfAborted();
        if (hasCode(error, "state-unwritable")) mostMs = MAX_STORE_RETRY_MS;
        // The heartbeat reports an outage.
        if (hasCode(error, "ca-bundle-unusable", "state-unwritable")) {
          problems.report("ca bundle", { ...error.problem, severity: "warning" });
        }
      }
      const waitMs = this.#state.kind === "read" ? Math.min(mostMs, this.#retries.nextMs()) : IDLE_MS;
      await this.#wakeup.wait(system.clock, waitMs, signal);
    }
  }

  #saw(configMap: ConfigMap | undefined): void {
    this.#state = { kind: "read", configMap };
    this.#retries.reset();
    this.#wakeup.ring();
  }

  async #adopt(state: State & { kind: "read" }, signal: AbortSignal): Promise<void> {
    const { identity, source, problems, log } = this.parts;
    const { credentialManager, link } = identity;
    const bundle = bundleIn(state.configMap, source);
    const { profile, kubeconfigUnusable } = credentialManager.offer;
    // Only the server that the present CAs verify can prove a bundle. One that only the bundle verifies may be anyone.
    if (!profile || kubeconfigUnusable || !link.current) return;
    await proveBundle(bundle, source, link, profile.endpoint, signal);
    if (this.#state !== state) return;
    if (bundle.pem !== profile.endpoint.ca) log.info("trusting a new CA bundle", { bundle: bundle.id });
    await this.#store(bundle, profile).finally(() => credentialManager.refresh());
    if (this.#state !== state) return;
    this.#state = { ...state, kind: "stored" };
    [this.#storedId, this.#trustedCa] = [bundle.id, bundle.pem];
    problems.report("ca bundle", undefined);
    this.changed.publish();
  }

  async #store({ pem }: CaBundle, profile: Profile): Promise<void> {
    const { store, identity, system } = this.parts;
    const bootstrap = await identity.bootstrap?.profile().catch(() => undefined);
    // A bootstrap kubeconfig for another cluster keeps its own CA.
    const ofThisCluster = bootstrap && sharesCa(bootstrap.endpoint.ca, profile.endpoint.ca) ? [bootstrap.ownCa] : [];
    await store.save(pem, [profile.ownCa, ...ofThisCluster]).catch((error: unknown) => {
      throw unwritable(store.path, error);
    });
    // Version 0.1.0 and kubectl know only the kubeconfig.
    await identity.kubeconfig.replaceCa(pem, identity.store.currentPath).catch((error: unknown) => {
      throw unwritable(identity.kubeconfig.path, error);
    });
    // The labels vouch for the certificate too, which an agent that was killed may have stored and not synced.
    const { folder } = identity.store;
    await system.disk.sync(folder).catch((error: unknown) => {
      if (codeOf(error) !== "ENOENT") throw unwritable(folder, error);
    });
  }

  #issuerProblem(): Problem | undefined {
    const { credentialManager, sources } = this.parts.identity;
    const credential = credentialManager.held?.credential;
    if (!credential || !sources.hasOtherIssuer(credential)) return undefined;
    const message = `the certificate in ${credential.location} was not issued by the first CA of the bundle`;
    return Number.isFinite(sources.renewAtMs(credential))
      ? problem("issuer-not-first", message)
      : problem("issuer-not-first", message, "Replace it before its CA leaves the cluster: limpet does not renew it.");
  }
}
