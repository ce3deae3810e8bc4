/**
 * Answers the calls on one connection to the gRPC server.
 *
 * It speaks HTTP/2 itself because node:http2 resets a call whose authority is a socket's path, which is what programs
 * built on older grpc-go send. With one method, no header needs to be read.
 */
import type { Socket } from "node:net";
import { messageOf } from "../system/errors.ts";
import { FrameReader, frame, GRPC, GrpcError } from "./protocol.ts";

/** A `GrpcError` that it throws gives the call its status. */
export type UnaryHandler = (request: Buffer) => Promise<Uint8Array>;

/** Past any of these, a connection is closed, and its caller dials again. No flow-control window is this small. */
const MAX_CONNECTION_BYTES = 16 << 10;
const MAX_CALLS_AT_ONCE = 4;

const PREFACE_BYTES = 24;
const HEAD_BYTES = 9;
const TYPE = { data: 0, headers: 1, settings: 4, ping: 6 };
const FLAG = { endStream: 1, ack: 1, endHeaders: 4, padded: 8 };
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

async function answer(stream: number, body: Buffer, handler: UnaryHandler): Promise<Buffer> {
  const frames = [
    http2Frame(TYPE.headers, FLAG.endHeaders, stream, REPLY_START, header("content-type", "application/grpc")),
  ];
  let trailers = [header("grpc-status", "0")];
  try {
    const [request] = new FrameReader().push(body);
    if (!request) throw new GrpcError(GRPC.internal, "the request has no whole message");
    frames.push(http2Frame(TYPE.data, 0, stream, frame(await handler(request))));
  } catch (error) {
    const text = encodeURIComponent(messageOf(error).slice(0, 500).toWellFormed());
    trailers = [
      header("grpc-status", String(error instanceof GrpcError ? error.status : GRPC.unknown)),
      header("grpc-message", text),
    ];
  }
  return Buffer.concat([...frames, http2Frame(TYPE.headers, FLAG.endHeaders | FLAG.endStream, stream, ...trailers)]);
}

export function serveConnection(socket: Socket, handler: UnaryHandler): void {
  const bodies = new Map<number, Buffer[]>();
  let received = Buffer.alloc(0);
  let at = PREFACE_BYTES;
  let calls = 0;
  const take = (type: number, flags: number, stream: number, payload: Buffer): void => {
    if ((type === TYPE.settings || type === TYPE.ping) && !(flags & FLAG.ack))
      socket.write(http2Frame(type, FLAG.ack, 0, ...(type === TYPE.ping ? [payload] : [])));
    if (type !== TYPE.data && type !== TYPE.headers) return;
    const body = bodies.get(stream) ?? [];
    bodies.set(stream, body);
    if (type === TYPE.data)
      body.push(flags & FLAG.padded ? payload.subarray(1, payload.length - (payload[0] ?? 0)) : payload);
    if (!(flags & FLAG.endStream)) return;
    bodies.delete(stream);
    if (++calls > MAX_CALLS_AT_ONCE) return void socket.destroy();
    void answer(stream, Buffer.concat(body), handler).then((reply) => {
      calls--;
      if (!socket.destroyed) socket.write(reply);
    });
  };
  socket.write(http2Frame(TYPE.settings, 0, 0));
  socket.on("data", (chunk: Buffer) => {
    if (received.length + chunk.length > MAX_CONNECTION_BYTES) return void socket.destroy();
    received = Buffer.concat([received, chunk]);
    while (!socket.destroyed && at + HEAD_BYTES <= received.length) {
      const end = at + HEAD_BYTES + received.readUIntBE(at, 3);
      if (end > received.length) return;
      take(
        received.readUInt8(at + 3),
        received.readUInt8(at + 4),
        received.readUInt32BE(at + 5),
        received.subarray(at + HEAD_BYTES, end),
      );
      at = end;
    }
  });
}
