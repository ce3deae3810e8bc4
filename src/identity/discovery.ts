/** kubeadm's token discovery: how a device that knows only a token and a CA's hash comes to trust a cluster. */
import { createHash, createHmac, timingSafeEqual, type X509Certificate } from "node:crypto";
import * as v from "valibot";
import { parseOnlyCluster } from "../config/kubeconfig.ts";
import type { Api } from "../kube/api.ts";
import { hasStatus } from "../kube/status-error.ts";
import { joinCertificates, parseCertificates } from "../pki/pem.ts";
import { ProblemError } from "../problems/problem.ts";
import { messageOf } from "../system/errors.ts";
import type { Endpoint } from "../transport/access.ts";
import { InvalidValue, quote } from "../values/invalid.ts";

export interface BootstrapToken {
  id: string;
  secret: string;
}

/** The signer adds a new token's signature a moment after the token is made, so this is worth waiting out. */
export class NotSignedYet extends ProblemError {}

const CLUSTER_INFO = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const ConfigMap = v.object({ data: v.optional(v.record(v.string(), v.string()), {}) });

export const BOOTSTRAP_TOKEN = /^([a-z0-9]{6})\.([a-z0-9]{16})$/;

export function parseBootstrapToken(text: string): BootstrapToken {
  const [, id, secret] = BOOTSTRAP_TOKEN.exec(text.trim()) ?? [];
  if (id && secret) return { id, secret };
  throw new InvalidValue("it is not a bootstrap token", "One has 6 lower-case letters or digits, a dot, and 16 more.");
}

export function parsePin(text: string): string {
  if (/^sha256:[\da-f]{64}$/i.test(text)) return text.toLowerCase();
  // A token typed in the wrong place is not repeated.
  const shown = /^sha/i.test(text) ? quote(text) : "it";
  throw new InvalidValue(`${shown} is not a CA's hash`, "Write sha256: and 64 hex digits.");
}

export function pinOf(certificate: X509Certificate): string {
  return `sha256:${createHash("sha256")
    .update(certificate.publicKey.export({ type: "spki", format: "der" }))
    .digest("hex")}`;
}

/** A detached JWS. The header is signed too, and HS256 is the only algorithm ever tried. */
function isSignedBy({ secret }: BootstrapToken, content: string, jws: string): boolean {
  const [header, , signature = ""] = jws.split(".");
  const expected = createHmac("sha256", secret)
    .update(`${header}.${Buffer.from(content).toString("base64url")}`)
    .digest();
  const given = Buffer.from(signature, "base64url");
  return given.length === expected.length && timingSafeEqual(given, expected);
}

async function fetchClusterInfo(api: Api, signal: AbortSignal): Promise<Record<string, string>> {
  try {
    return (await api.call({ method: "GET", path: CLUSTER_INFO }, ConfigMap, signal)).data;
  } catch (error) {
    if (!hasStatus(error, 401, 403, 404)) throw error;
    throw new ProblemError(
      "discovery-failed",
      `the cluster does not publish cluster-info to anonymous callers (${error.status})`,
      "Publish it (kubeadm init phase bootstrap-token), or run limpet with --bootstrap-kubeconfig.",
    );
  }
}

function authorities(kubeconfig: string): X509Certificate[] {
  try {
    const { ca } = parseOnlyCluster("cluster-info", Buffer.from(kubeconfig));
    return parseCertificates(ca?.kind === "inline" ? ca.bytes : "");
  } catch (error) {
    throw new ProblemError("discovery-failed", `cluster-info gives no usable CA: ${messageOf(error)}`);
  }
}

/**
 * Resolves to the endpoint with its verified CA. `anonymousApi` must send no credential: the token is only ever
 * used here as the key of a signature.
 */
export async function discover(
  anonymousApi: (endpoint: Endpoint) => Api,
  unverified: Endpoint,
  token: BootstrapToken,
  pins: string[],
  signal: AbortSignal,
): Promise<Endpoint> {
  const data = await fetchClusterInfo(anonymousApi({ ...unverified, insecure: true }), signal);
  const { kubeconfig = "" } = data;
  const jws = data[`jws-kubeconfig-${token.id}`];
  if (!jws)
    throw new NotSignedYet(
      "discovery-failed",
      "cluster-info has no signature for this token: it is unknown, or has expired",
    );
  if (!isSignedBy(token, kubeconfig, jws)) {
    throw new ProblemError(
      "discovery-failed",
      "the signature of cluster-info does not match the token: its secret is mistyped, or the server is an impostor",
    );
  }
  const bundle = authorities(kubeconfig);
  const pinned = bundle.filter((certificate) => pins.includes(pinOf(certificate)));
  if (pinned.length === 0) {
    throw new ProblemError(
      "server-untrusted",
      `the cluster's CA has the hash ${bundle.map(pinOf).join(", ")}, not ${pins.join(", ")}`,
      "Check --discovery-token-ca-cert-hash against `kubeadm token create --print-join-command`.",
    );
  }
  // Whoever holds the token can sign a bundle with the real CA and one of their own, so only pinned CAs vouch for it.
  const again = await fetchClusterInfo(anonymousApi({ ...unverified, ca: joinCertificates(pinned) }), signal);
  if (again.kubeconfig !== kubeconfig)
    throw new ProblemError("discovery-failed", "cluster-info changed between two reads");
  return { ...unverified, ca: joinCertificates(bundle) };
}
