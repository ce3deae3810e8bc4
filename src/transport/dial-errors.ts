import { ProblemError } from "../problems/problem.ts";
import { codeOf, reasonOf } from "../system/errors.ts";

/** The server's certificate is outside its dates by the device's clock. Which of the two is wrong is not yet known. */
export class OutsideValidity extends ProblemError {
  constructor(
    target: string,
    readonly side: "not yet valid" | "expired",
  ) {
    super("clock-wrong", `the certificate of ${target} is ${side} by this device's clock`);
  }
}

export function tcpError(target: string, error: unknown): ProblemError {
  if (error instanceof ProblemError) return error;
  const message = `cannot reach ${target}: ${reasonOf(error)}`;
  if (codeOf(error) === "ECONNREFUSED") return new ProblemError("connection-refused", message);
  return new ProblemError(codeOf(error) === "ETIMEDOUT" ? "connection-timeout" : "network-unreachable", message);
}

export function tlsError(target: string, error: unknown): ProblemError {
  if (error instanceof ProblemError) return error;
  const code = codeOf(error) ?? "";
  if (code === "CERT_NOT_YET_VALID") return new OutsideValidity(target, "not yet valid");
  if (code === "CERT_HAS_EXPIRED") return new OutsideValidity(target, "expired");
  if (code === "ECONNRESET" || code === "EPIPE") {
    return new ProblemError("connection-lost", `${target} closed the connection during the TLS handshake`);
  }
  if (!code.startsWith("ERR_") && /CERT|UNABLE_TO_|INVALID_(CA|PURPOSE)|PATH_LENGTH/.test(code)) {
    return new ProblemError(
      "server-untrusted",
      `the certificate of ${target} is not signed by the trusted CA: ${reasonOf(error)}`,
    );
  }
  return new ProblemError("tls-failed", `the TLS handshake with ${target} failed: ${reasonOf(error)}`);
}

export function lostError(target: string, error?: unknown): ProblemError {
  if (error instanceof ProblemError) return error;
  return new ProblemError(
    "connection-lost",
    `the connection to ${target} was lost${error ? `: ${reasonOf(error)}` : ""}`,
  );
}
