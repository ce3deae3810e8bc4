import { nameMismatch } from "../../kube/who-am-i.ts";
import { ProblemError } from "../../problems/problem.ts";
import { formatDuration } from "../../values/duration.ts";
import { formatTime } from "../../values/time.ts";
import type { Credential } from "../credential.ts";
import type { LoadedKubeconfig } from "./kubeconfig-file.ts";

/** Says exactly why the best credential that there is cannot be used. */
export function whyUnusable(
  kubeconfig: LoadedKubeconfig | undefined,
  best: Credential | undefined,
  paths: { kubeconfig: string; bootstrap: string | undefined },
  nodeName: string | undefined,
  nowMs: number,
): ProblemError {
  const remedy =
    paths.bootstrap &&
    `limpet asks for a certificate with ${paths.bootstrap}. If that file is gone, run \`limpet join\`.`;
  if (!kubeconfig)
    return new ProblemError("credential-missing", `there is no kubeconfig at ${paths.kubeconfig}`, remedy);
  if (!best) {
    const { pair, where } = kubeconfig.config.user;
    if (pair?.certificate.kind === "file") {
      return new ProblemError("credential-missing", `there is no certificate at ${pair.certificate.path}`, remedy);
    }
    const hasOwnFile = kubeconfig.config.file === paths.kubeconfig;
    if (hasOwnFile)
      return new ProblemError("credential-missing", `${where} has no certificate, token or exec plugin`, remedy);
    // Every first bootstrap begins so. One that fails has an error of its own.
    const waiting = new ProblemError("credential-missing", "this device has no certificate yet", remedy);
    waiting.problem.severity = "warning";
    return waiting;
  }
  const mismatch = nodeName ? nameMismatch(best.subject, nodeName) : undefined;
  return mismatch ?? expiredCredential(best, nowMs, remedy);
}

export function expiredCredential(
  { expiresMs, pair, location }: Credential,
  nowMs: number,
  remedy?: string,
): ProblemError {
  const endMs = expiresMs ?? nowMs;
  // Whole minutes keep the message the same from one poll to the next.
  const ago = nowMs - endMs >= 120_000 ? `, ${formatDuration(nowMs - endMs)} ago` : "";
  const what = pair ? "certificate" : "token";
  return new ProblemError(
    "credential-expired",
    `the ${what} in ${location} expired at ${formatTime(endMs)}${ago}`,
    remedy,
  );
}
