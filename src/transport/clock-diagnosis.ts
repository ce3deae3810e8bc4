import { ProblemError } from "../problems/problem.ts";
import { withDeadline } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { formatDuration } from "../values/duration.ts";
import { formatTime } from "../values/time.ts";
import { anonymous, type Endpoint } from "./access.ts";
import type { Request } from "./channel.ts";
import type { OutsideValidity } from "./dial-errors.ts";
import type { Network } from "./network.ts";

/** Any reply has a Date, a refusal too. */
export const DATE_REQUEST: Request = { method: "GET", path: "/livez", headers: {}, kind: "call" };

const PROBE_MS = 7000;
const AGREE_MS = 60_000;

export function describeSkew(wallMs: number, skewMs: number): string {
  const side = skewMs > 0 ? "ahead of" : "behind";
  return `this device's clock says ${formatTime(wallMs)}, ${formatDuration(skewMs)} ${side} the API server's`;
}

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

/** Tells a wrong clock from a server whose certificate really has expired. */
export async function explainValidity(
  error: OutsideValidity,
  network: Network,
  clock: Clock,
  endpoint: Endpoint,
  signal: AbortSignal,
): Promise<ProblemError> {
  const skewMs = await unverifiedSkewMs(network, clock, endpoint, signal);
  const wrongWay = error.side === "expired" ? skewMs > AGREE_MS : skewMs < -AGREE_MS;
  if (wrongWay)
    return new ProblemError(
      "clock-wrong",
      `${describeSkew(clock.wallMs(), skewMs)}, so its certificate looks ${error.side}`,
    );
  if (error.side === "expired" && !Number.isNaN(skewMs)) {
    return new ProblemError(
      "server-untrusted",
      `the certificate of ${endpoint.server.host}, or of its CA, has expired`,
      "Renew it on the control plane: kubeadm certs renew apiserver",
    );
  }
  return new ProblemError(
    "clock-wrong",
    `${error.message}, which says ${formatTime(clock.wallMs())}`,
    "Set the clock: timedatectl set-ntp true. If it is right, check the dates of the server's certificate and CA.",
  );
}
