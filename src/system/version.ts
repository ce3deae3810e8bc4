import { version } from "../../package.json";

/** The build may define this, to make a binary of another version. */
declare const LIMPET_VERSION: string | undefined;

export const VERSION: string = typeof LIMPET_VERSION === "string" ? LIMPET_VERSION : version;

declare const LIMPET_PLATFORM: string | undefined;

/** As a release names it, like `linux-arm64-musl`. */
export const PLATFORM: string = typeof LIMPET_PLATFORM === "string" ? LIMPET_PLATFORM : `linux-${process.arch}`;

declare const LIMPET_BUILT_MS: number | undefined;

/** When this binary was built. Run from source, limpet does not know. */
export const BUILT_MS: number = typeof LIMPET_BUILT_MS === "number" ? LIMPET_BUILT_MS : 0;

/** The Kubernetes release whose kubelet limpet is written against. */
export const KUBERNETES_VERSION = "v1.34.0";

/** The minor versions of Kubernetes that limpet may report itself as. */
export const MINOR_VERSIONS = { least: 30, most: 37 };

export function minorOf(version: string): number {
  return Number(/^v?1\.(\d+)/.exec(version)?.[1]);
}

/** Marks a Kubernetes version as limpet's, unless it has a mark of its own. */
export function asLimpets(version: string): string {
  return version.includes("+") ? version : `${version}+limpet.${VERSION.replace("+", ".")}`;
}

/** The version to report beside a Kubernetes of that minor version. */
export function versionBeside(minor: number): string {
  if (Number.isNaN(minor)) return asLimpets(KUBERNETES_VERSION);
  return asLimpets(`v1.${Math.min(MINOR_VERSIONS.most, Math.max(MINOR_VERSIONS.least, minor))}.0`);
}
