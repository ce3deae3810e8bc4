import { version } from "../../package.json";

/** The build may define this, to make a binary of another version. */
declare const LIMPET_VERSION: string | undefined;

export const VERSION: string = typeof LIMPET_VERSION === "string" ? LIMPET_VERSION : version;

/** The Kubernetes release whose kubelet limpet is written against. */
export const KUBERNETES_VERSION = "v1.34.0";
