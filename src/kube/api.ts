import * as v from "valibot";
import { hasCode, type Problem, ProblemError } from "../problems/problem.ts";
import { onAbort, scoped, sleep, type Topic } from "../system/async.ts";
import type { Backoff } from "../system/backoff.ts";
import type { Clock } from "../system/clock.ts";
import { messageOf } from "../system/errors.ts";
import {
  type Channel,
  ConnectionReplaced,
  type Request,
  type Response,
  readBody,
  type WatchKind,
} from "../transport/channel.ts";
import { formatDuration } from "../values/duration.ts";
import { parseJson } from "../values/json.ts";
import { lines, NEWLINE } from "./lines.ts";
import { type Query, withQuery } from "./paths.ts";
import { decodeProtobufStatus } from "./protobuf.ts";
import { Reachability } from "./reachability.ts";
import { ResourceVersionTracker } from "./resource-versions.ts";
import { isNotFound, retryAfterMs, StatusError, StatusSchema } from "./status-error.ts";
import { TransferDeadline } from "./transfer-deadline.ts";

export type Schema<T> = v.GenericSchema<unknown, T>;

export interface Call {
  method: Request["method"];
  /** Made with `path` from paths.ts. */
  path: string;
  query?: Query;
  body?: unknown;
  patch?: "merge" | "strategic-merge";
  /** Default: JSON. */
  accept?: string;
  /** How long the reply may be silent. */
  timeoutMs?: number;
}

/** How long a call or a watch event may be silent by default, waiting for a connection included. */
export const CALL_TIMEOUT_MS = 30_000;
export const MAX_REPLY_BYTES = 16 << 20;
const MAX_ERROR_BYTES = 256 << 10;

/** The smallest reply that the API server gives to a write: the object's metadata, in protobuf. */
const METADATA_ONLY =
  "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/** Typed calls to the API server. Each is one attempt with a deadline: retrying is the caller's loop. */
export class Api {
  readonly versions = new ResourceVersionTracker();
  readonly reachability: Reachability;
  #receivedBytes = 0;

  /** `connected` tells of each new connection. */
  constructor(
    private readonly channel: Channel,
    private readonly clock: Clock,
    connected?: Topic,
  ) {
    this.reachability = new Reachability(connected);
  }

  /** Whether all requests now share one connection, all the way to the API server. */
  get isEndToEnd(): boolean {
    return this.channel.isEndToEnd ?? false;
  }

  async call<T>(call: Call, schema: Schema<T>, signal: AbortSignal): Promise<T> {
    return decode(describeCall(call), (await this.transfer(call, readDecoded, signal)).toString(), schema);
  }

  /** A write whose result is not needed. Resolves to the reply's bytes, for `resourceVersionOf`. */
  write(call: Call, signal: AbortSignal): Promise<Buffer> {
    return this.transfer({ accept: METADATA_ONLY, ...call }, readDecoded, signal);
  }

  /** A consistent read. `undefined` means that the API server said the object does not exist. */
  async find<T>(path: string, schema: Schema<T>, signal: AbortSignal): Promise<T | undefined> {
    try {
      return await this.call({ method: "GET", path }, schema, signal);
    } catch (error) {
      if (isNotFound(error)) return undefined;
      throw error;
    }
  }

  /** Hands a reply to `read` as it arrives. The request ends when `read` does. */
  transfer<T>(call: Call, read: (response: Response) => Promise<T>, parent: AbortSignal): Promise<T> {
    return scoped(parent, async (signal, abort) => {
      const deadline = this.#deadline(call, abort);
      onAbort(signal, deadline.cancel);
      const response = await this.#send(call, "call", signal);
      return read({ ...response, body: this.#counted(response.body, (chunk) => deadline.arrived(chunk.length)) });
    });
  }

  /**
   * Opens a watch, and resolves to its events' lines. An event has a deadline once a part of it has come, which
   * `onPart` is told of. The caller owes one for the other waits, and to abort the signal at the end.
   */
  async watch(call: Call, kind: WatchKind, parent: AbortSignal, onPart?: () => void): Promise<AsyncGenerator<string>> {
    const own = new AbortController();
    let deadline: TransferDeadline | undefined;
    onAbort(parent, () => {
      own.abort(parent.reason);
      deadline?.cancel();
    });
    const response = await this.#send(call, kind, own.signal);
    const time = (chunk: Uint8Array): void => {
      const unfinished = chunk.length - 1 - chunk.lastIndexOf(NEWLINE);
      if (unfinished < chunk.length) {
        deadline?.cancel();
        deadline = undefined;
      }
      if (unfinished === 0 || own.signal.aborted) return;
      deadline ??= this.#deadline(call, (reason) => own.abort(reason));
      deadline.arrived(unfinished);
      onPart?.();
    };
    return lines(this.#counted(response.body, time));
  }

  /** The problem to report for a failed call, unless it only repeats the outage that the heartbeat reports. */
  ownProblem(error: unknown): Problem | undefined {
    const isAnswer = hasCode(error, "forbidden", "request-refused", "server-error");
    return isAnswer && this.reachability.isReachable ? error.problem : undefined;
  }

  /** Waits before a retry: as long as the server asked, and less if the trouble was a connection that is now back. */
  async backOff(backoff: Backoff, error: unknown, signal: AbortSignal): Promise<void> {
    if (error instanceof ConnectionReplaced) return;
    const delayMs = retryAfterMs(error) + backoff.nextMs();
    if (retryAfterMs(error) === 0) await this.reachability.resumed.next(this.clock, delayMs, signal);
    else await sleep(this.clock, delayMs, signal);
  }

  #deadline(call: Call, abort: (reason: Error) => void): TransferDeadline {
    const timeoutMs = call.timeoutMs ?? CALL_TIMEOUT_MS;
    const expire = (why: string): void => {
      const what = why === "silent" ? `no answer in ${formatDuration(timeoutMs)}` : "the reply comes too slowly to end";
      abort(new ProblemError("connection-timeout", `${describeCall(call)}: ${what}`));
    };
    return new TransferDeadline(this.clock, timeoutMs, () => this.#receivedBytes, expire);
  }

  async *#counted(body: Response["body"], onChunk: (chunk: Uint8Array) => void): AsyncGenerator<Uint8Array> {
    for await (const chunk of body) {
      this.#receivedBytes += chunk.length;
      onChunk(chunk);
      yield chunk;
    }
  }

  async #send(call: Call, kind: Request["kind"], signal: AbortSignal): Promise<Response> {
    const headers: Record<string, string> = { accept: call.accept ?? "application/json" };
    const isRead = call.method === "GET" && !call.query?.watch;
    // The API server compresses reads and lists of over 128 KiB, and nothing else.
    if (isRead) headers["accept-encoding"] = "gzip";
    const body = call.body === undefined ? undefined : JSON.stringify(call.body);
    if (body) headers["content-type"] = call.patch ? `application/${call.patch}-patch+json` : "application/json";
    const request: Request = {
      method: call.method,
      path: withQuery(call.path, call.query),
      headers,
      body,
      kind,
      endsMessage: kind === "call" ? undefined : (chunk) => chunk.at(-1) === NEWLINE,
    };
    const response = await this.channel.send(request, signal).catch((error: unknown) => {
      if (!signal.aborted && !(error instanceof ConnectionReplaced)) this.reachability.set("unreachable");
      throw error;
    });
    if (response.status < 200 || response.status >= 300) throw await refusal(describeCall(call), response);
    this.reachability.set("reachable");
    return response;
  }
}

function describeCall(call: Call): string {
  return `${call.method} ${call.path}`;
}

export async function readDecoded(response: Response, maxBytes: number = MAX_REPLY_BYTES): Promise<Buffer> {
  const bytes = await readBody(response, maxBytes);
  if (response.header("content-encoding") !== "gzip") return bytes;
  const { gunzipSync } = await import("node:zlib");
  return gunzipSync(bytes, { maxOutputLength: maxBytes });
}

async function refusal(action: string, response: Response): Promise<StatusError> {
  const bytes = await readDecoded(response, MAX_ERROR_BYTES).catch(() => Buffer.alloc(0));
  let status = decodeProtobufStatus(bytes);
  try {
    status ??= v.parse(StatusSchema, parseJson(bytes.toString()));
  } catch {
    // A balancer's error page: its status code is all there is to know.
  }
  const retryAfter = response.header("retry-after") ?? "";
  const dated = (Date.parse(retryAfter) - Date.parse(response.header("date") ?? "")) / 1000;
  return new StatusError(
    action,
    response.status,
    status,
    /^\d+$/.test(retryAfter) ? Number(retryAfter) : dated || undefined,
  );
}

/** Parses what the API server sent. An error names the field, never its value, which may be a secret. */
export function decode<T>(action: string, text: string, schema: Schema<T>): T {
  try {
    return conform(parseJson(text), schema);
  } catch (error) {
    throw new ProblemError("server-error", `${action}: cannot read the API server's reply: ${messageOf(error)}`);
  }
}

export function conform<T>(value: unknown, schema: Schema<T>): T {
  const result = v.safeParse(schema, value, { abortEarly: true });
  if (result.success) return result.output;
  throw new Error(`${v.getDotPath(result.issues[0]) ?? "the whole"} is not what Kubernetes defines`);
}
