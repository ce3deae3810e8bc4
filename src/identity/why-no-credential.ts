import { nameMismatch } from "../kube/who-am-i.ts";
import { ProblemError } from "../problems/problem.ts";
import { formatDuration } from "../values/duration.ts";
import { formatTime } from "../values/time.ts";
import type { Credential } from "./credential.ts";
import type { Offer } from "./sources.ts";

/** Says exactly why nothing on offer can be used. */
export function whyNoCredential(
  { profile, credentials, faults }: Offer,
  lastHeld: Credential | undefined,
  { kubeconfigPath, nodeName, remedy }: { kubeconfigPath: string; nodeName?: string; remedy?: string | undefined },
  nowMs: number,
): ProblemError {
  const [fault] = faults;
  if (fault) return fault;
  const best = credentials[0] ?? lastHeld;
  if (!profile) return new ProblemError("credential-missing", `there is no kubeconfig at ${kubeconfigPath}`, remedy);
  if (!best) {
    const { pair, where } = profile.config.user;
    if (pair?.certificate.kind === "file") {
      return new ProblemError("credential-missing", `there is no certificate at ${pair.certificate.path}`, remedy);
    }
    const hasOwnFile = profile.config.file === kubeconfigPath;
    const message = hasOwnFile
      ? `${where} has no certificate, token or exec plugin`
      : "this device has no certificate yet";
    return new ProblemError("credential-missing", message, remedy);
  }
  const mismatch = nodeName ? nameMismatch(best.subject, nodeName) : undefined;
  if (mismatch) return mismatch;
  const endMs = best.expiresMs ?? nowMs;
  // Whole minutes keep the message the same from one look to the next.
  const ago = nowMs - endMs >= 120_000 ? `, ${formatDuration(nowMs - endMs)} ago` : "";
  const what = best.pair ? "certificate" : "token";
  return new ProblemError(
    "credential-expired",
    `the ${what} in ${best.location} expired at ${formatTime(endMs)}${ago}`,
    remedy,
  );
}
