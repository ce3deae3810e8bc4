import { createHash } from "node:crypto";
import * as v from "valibot";
import type { Pair } from "../pki/pem.ts";
import { InvalidValue } from "../values/invalid.ts";
import { parseJson } from "../values/json.ts";

/** `store` is a certificate in the certificate folder, and `previous` an older one there. */
export type Source = "kubeconfig" | "certificate-file" | "token-file" | "exec" | "store" | "previous";

export interface Credential {
  /** A digest of the secret, by which two reads of one credential are known to be the same. */
  id: string;
  source: Source;
  /** The file or plugin that it came from. */
  location: string;
  pair: Pick<Pair, "certificatePem" | "keyPem"> | undefined;
  token: string | undefined;
  /** The certificate's common name, or a JWT's subject. */
  subject: string | undefined;
  notBeforeMs: number | undefined;
  expiresMs: number | undefined;
}

const MAX_TOKEN_LENGTH = 64 << 10;
/** A request takes a moment to arrive, and must still be in time when it does. */
const EXPIRY_MARGIN_MS = 500;
/** The cluster's signer backdates a certificate's start by this much. */
const BACKDATE_MS = 300_000;

const Seconds = v.optional(v.pipe(v.number(), v.minValue(1), v.maxValue(253_402_300_799)));
const Claims = v.object({ sub: v.optional(v.string()), iat: Seconds, exp: Seconds });

function claimsOf(token: string | undefined): v.InferOutput<typeof Claims> {
  try {
    return v.parse(Claims, parseJson(Buffer.from(token?.split(".")[1] ?? "", "base64url").toString()));
  } catch {
    return {};
  }
}

export function checkToken(token: string): string {
  if (/^[\x21-\x7e]+$/.test(token) && token.length <= MAX_TOKEN_LENGTH) return token;
  throw new InvalidValue(
    "the token is empty, over 64 KiB, or has a space or control character",
    "Give the token alone.",
  );
}

export function credentialOf(source: Source, location: string, pair: Pair | undefined, token?: string): Credential {
  const { sub, iat, exp } = claimsOf(token);
  return {
    id: createHash("sha256").update(`${pair?.certificatePem}\n${token}`).digest("hex"),
    source,
    location,
    pair: pair && { certificatePem: pair.certificatePem, keyPem: pair.keyPem },
    token,
    subject: pair ? /^CN=(.*)$/m.exec(pair.leaf.subject ?? "")?.[1] : sub,
    notBeforeMs: pair ? pair.leaf.validFromDate.getTime() : iat && iat * 1000,
    expiresMs: pair ? pair.leaf.validToDate.getTime() : exp && exp * 1000,
  };
}

export function usableForMs({ expiresMs }: Credential, nowMs: number): number {
  return (expiresMs ?? Number.POSITIVE_INFINITY) - EXPIRY_MARGIN_MS - nowMs;
}

/**
 * The moment at `share` of a credential's life. Its life starts at issue, not at the backdated `notBefore`, or a short
 * certificate would be due for renewal on arrival. `firstSeenMs` is an upper bound on when it was issued.
 */
export function momentOfLife({ notBeforeMs, expiresMs }: Credential, firstSeenMs: number, share: number): number {
  if (expiresMs === undefined) return Number.POSITIVE_INFINITY;
  const fromMs = notBeforeMs ?? firstSeenMs;
  const latestIssueMs = fromMs + BACKDATE_MS < expiresMs ? fromMs + BACKDATE_MS : fromMs;
  const issuedMs = Math.max(fromMs, Math.min(firstSeenMs, latestIssueMs));
  return issuedMs + share * (expiresMs - issuedMs);
}

/**
 * The share of its life at which a certificate is renewed: 40% to 50%. It comes from the certificate's hash, so devices
 * differ and a restart does not change it.
 */
export function renewalShare(credential: Credential): number {
  return 0.4 + (0.1 * Number.parseInt(credential.id.slice(0, 8), 16)) / 2 ** 32;
}
