import { joinCertificates, type Pair, pairOf, parseCertificates, parsePrivateKey } from "../../pki/pem.ts";
import { ProblemError, problemOf } from "../../problems/problem.ts";
import { reasonOf } from "../../system/errors.ts";
import { MAX_FILE_BYTES } from "../../values/yaml.ts";
import type { NodeContext } from "../context.ts";

/**
 * The certificate and the client CA that the settings name. While a file is unusable, its last good content is used.
 */
export class TlsFiles {
  pair: Pair | undefined;
  clientCa: string | undefined;

  constructor(private readonly context: NodeContext) {}

  async read(): Promise<void> {
    const { tlsCertFile, tlsPrivateKeyFile, "authentication.x509.clientCAFile": caFile } = this.context.settings;
    if (tlsCertFile && tlsPrivateKeyFile) {
      await this.#reporting("serving pair", async () => {
        const chain = await this.#parse("tlsCertFile", tlsCertFile, parseCertificates);
        this.pair = await this.#parse("tlsPrivateKeyFile", tlsPrivateKeyFile, (it) =>
          pairOf(chain, parsePrivateKey(it)),
        );
      });
    }
    if (caFile) {
      await this.#reporting("client ca", async () => {
        this.clientCa = joinCertificates(await this.#parse("clientCAFile", caFile, parseCertificates));
      });
    }
  }

  async #reporting(source: string, work: () => Promise<void>): Promise<void> {
    this.context.problems.report(source, await work().then(() => undefined, problemOf));
  }

  async #parse<T>(setting: string, path: string, parse: (bytes: Buffer) => T): Promise<T> {
    try {
      return parse(await this.context.system.disk.read(path, MAX_FILE_BYTES));
    } catch (error) {
      throw new ProblemError("serving-file-invalid", `cannot use ${path} (${setting}): ${reasonOf(error)}`);
    }
  }
}
