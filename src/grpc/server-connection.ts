/**
 * Answers the calls on one connection to the gRPC server.
 *
 * It speaks HTTP/2 itself because node:http2 resets a call whose authority is a socket's path, which is what programs
 * built on older grpc-go send.
 */

import type { Socket } from "node:net";
import { messageOf } from "../system/errors.ts";
import { FrameReader, frame, GRPC, GrpcError } from "./protocol.ts";
import { RequestPaths } from "./request-paths.ts";

/** A `GrpcError` that it throws gives the call its status. */
export type UnaryHandler = (request: Buffer, path: string) => Promise<Uint8Array>;

/** Past any of these, a connection is closed, and its caller dials again. No flow-control window is this small. */
const MAX_CONNECTION_BYTES = 16 << 10;
const MAX_CALLS_AT_ONCE = 4;

const PREFACE_BYTES = 24;
const HEAD_BYTES = 9;
const TYPE = { data: 0, headers: 1, reset: 3, settings: 4, ping: 6, goAway: 7, windowUpdate: 8, continuation: 9 };
const INITIAL_WINDOW_SIZE = 4;
const FIRST_WINDOW_BYTES = 65_535;
const MAX_FRAME_BYTES = 16_384;
const FLAG = { endStream: 1, ack: 1, endHeaders: 4, padded: 8, priority: 32 };
/** HPACK: no dynamic table is used, and the status is 200. */
const REPLY_START = Buffer.of(0x20, 0x88);

function http2Frame(type: number, flags: number, stream: number, ...payload: Uint8Array[]): Buffer {
  const whole = Buffer.concat([Buffer.alloc(HEAD_BYTES), ...payload]);
  whole.writeUIntBE(whole.length - HEAD_BYTES, 0, 3);
  whole.set([type, flags], 3);
  whole.writeUInt32BE(stream, 5);
  return whole;
}

/** In HPACK's literal form. Lengths from 127 take further bytes, of seven bits each. */
function header(name: string, value: string): Buffer {
  const over = value.length - 127;
  const length = over < 0 ? [value.length] : over < 128 ? [127, over] : [127, 128 | (over & 127), over >> 7];
  return Buffer.concat([Buffer.of(0, name.length), Buffer.from(name), Buffer.from(length), Buffer.from(value)]);
}

/** A reply's body that is still to be sent, and what follows it. */
interface Reply {
  body: Buffer;
  trailers: Buffer[];
}

interface Call {
  path: string;
  request: Buffer[];
  /** How much the caller will still take on this stream. */
  windowBytes: number;
  reply?: Reply;
}

async function answer({ path, request }: Call, handler: UnaryHandler): Promise<Reply> {
  try {
    const [message] = new FrameReader().push(Buffer.concat(request));
    if (!message) throw new GrpcError(GRPC.internal, "the request has no whole message");
    return { body: frame(await handler(message, path)), trailers: [header("grpc-status", "0")] };
  } catch (error) {
    const status = String(error instanceof GrpcError ? error.status : GRPC.unknown);
    const text = encodeURIComponent(messageOf(error).slice(0, 500).toWellFormed());
    return { body: Buffer.alloc(0), trailers: [header("grpc-status", status), header("grpc-message", text)] };
  }
}

class Connection {
  readonly #calls = new Map<number, Call>();
  readonly #paths = new RequestPaths();
  #headerBlock: Buffer[] = [];
  #windowBytes = FIRST_WINDOW_BYTES;
  #streamWindowBytes = FIRST_WINDOW_BYTES;
  #unanswered = 0;
  #lastStream = 0;
  #isGoingAway = false;

  constructor(
    private readonly socket: Socket,
    private readonly handler: UnaryHandler,
  ) {}

  /** Throws on a frame that is malformed. */
  take(type: number, flags: number, stream: number, payload: Buffer): void {
    const call = this.#calls.get(stream);
    if ((type === TYPE.settings || type === TYPE.ping) && !(flags & FLAG.ack)) {
      if (type === TYPE.settings) this.#takeSettings(payload);
      this.socket.write(http2Frame(type, FLAG.ack, 0, ...(type === TYPE.ping ? [payload] : [])));
    } else if (type === TYPE.windowUpdate) {
      if (stream === 0) this.#windowBytes += payload.readUInt32BE(0);
      else if (call) call.windowBytes += payload.readUInt32BE(0);
    } else if (type === TYPE.reset) {
      if (call?.reply) this.#unanswered--;
      this.#calls.delete(stream);
    } else if (type === TYPE.data || type === TYPE.headers || type === TYPE.continuation)
      this.#takeRequest(type, flags, stream, payload);
    this.#send();
  }

  /** The caller finishes the calls that have begun, and makes later ones on a new connection. */
  goAway(): void {
    if (this.#isGoingAway) return;
    this.#isGoingAway = true;
    const payload = Buffer.alloc(8);
    payload.writeUInt32BE(this.#lastStream);
    this.socket.write(http2Frame(TYPE.goAway, 0, 0, payload));
  }

  #takeSettings(payload: Buffer): void {
    for (let at = 0; at < payload.length; at += 6) {
      if (payload.readUInt16BE(at) !== INITIAL_WINDOW_SIZE) continue;
      const bytes = payload.readUInt32BE(at + 2);
      for (const call of this.#calls.values()) call.windowBytes += bytes - this.#streamWindowBytes;
      this.#streamWindowBytes = bytes;
    }
  }

  #takeRequest(type: number, flags: number, stream: number, padded: Buffer): void {
    if (this.#isGoingAway && stream > this.#lastStream) return;
    this.#lastStream = Math.max(stream, this.#lastStream);
    const call = this.#calls.get(stream) ?? { path: "", request: [], windowBytes: this.#streamWindowBytes };
    this.#calls.set(stream, call);
    const payload = flags & FLAG.padded ? padded.subarray(1, padded.length - padded.readUInt8(0)) : padded;
    if (type === TYPE.data) call.request.push(payload);
    else this.#headerBlock.push(payload.subarray(flags & FLAG.priority ? 5 : 0));
    if (type !== TYPE.data && flags & FLAG.endHeaders) {
      call.path = this.#paths.read(Buffer.concat(this.#headerBlock)) || call.path;
      this.#headerBlock = [];
    }
    if (!(flags & FLAG.endStream)) return;
    if (++this.#unanswered > MAX_CALLS_AT_ONCE) throw new Error("too many calls at once");
    void answer(call, this.handler).then((reply) => {
      if (this.socket.destroyed) return;
      if (this.#calls.get(stream) !== call) return void this.#unanswered--;
      this.socket.write(
        http2Frame(TYPE.headers, FLAG.endHeaders, stream, REPLY_START, header("content-type", "application/grpc")),
      );
      call.reply = reply;
      this.#send();
    });
  }

  /** Sends as much of each reply as the caller has room for. */
  #send(): void {
    for (const [stream, call] of this.#calls) {
      const { reply } = call;
      if (!reply) continue;
      for (;;) {
        const bytes = Math.min(reply.body.length, MAX_FRAME_BYTES, call.windowBytes, this.#windowBytes);
        if (bytes <= 0) break;
        this.socket.write(http2Frame(TYPE.data, 0, stream, reply.body.subarray(0, bytes)));
        reply.body = reply.body.subarray(bytes);
        call.windowBytes -= bytes;
        this.#windowBytes -= bytes;
      }
      if (reply.body.length > 0) continue;
      this.socket.write(http2Frame(TYPE.headers, FLAG.endHeaders | FLAG.endStream, stream, ...reply.trailers));
      this.#calls.delete(stream);
      this.#unanswered--;
    }
  }
}

export function serveConnection(socket: Socket, handler: UnaryHandler): void {
  const connection = new Connection(socket, handler);
  let received = Buffer.alloc(0);
  let at = PREFACE_BYTES;
  socket.write(http2Frame(TYPE.settings, 0, 0));
  socket.on("data", (chunk: Buffer) => {
    if (received.length + chunk.length > MAX_CONNECTION_BYTES) return void socket.destroy();
    received = Buffer.concat([received, chunk]);
    while (at + HEAD_BYTES <= received.length) {
      const end = at + HEAD_BYTES + received.readUIntBE(at, 3);
      if (end > received.length) return;
      try {
        const payload = received.subarray(at + HEAD_BYTES, end);
        connection.take(received.readUInt8(at + 3), received.readUInt8(at + 4), received.readUInt32BE(at + 5), payload);
      } catch {
        return void socket.destroy();
      }
      at = end;
    }
    if (at > MAX_CONNECTION_BYTES / 2) connection.goAway();
  });
}
