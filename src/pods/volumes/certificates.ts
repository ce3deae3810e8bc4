import type { Settings } from "../../config/settings.ts";
import type { Api } from "../../kube/api.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { Clock } from "../../system/clock.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import type { ProjectedFile } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodCertificates } from "../objects/pod-certificates.ts";
import type { TrustBundles } from "../objects/trust-bundles.ts";
import type { Projection } from "../spec/pod.ts";
import { certificateKey } from "../spec/traits.ts";

export interface CertificateParts {
  settings: Pick<Settings, "checkpointSecrets" | "metered">;
  clock: Clock;
  api: Api;
  view: NodeView;
}

type Stored = Pick<PodRecord, "trustBundles" | "podCertificates">;

/** The files of a pod's clusterTrustBundle and podCertificate sources. Each kind is loaded for the first that has one. */
export class Certificates {
  #trustBundles: TrustBundles | undefined;
  #podCertificates: PodCertificates | undefined;
  readonly #stored: Stored;

  constructor(
    private readonly parts: CertificateParts,
    private readonly handle: PodHandle,
    { trustBundles, podCertificates }: Stored,
  ) {
    this.#stored = { trustBundles, podCertificates: parts.settings.checkpointSecrets ? podCertificates : undefined };
  }

  get stored(): Stored {
    const own = this.parts.settings.checkpointSecrets ? this.#podCertificates?.stored : undefined;
    return {
      trustBundles: this.#trustBundles?.stored ?? this.#stored.trustBundles,
      podCertificates: own ?? this.#stored.podCertificates,
    };
  }

  get renewInMs(): number {
    return Math.min(this.#trustBundles?.renewInMs ?? Infinity, this.#podCertificates?.renewInMs ?? Infinity);
  }

  async filesOf(
    volumeName: string,
    source: Projection,
    warn: (error: unknown) => void,
    signal: AbortSignal,
  ): Promise<Pick<ProjectedFile, "path" | "data">[]> {
    const { clusterTrustBundle, podCertificate } = source;
    const key = certificateKey(volumeName, source);
    if (clusterTrustBundle) {
      const { TrustBundles } = await import("../objects/trust-bundles.ts");
      this.#trustBundles ??= new TrustBundles(this.parts, this.#stored.trustBundles);
      return [
        { path: clusterTrustBundle.path, data: await this.#trustBundles.get(key, clusterTrustBundle, warn, signal) },
      ];
    }
    if (!podCertificate) return [];
    const { PodCertificates } = await import("../objects/pod-certificates.ts");
    this.#podCertificates ??= new PodCertificates(this.parts, this.handle, this.#stored.podCertificates);
    const bundle = await this.#podCertificates.get(key, podCertificate, warn, signal);
    const chainAt = bundle.indexOf("-----BEGIN CERTIFICATE");
    return [
      { path: podCertificate.credentialBundlePath, data: bundle },
      { path: podCertificate.keyPath, data: bundle.slice(0, chainAt) },
      { path: podCertificate.certificateChainPath, data: bundle.slice(chainAt) },
    ].flatMap(({ path, data }) => (path ? { path, data } : []));
  }
}
