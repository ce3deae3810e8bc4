/** What the dates of the credential in use say is wrong. */
import { type Problem, problem } from "../problems/problem.ts";
import { formatTime } from "../values/time.ts";
import type { NodeClient } from "./node-client.ts";

type Parts = Pick<NodeClient, "credentials" | "sources" | "time">;

const NEAR_END = 0.8;

/** What is wrong with the device's clock, as far as the API server has shown. */
export function clockProblem({ credentials, time }: Parts): Problem | undefined {
  const credential = credentials.active?.credential;
  return time.problem(credential?.source === "exec" ? undefined : credential?.expiresMs);
}

/** A warning once the credential is in the last fifth of its life, or has less than `minLeftMs` to go. */
export function expiryProblem({ credentials, sources, time }: Parts, minLeftMs = 0): Problem | undefined {
  const credential = credentials.active?.credential;
  if (!credential?.expiresMs || credential.source === "exec") return undefined;
  const warnFromMs = Math.min(sources.momentOfLife(credential, NEAR_END), credential.expiresMs - minLeftMs);
  if (time.nowMs() < warnFromMs) return undefined;
  const isRenewed = sources.nextRenewalMs(credential) !== undefined;
  return problem(
    "credential-expiring",
    `the credential in ${credential.location} expires at ${formatTime(credential.expiresMs)}`,
    isRenewed ? "Keep the agent running and connected, so that it can renew it. Check: kubectl get csr" : undefined,
  );
}
