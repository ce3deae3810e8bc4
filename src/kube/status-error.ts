import * as v from "valibot";
import type { Code } from "../problems/catalogue.ts";
import { ProblemError } from "../problems/problem.ts";

export const StatusSchema = v.object({
  code: v.optional(v.number()),
  reason: v.optional(v.string()),
  message: v.optional(v.string()),
  details: v.optional(
    v.object({
      retryAfterSeconds: v.optional(v.number()),
      causes: v.optional(v.array(v.object({ reason: v.optional(v.string()) }))),
    }),
  ),
});

export type Status = v.InferOutput<typeof StatusSchema>;

/** No answer may silence the agent for longer than this. */
const MAX_RETRY_AFTER_MS = 300_000;

function codeFor(status: number): Code {
  if (status === 401) return "credential-rejected";
  if (status === 403) return "forbidden";
  if (status === 429) return "server-throttling";
  return status >= 400 && status < 500 ? "request-refused" : "server-error";
}

/** The API server, or something in front of it, answered, and the answer was no. */
export class StatusError extends ProblemError {
  readonly retryAfterMs: number;
  readonly causes: string[];
  /** False if the answer is not a Kubernetes Status. A balancer's 404 says nothing about an object. */
  readonly fromApiServer: boolean;

  constructor(
    action: string,
    readonly status: number,
    body: Status | undefined,
    retryAfterSeconds: number = body?.details?.retryAfterSeconds ?? 0,
  ) {
    super(codeFor(status), `${action}: the API server answered ${status}${body?.message ? `: ${body.message}` : ""}`);
    this.retryAfterMs = Math.min(MAX_RETRY_AFTER_MS, Math.max(0, retryAfterSeconds * 1000));
    this.causes = body?.details?.causes?.map((cause) => cause.reason ?? "") ?? [];
    this.fromApiServer = body?.code === status;
  }
}

export function hasStatus(error: unknown, ...statuses: number[]): error is StatusError {
  return error instanceof StatusError && statuses.includes(error.status);
}

/** Whether the API server itself said that the object does not exist. */
export function isNotFound(error: unknown): boolean {
  return hasStatus(error, 404) && error.fromApiServer;
}

export function retryAfterMs(error: unknown): number {
  return error instanceof StatusError ? error.retryAfterMs : 0;
}
