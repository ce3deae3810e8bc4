/** The ConfigMap of `--ca-config-map`: what it holds, and whether that can be trusted in place of the present CAs. */
import * as v from "valibot";
import { CALL_TIMEOUT_MS } from "../../kube/api.ts";
import { path } from "../../kube/paths.ts";
import { joinCertificates, parseCertificates } from "../../pki/pem.ts";
import { hasCode, ProblemError } from "../../problems/problem.ts";
import { anonymous, type Endpoint } from "../../transport/access.ts";
import type { Link } from "../../transport/link.ts";
import { faultOf } from "../../values/invalid.ts";
import type { NamespacedName } from "../../values/names.ts";
import { decodeText } from "../../values/yaml.ts";

const KEY = "ca.crt";
const MAX_CAS = 32;
const MAX_BYTES = 128 << 10;

const Keys = v.optional(v.object({ [KEY]: v.optional(v.string(), "") }), {});
/** kubectl puts a file that is not UTF-8, as PowerShell writes them, in `binaryData`. */
export const ConfigMapSchema = v.object({ data: Keys, binaryData: Keys });
export type ConfigMap = v.InferOutput<typeof ConfigMapSchema>;

export interface CaBundle {
  /** The certificates alone, in their order. */
  pem: string;
  /** The start of the key's SHA-256, which an administrator can work out from the file. */
  id: string;
}

export const configMapsOf = ({ namespace }: NamespacedName): string => path`/api/v1/namespaces/${namespace}/configmaps`;

function unusable({ namespace, name }: NamespacedName, why: string, remedy?: string): ProblemError {
  const message = `kept the CAs in use, since the ConfigMap ${namespace}/${name} ${why}`;
  return new ProblemError("ca-bundle-unusable", message, remedy);
}

export function forbidden(source: NamespacedName): ProblemError {
  const { namespace, name } = source;
  return unusable(
    source,
    "may not be read by this node",
    `Run: kubectl -n ${namespace} create role limpet-ca --verb=get,list,watch --resource=configmaps --resource-name=${name} && ` +
      `kubectl -n ${namespace} create rolebinding limpet-ca --role=limpet-ca --group=system:nodes`,
  );
}

/** One damaged certificate makes the whole bundle unusable: it may be the one that is needed next. */
export function bundleIn(configMap: ConfigMap | undefined, source: NamespacedName): CaBundle {
  if (!configMap) {
    const { namespace, name } = source;
    const remedy = `Create it: kubectl -n ${namespace} create configmap ${name} --from-file=${KEY}=/etc/kubernetes/pki/ca.crt`;
    throw unusable(source, "does not exist", remedy);
  }
  const { data, binaryData } = configMap;
  const bytes = data[KEY] ? Buffer.from(data[KEY]) : Buffer.from(binaryData[KEY], "base64");
  const text = decodeText(bytes);
  if (text.trim() === "") throw unusable(source, `has nothing under the key ${KEY}`);
  const marks = (edge: string): number => text.split(`-----${edge} CERT`, MAX_CAS + 2).length - 1;
  const count = Math.max(marks("BEGIN"), marks("END"));
  if (text.length > MAX_BYTES || count > MAX_CAS) {
    throw unusable(source, `has a ${KEY} over the limit of ${MAX_CAS} certificates or ${MAX_BYTES >> 10} KiB`);
  }
  if (text.includes("PRIVATE KEY-----")) {
    const remedy =
      "Leave only certificates in it. Every node could read that key, so replace the CA that it belongs to.";
    throw unusable(source, `has a private key in its ${KEY}`, remedy);
  }
  try {
    const certificates = parseCertificates(text);
    if (certificates.length < count) throw new Error("a certificate in it is cut short");
    return { pem: joinCertificates(certificates), id: Bun.CryptoHasher.hash("sha256", bytes, "hex").slice(0, 12) };
  } catch (error) {
    throw unusable(source, `has a ${KEY} that cannot be used: ${faultOf(error)}`);
  }
}

/** Makes a handshake in which the bundle alone is trusted. Any other error than `ca-bundle-unusable` is an outage. */
export async function proveBundle(
  { pem }: CaBundle,
  source: NamespacedName,
  link: Pick<Link, "tryOut">,
  endpoint: Endpoint,
  signal: AbortSignal,
): Promise<void> {
  if (endpoint.insecure || endpoint.server.protocol === "http:") {
    const remedy = "Use an https:// server, and take insecure-skip-tls-verify out of the kubeconfig.";
    throw unusable(source, "came over a connection that is not verified", remedy);
  }
  if (pem === endpoint.ca) return;
  try {
    await link.tryOut(anonymous({ ...endpoint, ca: pem }), CALL_TIMEOUT_MS, signal, async () => {});
  } catch (error) {
    if (!hasCode(error, "server-untrusted", "clock-wrong")) throw error;
    const remedy = "Put the API server's present CA back in it, and leave it there until the server has a new one.";
    throw unusable(source, "has no CA that verifies the API server", remedy);
  }
}
