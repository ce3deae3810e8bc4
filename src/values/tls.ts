/** Where Go's TLS and limpet's differ: the names of cipher suites, the key exchanges, and key usages. */
import { InvalidValue, quote } from "./invalid.ts";

/** The key exchanges that Go offers. */
export const CURVES = "X25519:P-256:P-384:P-521";
export const POST_QUANTUM_CURVES = `X25519MLKEM768:${CURVES}`;

/** Go does not look at a leaf's keyUsage. BoringSSL ends the handshake with this error, and Bun has no option for it. */
export const KEY_USAGE_ERROR = "ERR_SSL_KEY_USAGE_BIT_INCORRECT";
export const KEY_USAGE_REMEDY =
  "Issue that certificate again with digitalSignature in its keyUsage. The CA and the key can stay.";

const GO_SUITE =
  /^TLS_((ECDHE_(ECDSA|RSA)|RSA)_WITH_(AES_(128|256)_(GCM|CBC)_SHA(256|384)?|CHACHA20_POLY1305(_SHA256)?|(3DES_EDE_CBC|RC4_128)_SHA)|AES_128_GCM_SHA256|AES_256_GCM_SHA384|CHACHA20_POLY1305_SHA256)$/;

export function checkCipherSuite(name: string): string {
  if (GO_SUITE.test(name)) return name;
  throw new InvalidValue(
    `${quote(name)} is not a cipher suite`,
    "Write it like TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256.",
  );
}

/** Those of the suites that limpet has for TLS 1.2, by OpenSSL's names. As in Go, TLS 1.3's cannot be chosen. */
export function openSslCiphers(suites: string[]): string[] {
  return suites.flatMap((suite) => {
    const [, exchange, cipher] =
      /^TLS_(\w+)_WITH_(AES_\d+_GCM_SHA\d+|AES_\d+_CBC_SHA$|CHACHA20_POLY1305)/.exec(suite) ?? [];
    if (!cipher) return [];
    const name = `${exchange === "RSA" ? "" : `${exchange}_`}${cipher.replace("AES_", "AES").replace("_CBC", "")}`;
    return [name.replaceAll("_", "-")];
  });
}
