import { join } from "node:path";
import { type Pair, pairOf, parseCertificates, parsePrivateKey } from "../../pki/pem.ts";
import { covers, selfSign } from "../../pki/x509.ts";
import { writeDurably } from "../../system/durable.ts";
import { reasonOf } from "../../system/errors.ts";
import { MAX_FILE_BYTES } from "../../values/yaml.ts";
import { type NodeContext, servingNames } from "../context.ts";

const DAY_MS = 86_400_000;
const LIFE_MS = 365 * DAY_MS;
const RENEW_BEFORE_MS = 30 * DAY_MS;

/**
 * The default serving certificate, in the kubelet's files. It is made on demand, for the current date and addresses.
 */
export class SelfSignedCertificate {
  readonly #certificatePath: string;
  readonly #keyPath: string;
  #pair: Pair | undefined;

  constructor(private readonly context: NodeContext) {
    this.#certificatePath = join(context.settings.certDir, "kubelet.crt");
    this.#keyPath = join(context.settings.certDir, "kubelet.key");
  }

  /** The caller owes that two calls do not overlap. */
  async current(): Promise<Pair> {
    const { system, log } = this.context;
    const [names, nowMs] = [servingNames(this.context), this.context.nowMs()];
    // Somebody may have put their own pair there. One that is missing, or torn by a power cut, is simply made again.
    const stored = await this.#load().catch(() => undefined);
    this.#pair = [stored, this.#pair].find((pair) => pair && !isOutdated(pair, names, nowMs));
    if (this.#pair) return this.#pair;
    const pair = selfSign(system.generateKey(), names, nowMs - DAY_MS, nowMs + LIFE_MS);
    this.#pair = pair;
    try {
      await writeDurably(system.disk, this.#keyPath, pair.keyPem);
      await writeDurably(system.disk, this.#certificatePath, pair.certificatePem, 0o644);
    } catch (error) {
      log.warn("the serving certificate is in memory only", { file: this.#certificatePath, cause: reasonOf(error) });
    }
    return pair;
  }

  async #load(): Promise<Pair> {
    const read = (path: string): Promise<Buffer> => this.context.system.disk.read(path, MAX_FILE_BYTES);
    return pairOf(parseCertificates(await read(this.#certificatePath)), parsePrivateKey(await read(this.#keyPath)));
  }
}

function isOutdated({ leaf }: Pair, names: string[], nowMs: number): boolean {
  // limpet and the kubelet give their own the subject HOST@SECONDS. Any other is the operator's, and is never replaced.
  if (!/^CN=.*@-?\d+$/.test(leaf.subject ?? "")) return false;
  const inDate = leaf.validFromDate.getTime() <= nowMs && nowMs < leaf.validToDate.getTime() - RENEW_BEFORE_MS;
  return !inDate || !covers(leaf, names);
}
