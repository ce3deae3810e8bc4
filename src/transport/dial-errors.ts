import { ProblemError } from "../problems/problem.ts";
import { codeOf, reasonOf } from "../system/errors.ts";
import { KEY_USAGE_ERROR, KEY_USAGE_REMEDY } from "../values/tls.ts";

/** The server's certificate is outside its dates by the device's clock. Which of the two is wrong is not yet known. */
export class OutsideValidity extends ProblemError {
  constructor(
    target: string,
    readonly side: "not yet valid" | "expired",
  ) {
    super("clock-wrong", `the certificate of ${target} is ${side} by this device's clock`);
  }
}

/** TCP connected, and then nothing came. */
export class HandshakeStalled extends ProblemError {
  constructor(message: string) {
    super("connection-timeout", message);
  }
}

/** `clock-wrong` is a warning where limpet works around it. This one keeps the device from connecting. */
export function blockedByClock(message: string, remedy: string): ProblemError {
  const error = new ProblemError("clock-wrong", message, remedy);
  error.problem.severity = "error";
  return error;
}

export function tcpError(target: string, error: unknown): ProblemError {
  if (error instanceof ProblemError) return error;
  const message = `cannot reach ${target}: ${reasonOf(error)}`;
  if (codeOf(error) === "ECONNREFUSED") return new ProblemError("connection-refused", message);
  return new ProblemError(codeOf(error) === "ETIMEDOUT" ? "connection-timeout" : "network-unreachable", message);
}

export function untrustedError(target: string, error: unknown): ProblemError {
  const message = `the certificate of ${target} is not signed by the trusted CA: ${reasonOf(error)}`;
  return new ProblemError("server-untrusted", message);
}

export function expiredError(target: string, detail = ""): ProblemError {
  return new ProblemError(
    "server-untrusted",
    `the certificate of ${target}, or of its CA, has expired${detail}`,
    "Renew it on the control plane: kubeadm certs renew apiserver",
  );
}

const remedyFor = (error: unknown): string | undefined =>
  codeOf(error) === KEY_USAGE_ERROR ? KEY_USAGE_REMEDY : undefined;

export function tlsError(target: string, error: unknown): ProblemError {
  if (error instanceof ProblemError) return error;
  const code = codeOf(error) ?? "";
  if (code === "ECONNRESET" || code === "EPIPE") {
    return new ProblemError("connection-lost", `${target} closed the connection during the TLS handshake`);
  }
  return new ProblemError(
    "tls-failed",
    `the TLS handshake with ${target} failed: ${reasonOf(error)}`,
    remedyFor(error),
  );
}

export function proxyError(proxy: URL, error: unknown): ProblemError {
  return new ProblemError("proxy-failed", `cannot use the proxy ${proxy.host}: ${reasonOf(error)}`, remedyFor(error));
}

export function lostError(target: string, error?: unknown): ProblemError {
  if (error instanceof ProblemError) return error;
  return new ProblemError(
    "connection-lost",
    `the connection to ${target} was lost${error ? `: ${reasonOf(error)}` : ""}`,
  );
}
