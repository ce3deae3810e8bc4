import { InvalidValue, quote } from "./invalid.ts";

const BINARY = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: Record<string, number> = { n: -9, u: -6, m: -3, "": 0, k: 3, M: 6, G: 9, T: 12, P: 15, E: 18 };
const QUANTITY = /^([+-]?(?:\d+(?:\.\d*)?|\.\d+))(?:([KMGTPE]i)|[eE]([+-]?\d{1,2})|([numkMGTPE]?))$/;

function scaled(text: string, extraPower: number): number {
  const match = text.length <= 64 ? QUANTITY.exec(text) : null;
  if (!match) throw new InvalidValue(`${quote(text)} is not a quantity`, "Write it like 100m, 2, 512Mi or 1G.");
  const [, digits, binary, exponent, decimal] = match;
  // Shifting the decimal point in the text keeps 1.1 CPUs at exactly 1100m.
  const power = (exponent ? Number(exponent) : (DECIMAL[decimal ?? ""] ?? 0)) + extraPower;
  return Number(`${digits}e${power}`) * 1024 ** (BINARY.indexOf(binary ?? "") + 1);
}

/** A Kubernetes quantity in whole units (bytes, pods), rounded up. */
export function parseQuantity(text: string): number {
  return Math.ceil(scaled(text, 0));
}

/** A Kubernetes quantity in thousandths (millicores), rounded up. */
export function parseMilliQuantity(text: string): number {
  return Math.ceil(scaled(text, 3));
}

/** Bytes in the API server's canonical spelling. */
export function formatBytesQuantity(bytes: number): string {
  let count = Math.floor(bytes);
  let suffix = "";
  for (const next of BINARY) {
    if (count === 0 || count % 1024 !== 0) break;
    count /= 1024;
    suffix = next;
  }
  return `${count}${suffix}`;
}

export function formatMilliQuantity(milli: number): string {
  return milli % 1000 === 0 ? String(milli / 1000) : `${milli}m`;
}

/** Bytes rounded for people, in the decimal units that data plans are sold in. */
export function formatBytes(bytes: number): string {
  const step = Math.min(4, Math.max(0, Math.floor(Math.log10(Math.max(1, bytes)) / 3)));
  return step === 0 ? `${Math.round(bytes)} B` : `${(bytes / 1000 ** step).toFixed(1)} ${"kMGT"[step - 1]}B`;
}
