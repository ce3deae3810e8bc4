/** An HTTP/1.1 Upgrade, on a socket of its own, which HTTP/2 has no way to carry through the API server's proxy. */
import * as http from "node:http";
import type { Socket } from "node:net";
import { Duplex } from "node:stream";
import { onAbort } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { ConnectionConfig } from "./access.ts";
import { type Request, requestHead, UpgradeRefused } from "./channel.ts";
import type { TrackedSocket } from "./dial/handshake.ts";
import { lostError } from "./dial-errors.ts";

/** TCP's probes keep a NAT's mapping while a followed log is quiet, and notice when it is gone. */
const PROBE_AFTER_MS = 45_000;
/** How long the peer has to read the end of a stream that was closed in good order. */
const LINGER_MS = 100_000;

/**
 * The API server's proxy closes both ways once either has ended, and what is still queued for a slow reader is then lost.
 * So an end is not passed on: what runs inside must mark its own, as TLS does, and the peer closes when it has read that.
 */
function carry(
  tracked: TrackedSocket,
  socket: Duplex,
  head: Buffer,
  clock: Clock,
  count: (bytes: number) => void,
): Duplex {
  const stream = new Duplex({
    read: () => void socket.resume(),
    write(chunk: Buffer, _, done): void {
      count(chunk.length);
      socket.write(chunk, done);
    },
    destroy(error, done): void {
      if (stream.writableFinished && !socket.destroyed)
        socket.resume().once("close", clock.after(LINGER_MS, tracked.forceClose));
      else tracked.forceClose();
      done(error);
    },
  });
  if (head.length > 0) stream.push(head);
  socket.on("data", (chunk: Buffer) => {
    count(chunk.length);
    if (!stream.destroyed && !stream.push(chunk)) socket.pause();
  });
  const close = (): void => {
    tracked.forceClose();
    stream.destroy();
  };
  socket.on("error", close).once("end", close).once("close", close);
  return stream;
}

/** Takes the tracked over, and closes it if it fails. `signal` ends only the wait for the answer. */
export function upgrade(
  tracked: TrackedSocket,
  config: ConnectionConfig,
  request: Request,
  { clock, count }: { clock: Clock; count(bytes: number): void },
  signal: AbortSignal,
): Promise<Duplex> {
  const { host } = config.endpoint.server;
  const agent = new http.Agent();
  agent.createConnection = (): Socket => tracked.stream;
  return new Promise<Duplex>((resolve, fail) => {
    const { path, headers } = requestHead(config, request);
    const outgoing = http.request({ agent, path, headers: { host, connection: "Upgrade", ...headers } });
    const detach = onAbort(signal, () => fail(signal.reason));
    outgoing.on("error", (error) => fail(lostError(host, error)));
    outgoing.once("response", (reply) => fail(new UpgradeRefused(host, reply.on("error", () => {}).statusCode ?? 0)));
    outgoing.once("upgrade", (_, socket, head) => {
      detach();
      tracked.tcp.established();
      tracked.tcp.socket.setKeepAlive(true, PROBE_AFTER_MS);
      resolve(carry(tracked, socket, head, clock, count));
    });
    outgoing.end();
  }).catch((error: unknown) => {
    tracked.forceClose();
    throw error;
  });
}
