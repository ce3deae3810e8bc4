/** The rules by which a pool of HTTP/1.1 sockets acts as one connection. They know nothing of real sockets. */
import { type Channel, isWatch, type Request, type Response } from "./channel.ts";
import { OpenRequests } from "./open-requests.ts";

/**
 * The heartbeat keeps a socket to itself, so that it never needs a handshake behind a download. Calls share one spare,
 * which is closed once it has been idle from one heartbeat to the next, since it could die unnoticed behind a NAT.
 */
export class IdleSockets<Socket> {
  #heartbeats: Socket | undefined;
  #spare: { socket: Socket; isStale: boolean } | undefined;

  constructor(
    first: Socket,
    private readonly close: (socket: Socket) => void,
  ) {
    this.#spare = { socket: first, isStale: false };
  }

  /** `undefined` means that the request dials, as a watch always does. */
  take(request: Request): Socket | undefined {
    if (isWatch(request)) return undefined;
    const socket = (request.kind === "heartbeat" && this.#heartbeats) || this.#spare?.socket;
    if (socket) this.forget(socket);
    return socket;
  }

  /** Takes a socket back after a whole reply. */
  put(request: Request, socket: Socket): void {
    if (request.kind === "heartbeat" && !this.#heartbeats) {
      this.#heartbeats = socket;
      if (this.#spare?.isStale) this.close(this.#spare.socket);
      else if (this.#spare) this.#spare.isStale = true;
    } else if (this.#spare) this.close(socket);
    else this.#spare = { socket, isStale: false };
  }

  /** The owner calls this for each socket that closes. */
  forget(socket: Socket): void {
    if (this.#heartbeats === socket) this.#heartbeats = undefined;
    if (this.#spare?.socket === socket) this.#spare = undefined;
  }
}

/** A heartbeat that is lost takes its socket with it, so the next one's answer says nothing of the watches' sockets. */
export function restartingWatches(pool: Channel): Channel["send"] {
  const requests = new OpenRequests(pool);
  let lostHeartbeat = false;
  return async (request, signal): Promise<Response> => {
    if (request.kind !== "heartbeat") return requests.send(request, signal);
    const followsLoss = lostHeartbeat;
    lostHeartbeat = true;
    const response = await requests.send(request, signal);
    lostHeartbeat = false;
    // A transfer is reason enough for a heartbeat to be late.
    if (followsLoss && requests.transfers === 0) requests.endWatches();
    return response;
  };
}
