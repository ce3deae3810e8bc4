/** Serves unary gRPC methods on a Unix socket. The socket's folder decides who may call. */
import { once } from "node:events";
import { createServer, type Socket } from "node:net";
import { onAbort } from "../system/async.ts";
import type { UnaryHandler } from "./server-connection.ts";

/** A plugin may register all its resources at once, each on a connection of its own. */
const MAX_CONNECTIONS = 512;

/** Resolves once it listens, and serves until the signal aborts. */
export async function serveUnary(socketPath: string, handler: UnaryHandler, signal: AbortSignal): Promise<void> {
  const open = new Set<Socket>();
  const server = createServer((socket) => {
    // The oldest goes, so that idle connections cannot keep a new caller out.
    const [oldest] = open;
    if (oldest && open.size >= MAX_CONNECTIONS && open.delete(oldest)) oldest.destroy();
    open.add(socket.on("close", () => open.delete(socket)));
    socket.on("error", () => socket.destroy());
    // The protocol is loaded for the first caller. What that has sent waits in the socket.
    void import("./server-connection.ts").then((it) => it.serveConnection(socket, handler));
  });
  await once(server.listen(socketPath), "listening");
  onAbort(signal, () => {
    server.close();
    for (const socket of open) socket.destroy();
  });
}
