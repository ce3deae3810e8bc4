/** Takes queries over UDP and TCP. The rules limit how many packets get here. */
import { once } from "node:events";
import { createServer, type Socket } from "node:net";
import { setImmediate } from "node:timers/promises";
import { onAbort, sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { noteGarbage } from "../../system/garbage.ts";
import type { Address } from "../service-ports.ts";
import { framed, messagesOf } from "./framing.ts";
import { MAX_QUERY_BYTES, type Transport } from "./responder.ts";

export type Respond = (query: Buffer, transport: Transport) => Promise<Buffer | undefined>;

const MAX_CONNECTIONS = { caller: 16, all: 64 };
/** For a query to come whole, and for its reply to be taken. */
const IDLE_MS = 10_000;
/** One packet can hold thousands of queries, so the rules' limit does not bound a connection. */
const TCP_PAUSE_MS = 20;
/** Above one caller's burst, which the rules bound. */
const MAX_WAITING_DATAGRAMS = 1024;
const GARBAGE_PER_QUERY = 2048;

async function serveConnection(socket: Socket, respond: Respond, clock: Clock, signal: AbortSignal): Promise<void> {
  const closeLater = (): (() => void) => clock.after(IDLE_MS, () => socket.destroy());
  let cancel = closeLater();
  try {
    for await (const query of messagesOf(socket.iterator({ destroyOnReturn: false }), MAX_QUERY_BYTES)) {
      cancel();
      cancel = closeLater();
      const reply = await respond(query, "tcp");
      if (!reply) break;
      await new Promise((resolve) => socket.write(framed(reply), resolve));
      await sleep(clock, TCP_PAUSE_MS, signal);
    }
  } finally {
    cancel();
    socket.destroy();
  }
}

/** Resolves once it listens, which it does until the signal aborts. */
export async function listen({ ip, port }: Address, inner: Respond, clock: Clock, signal: AbortSignal): Promise<void> {
  const respond: Respond = (query, transport) => inner(query, transport).finally(() => noteGarbage(GARBAGE_PER_QUERY));
  // A caller that has gone, or a reply that cannot be sent, concerns that caller alone.
  const ignore = (): void => {};
  // The socket is read until it is empty. Were queries answered there, a device that answers more slowly than they come
  // would do nothing else, so each waits for a turn of the event loop of its own.
  let lastTurn: Promise<unknown> = Promise.resolve();
  let waiting = 0;
  const udp = await Bun.udpSocket({
    hostname: ip,
    port,
    socket: {
      data(socket, query, callerPort, caller): void {
        if (waiting >= MAX_WAITING_DATAGRAMS) return;
        waiting++;
        lastTurn = lastTurn.then(() => setImmediate()).then(() => waiting--);
        lastTurn
          .then(() => respond(query, "udp"))
          .then((reply) => reply && socket.send(reply, callerPort, caller))
          .catch(ignore);
      },
      error: ignore,
    },
  });
  onAbort(signal, () => udp.close());
  const open = new Set<Socket>();
  const server = createServer({ allowHalfOpen: true }, (socket) => {
    socket.on("error", ignore);
    const callers = [...open].filter(({ remoteAddress }) => remoteAddress === socket.remoteAddress);
    if (open.size >= MAX_CONNECTIONS.all || callers.length >= MAX_CONNECTIONS.caller) return void socket.destroy();
    open.add(socket);
    void serveConnection(socket, respond, clock, signal)
      .catch(ignore)
      .finally(() => open.delete(socket));
  });
  onAbort(signal, () => {
    server.close();
    for (const socket of open) socket.destroy();
  });
  await once(server.listen(port, ip), "listening");
  server.on("error", ignore);
}
