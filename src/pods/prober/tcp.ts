import { once } from "node:events";
import { connect } from "node:net";
import { abortable } from "../../system/async.ts";
import { reasonOf } from "../../system/errors.ts";

/** Throws unless the port takes a connection. */
export async function probeTcp(host: string, port: number, signal: AbortSignal): Promise<void> {
  const socket = connect({ host, port });
  try {
    await abortable(once(socket, "connect"), signal);
  } catch (error) {
    signal.throwIfAborted();
    throw new Error(`dial tcp ${host}:${port}: ${reasonOf(error)}`);
  } finally {
    socket.destroy();
  }
}
