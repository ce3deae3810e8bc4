/** The API server's proxy forwards no identity, so a device proves its name by signing a nonce with its Node's key. */
import { createHmac, createPublicKey, randomBytes, timingSafeEqual, verify } from "node:crypto";
import type { Clock } from "../../system/clock.ts";
import { type Action, signedText } from "../protocol.ts";
import { tagged } from "./instance.ts";
import { LIMITS } from "./limits.ts";

export interface Proof {
  action: Action;
  node: string;
  nonce: string;
  signature: string;
}

/** A nonce holds its own time and seal, so asking for any number of them takes no memory. */
export class Proofs {
  readonly #secret = randomBytes(32);
  readonly #used = new Set<string>();
  #issued = 0;

  constructor(private readonly clock: Clock) {}

  nonce(): string {
    return this.#sealed(tagged(`${Math.floor(this.clock.monotonicMs())}.${this.#issued++}`));
  }

  /** `key` is what the Node has published, which may be any text. A proof is accepted only once. */
  accept({ action, node, nonce, signature }: Proof, key: string): boolean {
    if (!this.#isFresh(nonce)) return false;
    try {
      const publicKey = createPublicKey({ key: Buffer.from(key, "base64"), format: "der", type: "spki" });
      if (publicKey.asymmetricKeyDetails?.namedCurve !== "prime256v1") return false;
      if (!verify("sha256", signedText(action, node, nonce), publicKey, Buffer.from(signature, "base64"))) return false;
    } catch {
      return false;
    }
    this.#used.add(nonce);
    this.clock.after(LIMITS.nonceMs, () => this.#used.delete(nonce));
    return true;
  }

  #isFresh(nonce: string): boolean {
    const [, issuedMs, count] = nonce.split(".");
    const [given, expected] = [Buffer.from(nonce), Buffer.from(this.#sealed(tagged(`${issuedMs}.${count}`)))];
    const isOurs = given.length === expected.length && timingSafeEqual(given, expected);
    return isOurs && this.clock.monotonicMs() - Number(issuedMs) < LIMITS.nonceMs && !this.#used.has(nonce);
  }

  #sealed(text: string): string {
    return `${text}.${createHmac("sha256", this.#secret).update(text).digest("base64url").slice(0, 22)}`;
  }
}
