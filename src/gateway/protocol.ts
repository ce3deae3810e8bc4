/** What a device and the gateway say to each other, through the API server's proxy. docs/gateway.md describes it. */
import * as v from "valibot";

/** On the device's own Node: the public key by which the gateway knows it, as base64 of its DER. */
export const KEY_ANNOTATION = "limpet/gateway-key";
export const UPGRADE = "limpet-tunnel";
/** A device on HTTP/1.1 holds its stream on a socket of its own, which a NAT would forget if it stayed silent. */
export const KEEP_ALIVE_MS = 50_000;

/** Every request is a GET of `/v1/ACTION`, since that is all that a device may send through the proxy. */
export type Action = "challenge" | "wait" | "tunnel" | "answer" | "check" | "probe";

/** Proofs and tickets travel in headers, which the API server keeps out of its audit log. */
export const HEADERS = {
  node: "limpet-node",
  nonce: "limpet-nonce",
  signature: "limpet-signature",
  ticket: "limpet-ticket",
  /** The device's last connection died, so its tunnels may have died with it. */
  lost: "limpet-lost",
  keepAlive: "limpet-keep-alive",
} as const;

/** The gateway's refusals. It never answers 401 or 403, which are the API server's to give. */
export const REFUSALS = { unproven: 409, ticketUnknown: 410, misdirected: 421, unreachable: 424, noPort: 507 } as const;

export function signedText(action: Action, nodeName: string, nonce: string): Buffer {
  return Buffer.from(`limpet gateway ${action} ${nodeName} ${nonce}`);
}

const Word = v.pipe(v.string(), v.regex(/^[\w.:-]{1,253}$/));

export const ChallengeSchema = v.object({ nonce: Word });

/** The first line of a device's stream: where the API server is to dial it. */
export const RouteSchema = v.object({
  address: Word,
  port: v.pipe(v.number(), v.integer(), v.minValue(1), v.maxValue(65535)),
});

/** Each later line. `wake` asks for a tunnel, and `ping` for an answer. With neither, it only keeps the stream alive. */
export const MessageSchema = v.object({ wake: v.optional(Word), from: v.optional(Word), ping: v.optional(Word) });

export type Route = v.InferOutput<typeof RouteSchema>;
export type Message = v.InferOutput<typeof MessageSchema>;
