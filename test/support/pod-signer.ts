/** A signer of PodCertificateRequests, and the volumes that use it. */
import type { Api, Json } from "./api.ts";
import { uniqueName } from "./cluster.ts";
import { Authority } from "./pki.ts";

const REQUESTS = "/apis/certificates.k8s.io/v1alpha1";
const HOUR_MS = 3_600_000;

export class PodSigner {
  readonly name = `example.com/${uniqueName("signer")}`;
  readonly #life = new AbortController();

  private constructor(
    private readonly api: Api,
    readonly authority: Authority,
  ) {}

  /** It publishes its CA in a ClusterTrustBundle, and signs until it is disposed of. */
  static async start(api: Api): Promise<PodSigner> {
    const signer = new PodSigner(api, await Authority.create("pods"));
    await api.create("/apis/certificates.k8s.io/v1beta1/clustertrustbundles", {
      metadata: { name: `${signer.name.replace("/", ":")}:1`, labels: { live: "yes" } },
      spec: { signerName: signer.name, trustBundle: signer.authority.cert },
    });
    signer.#run().catch((error) => signer.#life.signal.aborted || console.error(error));
    return signer;
  }

  /** With ca.pem, and for each type of key TYPE.pem. */
  volume(...keyTypes: string[]): Json {
    const { name: signerName } = this;
    const sources = [
      { clusterTrustBundle: { signerName, labelSelector: { matchLabels: { live: "yes" } }, path: "ca.pem" } },
      { clusterTrustBundle: { name: "absent", optional: true, path: "none.pem" } },
      ...keyTypes.map((keyType) => ({
        podCertificate: { signerName, keyType, credentialBundlePath: `${keyType}.pem` },
      })),
    ];
    return { name: "certificates", projected: { sources } };
  }

  async #run(): Promise<void> {
    const path = `${REQUESTS}/podcertificaterequests?fieldSelector=spec.signerName=${this.name}`;
    for await (const { type, object } of this.api.watch(path, this.#life.signal))
      if (type === "ADDED") await this.#sign(object);
  }

  async #sign({ metadata, spec }: Json): Promise<void> {
    const notBefore = new Date(metadata.creationTimestamp);
    const [beginRefreshAt, notAfter] = [1, 2].map((hours) => new Date(notBefore.getTime() + hours * HOUR_MS));
    const certificateChain = await this.authority.certify(
      Buffer.from(spec.pkixPublicKey, "base64"),
      notBefore,
      notAfter,
    );
    const conditions = [
      { type: "Issued", status: "True", reason: "Issued", message: "", lastTransitionTime: notBefore },
    ];
    await this.api.patch(
      `${REQUESTS}/namespaces/${metadata.namespace}/podcertificaterequests/${metadata.name}/status`,
      {
        status: { conditions, certificateChain, notBefore, beginRefreshAt, notAfter },
      },
    );
  }

  [Symbol.dispose](): void {
    this.#life.abort();
  }
}
