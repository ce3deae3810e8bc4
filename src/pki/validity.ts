import type { X509Certificate } from "node:crypto";

/** The time in which every certificate of a chain is valid. */
export interface Validity {
  fromMs: number;
  untilMs: number;
}

export const isWithin = ({ fromMs, untilMs }: Validity, atMs: number): boolean => fromMs <= atMs && atMs <= untilMs;

export function validityOf(chain: X509Certificate[]): Validity {
  return {
    fromMs: Math.max(...chain.map((certificate) => certificate.validFromDate.getTime())),
    untilMs: Math.min(...chain.map((certificate) => certificate.validToDate.getTime())),
  };
}
