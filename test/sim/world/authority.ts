/** The cluster's credentials. Keys come from the seed and CAs sign with Ed25519, which has no chance in it, so a run repeats. */
import { createECDH, createPrivateKey, createPublicKey, type KeyObject, sign } from "node:crypto";
import { bitString, element, objectId, sequence, set, utf8 } from "../../../src/pki/der.ts";
import { keyToPem, toPem } from "../../../src/pki/pem.ts";
import type { ConnectionConfig } from "../../../src/transport/access.ts";
import { DAY, type Dice, MINUTE, type Time } from "./time.ts";

export interface Grant {
  user: string;
  issuedMs: number;
  expiresMs: number;
  revoked: boolean;
  /** The CA of a certificate. */
  issuer?: Ca;
}

export interface Ca {
  pem: string;
  key: KeyObject;
}

const ED25519_KEY_PREFIX = Buffer.from("302e020100300506032b657004220420", "hex");

export function seededKey(dice: Dice): KeyObject {
  const secret = Buffer.from(Array.from({ length: 32 }, () => dice.between(1, 254)));
  const curve = createECDH("prime256v1");
  curve.setPrivateKey(secret);
  const point = curve.getPublicKey();
  const [d, x, y] = [secret, point.subarray(1, 33), point.subarray(33)].map((part) => part.toString("base64url"));
  return createPrivateKey({ format: "jwk", key: { kty: "EC", crv: "P-256", d, x, y } });
}

function certificate(
  issuerKey: KeyObject,
  serial: number,
  user: string,
  publicKey: Uint8Array,
  fromMs: number,
  toMs: number,
): string {
  const name = (text: string): Buffer => sequence(set(sequence(objectId("2.5.4.3"), utf8(text))));
  const date = (ms: number): Buffer =>
    element(0x18, Buffer.from(new Date(ms).toISOString().replace(/[-:T]|\.\d+/g, "")));
  const algorithm = sequence(objectId("1.3.101.112"));
  const number = element(0x02, Buffer.from(`1${serial}`));
  const body = sequence(number, algorithm, name("ca"), sequence(date(fromMs), date(toMs)), name(user), publicKey);
  return toPem("CERTIFICATE", sequence(body, algorithm, bitString(sign(null, body, issuerKey))));
}

export class Authority {
  /** The CA that the cluster began with, as PEM. */
  readonly ca: string;
  /** Which CA has signed the API server's certificate, which signs requests, and whose certificates are accepted. */
  readonly roles: { server: Ca; signer: Ca; clients: Ca[] };
  /** The dates of the API server's own certificate. */
  readonly serving: { fromMs: number; untilMs: number };
  /** By token, or by certificate in PEM. */
  readonly grants = new Map<string, Grant>();
  #serial = 0;

  constructor(
    private readonly time: Time,
    private readonly dice: Dice,
  ) {
    this.serving = { fromMs: time.dateMs - 30 * DAY, untilMs: time.dateMs + 700 * DAY };
    const first = this.newCa();
    this.ca = first.pem;
    this.roles = { server: first, signer: first, clients: [first] };
  }

  /** Every CA has the same name, as kubeadm's do. */
  newCa(): Ca {
    const secret = Buffer.from(Array.from({ length: 32 }, () => this.dice.between(1, 254)));
    const key = createPrivateKey({ key: Buffer.concat([ED25519_KEY_PREFIX, secret]), format: "der", type: "pkcs8" });
    return { key, pem: certificate(key, 0, "ca", this.#publicKey(key), this.serving.fromMs, this.serving.untilMs) };
  }

  accepts({ expiresMs, revoked, issuer }: Grant): boolean {
    return expiresMs >= this.time.dateMs && !revoked && (!issuer || this.roles.clients.includes(issuer));
  }

  /** Backdated by five minutes, as by the cluster's signer. */
  sign(user: string, publicKey: Uint8Array, lifeMs: number, ageMs = 0): string {
    const grant = { ...this.#grant(user, lifeMs, ageMs), issuer: this.roles.signer };
    const pem = certificate(
      grant.issuer.key,
      ++this.#serial,
      user,
      publicKey,
      grant.issuedMs - 5 * MINUTE,
      grant.expiresMs,
    );
    this.grants.set(pem, grant);
    return pem;
  }

  pair(user: string, lifeMs: number, ageMs = 0): { cert: string; key: string } {
    const key = seededKey(this.dice);
    return { cert: this.sign(user, this.#publicKey(key), lifeMs, ageMs), key: keyToPem(key) };
  }

  token(user: string, lifeMs: number): string {
    const token = `secret-token-${++this.#serial}`;
    this.grants.set(token, this.#grant(user, lifeMs, 0));
    return token;
  }

  grantOf({ pair, headers }: Pick<ConnectionConfig, "pair" | "headers">): Grant | undefined {
    return this.grants.get(pair?.certificatePem ?? headers.authorization?.replace("Bearer ", "") ?? "");
  }

  /** The grant of a file that holds a whole certificate and then a whole key. */
  grantInFile(text = ""): Grant | undefined {
    const keyAt = text.indexOf("-----BEGIN PRIVATE KEY-----");
    return text.endsWith("-----END PRIVATE KEY-----\n") ? this.grants.get(text.slice(0, keyAt)) : undefined;
  }

  revoke(user: string): void {
    for (const grant of this.grants.values()) grant.revoked ||= grant.user === user;
  }

  #grant(user: string, lifeMs: number, ageMs: number): Grant {
    const issuedMs = Math.floor((this.time.dateMs - ageMs) / 1000) * 1000;
    return { user, issuedMs, expiresMs: issuedMs + lifeMs, revoked: false };
  }

  #publicKey(key: KeyObject): Buffer {
    return createPublicKey(key).export({ type: "spki", format: "der" });
  }
}
