import { stringify } from "yaml";
import type { Json } from "./api.ts";
import type { KeyPair } from "./pki.ts";

export const base64 = (text: string): string => Buffer.from(text).toString("base64");

/** A kubeconfig's `user` that embeds a certificate. */
export function certificateUser({ cert, key }: KeyPair): Json {
  return { "client-certificate-data": base64(cert), "client-key-data": base64(key) };
}

/** The text of a kubeconfig with one context. Both arguments use the kubeconfig's own field names. */
export function kubeconfigText(cluster: Json, user: Json): string {
  return stringify({
    apiVersion: "v1",
    kind: "Config",
    clusters: [{ name: "test", cluster }],
    users: [{ name: "test", user }],
    contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
    "current-context": "test",
  });
}
