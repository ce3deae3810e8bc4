/** A dial is one list of attempts. These pure functions say what is on it. */
import { isIP } from "node:net";
import { hostOf } from "../../values/url.ts";
import type { ConnectionConfig } from "../access.ts";
import { HandshakeStalled } from "../dial-errors.ts";
import { HandshakeAgain } from "../tls.ts";

export interface Attempt {
  /** Has the endpoint. */
  config: ConnectionConfig;
  /** Of the server, or of its proxy. An attempt without one looks the name up, and gives way to one for each address. */
  address: string | undefined;
  /** Some paths drop large packets and send no ICMP. Small segments pass, for about 7% more data in large transfers. */
  smallSegments: boolean;
  /** How often TLS has asked for this attempt to be repeated. */
  repeats: number;
}

const MAX_REPEATS = 2;

export function hostToDial({ endpoint }: ConnectionConfig): string {
  return hostOf(endpoint.proxy ?? endpoint.server);
}

export function firstAttempts(configs: ConnectionConfig[], smallSegments: boolean): Attempt[] {
  return configs.map((config) => {
    const host = hostToDial(config);
    return { config, address: isIP(host) ? host : undefined, smallSegments, repeats: 0 };
  });
}

/** `avoid` comes last. */
export function attemptsAt(attempt: Attempt, addresses: string[], avoid: string | undefined): Attempt[] {
  return addresses
    .toSorted((a, b) => Number(a === avoid) - Number(b === avoid))
    .map((address) => ({ ...attempt, address }));
}

/** The attempt that takes the place of one that failed, if a change could help. */
export function attemptAfter(failed: Attempt, error: unknown): Attempt | undefined {
  if (error instanceof HandshakeStalled && !failed.smallSegments) return { ...failed, smallSegments: true };
  if (error instanceof HandshakeAgain && failed.repeats < MAX_REPEATS)
    return { ...failed, repeats: failed.repeats + 1 };
  return undefined;
}
