import type { NodeContext } from "../context.ts";
import { TlsFiles } from "./files.ts";
import { SelfSignedCertificate } from "./self-signed.ts";
import type { ServingCertificate } from "./serving-certificate.ts";

export interface Material {
  /** `undefined` if the files that the settings name have never been usable. */
  pair: { certificatePem: string; keyPem: string } | undefined;
  /** Without one, no client certificate is accepted. */
  clientCa: string | undefined;
}

const FRESH_MS = 1000;

/**
 * The certificate and CA for new handshakes. They are read on demand, so rotation needs no restart and an idle port
 * costs nothing.
 */
export class TlsMaterial {
  readonly #files: TlsFiles;
  readonly #selfSigned: SelfSignedCertificate;
  #latest: Promise<Material> | undefined;
  #staleAtMs = 0;

  constructor(
    private readonly context: NodeContext,
    private readonly issued: ServingCertificate | undefined,
  ) {
    this.#files = new TlsFiles(context);
    this.#selfSigned = new SelfSignedCertificate(context);
  }

  current(): Promise<Material> {
    const { clock } = this.context.system;
    if (this.#latest && clock.monotonicMs() < this.#staleAtMs) return this.#latest;
    this.#staleAtMs = Number.POSITIVE_INFINITY;
    this.#latest = this.#gather().finally(() => {
      this.#staleAtMs = clock.monotonicMs() + FRESH_MS;
    });
    return this.#latest;
  }

  async #gather(): Promise<Material> {
    const { settings, clusterCa } = this.context;
    await this.#files.read();
    return {
      pair: this.issued?.pair ?? (settings.tlsCertFile ? this.#files.pair : await this.#selfSigned.current()),
      clientCa: settings["authentication.x509.clientCAFile"] ? this.#files.clientCa : clusterCa(),
    };
  }
}
