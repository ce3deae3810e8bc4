import type { Api } from "../../kube/api.ts";
import { Informer } from "../../kube/informer.ts";
import { hasStatus } from "../../kube/status-error.ts";
import { parseCertificates } from "../../pki/pem.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { hasCode, type Problem, problem } from "../../problems/problem.ts";
import { IDLE_MS, Topic, Wakeup } from "../../system/async.ts";
import { Backoff } from "../../system/backoff.ts";
import type { Log } from "../../system/log.ts";
import type { System } from "../../system/system.ts";
import type { NamespacedName } from "../../values/names.ts";
import type { CertificateManager } from "../certificates/manager.ts";
import type { NodeClient } from "../node-client.ts";
import type { LoadedKubeconfig } from "../sources/kubeconfig-file.ts";
import { unwritable } from "../store.ts";
import {
  bundleIn,
  type CaBundle,
  type ConfigMap,
  ConfigMapSchema,
  configMapsOf,
  forbidden,
  proveBundle,
} from "./ca-bundle.ts";

export interface CaFollowerParts {
  source: NamespacedName;
  client: Pick<NodeClient, "link" | "credentials" | "sources" | "files">;
  certificates: Pick<CertificateManager, "isSaved" | "endPause">;
  api: Api;
  system: Pick<System, "clock" | "random">;
  problems: ProblemBoard;
  log: Log;
}

/** `stored` means that the bundle is trusted, and would still be after a power cut. */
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
    const { credentials, link } = parts.client;
    this.#retries = new Backoff(parts.system.random, 4000, IDLE_MS);
    // A new connection may have met the server's new certificate.
    link.connected.subscribe(this.#wakeup.ring);
    credentials.changed.subscribe(() => {
      const ca = credentials.available.kubeconfig?.endpoint.ca;
      // Somebody has replaced the kubeconfig or the stored bundle.
      if (this.#state.kind === "stored" && ca !== this.#trustedCa) this.#saw(this.#state.configMap);
      parts.problems.report("ca issuer", this.#issuerProblem());
      this.changed.publish();
    });
  }

  /** For the Node. They are left as they are until the ConfigMap has been read. */
  labels(): Record<string, string> {
    const { credentials, sources } = this.parts.client;
    const credential = credentials.active?.credential;
    if (!this.#storedId || !credential) return {};
    // A new certificate counts only once it is on disk.
    const isStored = credentials.available.stored?.id === credential.id && this.parts.certificates.isSaved;
    const isOld = sources.hasOtherIssuer(credential) || (credential.source === "store" && !isStored);
    return {
      "limpet/ca-bundle": this.#storedId,
      "limpet/issuer": credential.pair ? (isOld ? "old" : "first") : "none",
    };
  }

  watch(signal: AbortSignal): Promise<never> {
    const { api, system, source, problems } = this.parts;
    const see = (configMap: ConfigMap | undefined): void => {
      if (this.#state.kind === "unread" || !Bun.deepEquals(configMap, this.#state.configMap)) this.#saw(configMap);
    };
    return new Informer<ConfigMap>(api, system, {
      path: configMapsOf(source),
      fieldSelector: `metadata.name=${source.name}`,
      schema: ConfigMapSchema,
      // A consistent read: a stale copy could bring back a CA that has left.
      notOlderThan: "",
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
    const { client, certificates, source, problems, log } = this.parts;
    const { credentials, link } = client;
    const bundle = bundleIn(state.configMap, source);
    const { kubeconfig, isKubeconfigUsable } = credentials.available;
    // Only the server that the present CAs verify can prove a bundle. One that only the bundle verifies may be anyone.
    if (!kubeconfig || !isKubeconfigUsable || !link.current) return;
    await proveBundle(bundle, source, link, kubeconfig.endpoint, signal);
    if (this.#state !== state) return;
    const isNew = bundle.pem !== kubeconfig.endpoint.ca;
    if (isNew) log.info("trusting a new CA bundle", { bundle: bundle.id });
    await this.#store(bundle, kubeconfig).finally(async () => {
      await credentials.refresh();
      // The cluster may have begun to sign with the new bundle's first CA.
      if (isNew) certificates.endPause();
    });
    if (this.#state !== state) return;
    this.#state = { ...state, kind: "stored" };
    [this.#storedId, this.#trustedCa] = [bundle.id, bundle.pem];
    problems.report("ca bundle", undefined);
    this.changed.publish();
  }

  async #store({ pem }: CaBundle, own: LoadedKubeconfig): Promise<void> {
    const { caStore, bootstrap } = this.parts.client.files;
    const other = await bootstrap?.load().catch(() => undefined);
    // A bootstrap kubeconfig for another cluster keeps its own CA.
    const ofThisCluster = other && sharesCa(other.endpoint.ca, own.endpoint.ca) ? [other.ownCa] : [];
    await caStore.save(pem, [own.ownCa, ...ofThisCluster]).catch((error: unknown) => {
      throw unwritable(caStore.path, error);
    });
  }

  #issuerProblem(): Problem | undefined {
    const { credentials, sources } = this.parts.client;
    const credential = credentials.active?.credential;
    if (!credential || !sources.hasOtherIssuer(credential)) return undefined;
    const message = `the certificate in ${credential.location} was not issued by the first CA of the bundle`;
    return Number.isFinite(sources.renewAtMs(credential))
      ? problem("issuer-not-first", message)
      : problem("issuer-not-first", message, "Replace it before its CA leaves the cluster: limpet does not renew it.");
  }
}
