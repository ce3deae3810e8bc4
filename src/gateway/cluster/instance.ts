/** Tells this gateway from another behind the same Service, such as the old pod of a rollout. */
import { randomBytes } from "node:crypto";
import { get } from "node:http";
import { HttpError } from "../../http/http-error.ts";
import { REFUSALS } from "../protocol.ts";

export const INSTANCE: string = randomBytes(6).toString("hex");
export const INSTANCE_HEADER = "limpet-gateway-instance";

const ASK_MS = 5000;

/** Every nonce and ticket starts with this gateway's id. */
export const tagged = (text: string): string => `${INSTANCE}.${text}`;

/** The device then asks again, until the Service picks the gateway that gave it the nonce or ticket. */
export function refuseForeign(text: string): void {
  if (/^[0-9a-f]{12}\./.test(text) && !text.startsWith(tagged(""))) {
    throw new HttpError(REFUSALS.misdirected, "the request was meant for another gateway behind the same Service");
  }
}

/** Whether the API server, when it dials the advertised address, would reach another gateway. No answer shows nothing. */
export function isAnotherAdvertised(host: string, port: number): Promise<boolean> {
  return new Promise((resolve) => {
    get({ host, port, path: "/healthz", agent: false, signal: AbortSignal.timeout(ASK_MS) }, (response) => {
      resolve((response.headers[INSTANCE_HEADER] ?? INSTANCE) !== INSTANCE);
      response.destroy();
    }).on("error", () => resolve(false));
  });
}
