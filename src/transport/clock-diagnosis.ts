import { describeSkew } from "../pki/trusted-time.ts";
import type { ProblemError } from "../problems/problem.ts";
import { withDeadline } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { formatTime } from "../values/time.ts";
import { anonymous, type ConnectionConfig, type Endpoint } from "./access.ts";
import type { Request } from "./channel.ts";
import { blockedByClock, expiredError, OutsideValidity } from "./dial-errors.ts";
import type { Connection, DialOptions, Network } from "./network.ts";

/** Any reply has a Date, a refusal too. */
export const DATE_REQUEST: Request = { method: "GET", path: "/livez", headers: {}, kind: "call" };

const PROBE_MS = 7000;
const AGREE_MS = 60_000;

/** The server cannot be verified, so it gets no credential, and its date only chooses the words of a message. */
async function unverifiedSkewMs(
  network: Network,
  clock: Clock,
  endpoint: Endpoint,
  parent: AbortSignal,
): Promise<number> {
  const late = (): Error => new Error("no answer");
  return withDeadline(clock, PROBE_MS, parent, late, async (signal) => {
    const connection = await network.connect(
      anonymous({ ...endpoint, insecure: true }),
      { stepTimeoutMs: PROBE_MS },
      signal,
    );
    try {
      return clock.wallMs() - Date.parse((await connection.send(DATE_REQUEST, signal)).header("date") ?? "");
    } finally {
      connection.forceClose(late());
    }
  }).catch(() => Number.NaN);
}

/** Tells a clock that is synchronised with a wrong source from a server whose certificate really has expired. */
function explain(error: OutsideValidity, host: string, wallMs: number, skewMs: number): ProblemError {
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

/** Dials. If the server's dates are refused, finds out whose fault that is. */
export async function connectDespiteClock(
  network: Network,
  clock: Clock,
  access: ConnectionConfig,
  options: DialOptions,
  signal: AbortSignal,
): Promise<Connection> {
  try {
    return await network.connect(access, options, signal);
  } catch (error) {
    if (!(error instanceof OutsideValidity)) throw error;
    const skewMs = await unverifiedSkewMs(network, clock, access.endpoint, signal);
    throw explain(error, access.endpoint.server.host, clock.wallMs(), skewMs);
  }
}
