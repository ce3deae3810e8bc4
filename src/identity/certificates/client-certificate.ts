import { Api } from "../../kube/api.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import type { Clock } from "../../system/clock.ts";
import type { Credential } from "../credential.ts";
import type { NodeClient } from "../node-client.ts";
import type { LoadedKubeconfig } from "../sources/kubeconfig-file.ts";
import type { CertificateStore } from "../store.ts";
import type { CertificateUse, Renewal } from "./manager.ts";
import { CLIENT_SIGNER } from "./request.ts";

/** The deadline is compared with the clock this often, because a sleep would miss a clock step or a suspend. */
const RECHECK_MS = 30_000;
/** How long the API server may reject a new certificate before it is asked for again. */
const CONFIRM_MS = 600_000;

/** A node renews with its own certificate while that works. Otherwise only the bootstrap credential gets it back in. */
export class ClientCertificate implements CertificateUse {
  readonly name = "certificate";
  readonly signer = CLIENT_SIGNER;
  readonly store: CertificateStore;

  constructor(
    private readonly client: NodeClient,
    private readonly clock: Clock,
  ) {
    this.store = client.files.store;
  }

  renewal(): Renewal | undefined {
    const { credentials, sources, time, link } = this.client;
    const { active, available } = credentials;
    if (!active || active.verdict === "rejected")
      return available.kubeconfig ? this.#byBootstrap(undefined) : undefined;
    // Until the server has answered, the only date is the device's, which may be wrong.
    if (active.verdict === "untried") return undefined;
    const { credential } = active;
    const isLost = credential.source === "store" && available.credentials.every(({ id }) => id !== credential.id);
    const renewAtMs = sources.renewAtMs(credential);
    if (renewAtMs === Infinity) return isLost ? this.#byBootstrap(credential) : undefined;
    if (renewAtMs > time.nowMs() && !isLost && credential.source !== "previous") return undefined;
    return { via: "self", replaces: credential, connect: async () => new Api(link, this.clock, link.connected) };
  }

  recheckInMs(): number {
    const { credentials, sources, time } = this.client;
    const dueInMs = credentials.active ? sources.renewAtMs(credentials.active.credential) - time.nowMs() : 0;
    return dueInMs > 0 ? Math.min(dueInMs, RECHECK_MS) : RECHECK_MS;
  }

  adopt(issued: Credential, signal: AbortSignal): Promise<void> {
    return this.client.credentials.adopt(issued, signal);
  }

  async confirm(issued: Credential, signal: AbortSignal): Promise<boolean> {
    const { credentials } = this.client;
    const endMs = this.clock.monotonicMs() + CONFIRM_MS;
    while (credentials.active?.verdict !== "accepted" && this.clock.monotonicMs() < endMs) {
      await credentials.changed.next(this.clock, RECHECK_MS, signal);
    }
    return credentials.active?.verdict === "accepted" && credentials.active.credential.id === issued.id;
  }

  async save(justSaved: Renewal | undefined): Promise<void> {
    const { credentials, files } = this.client;
    const model = await this.#kubeconfigModel(justSaved?.via === "bootstrap");
    if (model) await files.kubeconfig.write(model.endpoint, model.config.cluster.proxy, this.store.currentPath);
    if (model || justSaved) await credentials.refresh();
  }

  explain(found: Problem, { via }: Renewal): Problem | undefined {
    if (via === "self") return found;
    // kubeadm deletes the bootstrap file after a join. What the device needs then is reported with its credentials.
    if (found.code === "credential-missing") return undefined;
    if (found.code !== "credential-rejected") return found;
    const message = `the API server rejects the bootstrap credential in ${this.client.files.bootstrap?.path}`;
    return problem(found.code, message, "Put a new token there (kubeadm token create), or run `limpet join`.");
  }

  #byBootstrap(replaces: Credential | undefined): Renewal | undefined {
    const connect = async (signal: AbortSignal): Promise<Api> => {
      const { link, credentials } = this.client.openBootstrap(signal);
      await credentials.current(signal);
      credentials.run(signal, () => {}).catch(() => {});
      return new Api(link, this.clock, link.connected);
    };
    return this.client.files.bootstrap && { via: "bootstrap", replaces, connect };
  }

  /** The bootstrap kubeconfig, if the node's own should be copied from it: the node has none, or one for another server or CA. */
  async #kubeconfigModel(justBootstrapped: boolean): Promise<LoadedKubeconfig | undefined> {
    const { credentials, files } = this.client;
    const { kubeconfig, isKubeconfigUsable } = credentials.available;
    if (!kubeconfig) return undefined;
    if (!isKubeconfigUsable && kubeconfig.config.file === files.bootstrap?.path) {
      return credentials.active?.credential.source === "store" ? kubeconfig : undefined;
    }
    // A plugin or a token file is the operator's own arrangement, and may work again.
    if (!justBootstrapped || kubeconfig.config.user.exec || kubeconfig.config.user.tokenFile) return undefined;
    const model = await files.bootstrap?.load().catch(() => undefined);
    const { server, ca } = kubeconfig.endpoint;
    return model?.endpoint.server.href === server.href && model.endpoint.ca === ca ? undefined : model;
  }
}
