import { describeSkew } from "../pki/trusted-time.ts";
import type { ProblemError } from "../problems/problem.ts";
import { formatTime } from "../values/time.ts";
import type { Request } from "./channel.ts";
import { blockedByClock, expiredError, type OutsideValidity } from "./dial-errors.ts";

/** Any reply has a Date, a refusal too. */
export const DATE_REQUEST: Request = { method: "GET", path: "/livez", headers: {}, kind: "call" };

const AGREE_MS = 60_000;

/** Tells a clock that is synchronised with a wrong source from a server whose certificate really has expired. */
export function explainValidity(error: OutsideValidity, host: string, wallMs: number, skewMs: number): ProblemError {
  const remedy = "Check the time server that this device follows: timedatectl timesync-status";
  if (error.side === "expired" ? skewMs > AGREE_MS : skewMs < -AGREE_MS) {
    return blockedByClock(`${describeSkew(wallMs, skewMs)}, so its certificate looks ${error.side}`, remedy);
  }
  if (error.side === "expired" && !Number.isNaN(skewMs)) return expiredError(host);
  return blockedByClock(
    `${error.message}, which says ${formatTime(wallMs)}`,
    `Check the dates of the server's certificate and its CA. ${remedy}`,
  );
}
