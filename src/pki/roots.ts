/** The CAs to trust where no file names any, as PEM. */
import { getCACertificates } from "node:tls";

/** The device's own store, which kubectl uses for a kubeconfig with no CA. */
export function systemRoots(): string {
  return getCACertificates("system").join("\n");
}

/** For a proxy or a web server: those, the public CAs that are built in, and `NODE_EXTRA_CA_CERTS`. */
export function webRoots(): string {
  const all = [...getCACertificates(), ...getCACertificates("system")];
  return [...new Map(all.map((pem) => [pem.replace(/\s/g, ""), pem])).values()].join("\n");
}
