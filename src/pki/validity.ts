import type { X509Certificate } from "node:crypto";
import type { TLSSocket } from "node:tls";

/** The time in which every certificate of a chain is valid. */
export interface Validity {
  fromMs: number;
  untilMs: number;
}

export const isWithin = ({ fromMs, untilMs }: Validity, atMs: number): boolean => fromMs <= atMs && atMs <= untilMs;

const MAX_CHAIN = 8;

/** The TLS library's codes for a certificate that is outside its dates by the device's clock. */
export const DATE_FAULTS: Record<string, "not yet valid" | "expired" | undefined> = {
  CERT_NOT_YET_VALID: "not yet valid",
  CERT_HAS_EXPIRED: "expired",
};

/**
 * The TLS library tries only one of the CAs that have the issuer's name, unless the certificate names its issuer's key
 * too. An old and a new cluster CA usually have the same name, so this fault is not final.
 */
export const WRONG_SIGNER = "CERT_SIGNATURE_FAILURE";

export function hasDateFault(socket: TLSSocket): boolean {
  return DATE_FAULTS[String(socket.authorizationError)] !== undefined;
}

/** The peer's certificate, then those that claim to be its issuers. Nothing here has been verified. */
export function presentedChain(socket: TLSSocket): X509Certificate[] {
  const chain: X509Certificate[] = [];
  for (let next = socket.getPeerX509Certificate(); next && chain.length < MAX_CHAIN; next = next.issuerCertificate) {
    chain.push(next);
  }
  return chain;
}

export function validityOf(chain: X509Certificate[]): Validity {
  return {
    fromMs: Math.max(...chain.map((certificate) => certificate.validFromDate.getTime())),
    untilMs: Math.min(...chain.map((certificate) => certificate.validToDate.getTime())),
  };
}
