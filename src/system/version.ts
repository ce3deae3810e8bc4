import { version } from "../../package.json";

/** The build may define this, to make a binary of another version. */
declare const LIMPET_VERSION: string | undefined;

export const VERSION: string = typeof LIMPET_VERSION === "string" ? LIMPET_VERSION : version;

declare const LIMPET_BUILT_MS: number | undefined;

/** When this binary was built. Run from source, limpet does not know. */
export const BUILT_MS: number = typeof LIMPET_BUILT_MS === "number" ? LIMPET_BUILT_MS : 0;

/** The Kubernetes release whose kubelet limpet is written against. */
export const KUBERNETES_VERSION = "v1.34.0";
