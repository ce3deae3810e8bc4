import type { Socket } from "node:net";
import type { Clock } from "../system/clock.ts";
import type { Libc, TcpTuning } from "../system/libc.ts";
import type { Traffic } from "./network.ts";
import { type Cost, TcpSocket } from "./tcp-socket.ts";

function add(a: Cost, b: Cost): Cost {
  return {
    sentBytes: a.sentBytes + b.sentBytes,
    receivedBytes: a.receivedBytes + b.receivedBytes,
    handshakeBytes: a.handshakeBytes + b.handshakeBytes,
  };
}

/** Tracks every socket to the API server from its first instant, so that each can be closed and none goes uncounted. */
export class Sockets {
  readonly #open = new Set<TcpSocket>();
  #closedCost: Cost = { sentBytes: 0, receivedBytes: 0, handshakeBytes: 0 };

  constructor(
    private readonly clock: Clock,
    private readonly libc: Libc | undefined,
  ) {}

  open(address: string, port: number, tuning: TcpTuning): TcpSocket {
    const tcp = new TcpSocket(address, port, tuning, this.clock, this.libc);
    this.#open.add(tcp);
    tcp.socket.once("close", () => this.#forget(tcp));
    return tcp;
  }

  forceClose(tcp: TcpSocket): void {
    this.#forget(tcp);
    resetSocket(tcp.socket);
  }

  traffic(): Traffic {
    const cost = [...this.#open].reduce((sum, tcp) => add(sum, tcp.cost()), this.#closedCost);
    return { ...cost, openSockets: this.#open.size };
  }

  #forget(tcp: TcpSocket): void {
    if (this.#open.delete(tcp)) this.#closedCost = add(this.#closedCost, tcp.cost());
  }
}

/** A reset frees the descriptor even when the send buffer is full; only `destroy` stops a connect in progress. */
export function resetSocket(socket: Socket): void {
  if (socket.destroyed) return;
  try {
    if (!socket.connecting) socket.resetAndDestroy();
  } catch {
    // The peer closed it first.
  }
  socket.destroy();
}

/** Resolves on `event`, and rejects if the socket fails or closes first. */
export function socketEvent(socket: Socket, event: string): Promise<void> {
  return new Promise((resolve, reject) => {
    socket.once(event, () => resolve());
    socket.on("error", reject);
    socket.once("close", () => reject(Object.assign(new Error("connection closed"), { code: "ECONNRESET" })));
  });
}
