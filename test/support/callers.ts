/** Callers of a node API on a loopback port. They do not verify its certificate, as the API server by default does not. */
import type { X509Certificate } from "node:crypto";
import { once } from "node:events";
import { request } from "node:https";
import type { Socket } from "node:net";
import { connect, type TLSSocket } from "node:tls";
import type { KeyPair } from "./pki.ts";

export interface Asking extends Partial<KeyPair> {
  token?: string;
  method?: string;
  ecdhCurve?: string;
  /** Asks for SPDY, as the API server does for exec. */
  upgrade?: boolean;
  headers?: Record<string, string>;
}

/** One request on a connection of its own. The path is sent as it is. */
export function ask(port: number, path: string, asking: Asking = {}): Promise<{ status: number; text: string }> {
  const { cert, key, method, token, upgrade, ecdhCurve } = asking;
  const headers = {
    ...(token ? { authorization: `Bearer ${token}` } : {}),
    ...(upgrade ? { connection: "Upgrade", upgrade: "SPDY/3.1" } : {}),
    ...asking.headers,
  };
  return new Promise((resolve, reject) => {
    request({
      host: "127.0.0.1",
      port,
      path,
      method,
      headers,
      cert,
      key,
      ecdhCurve,
      agent: false,
      rejectUnauthorized: false,
    })
      .on("response", (response) =>
        response
          .toArray()
          .then(
            (chunks) => resolve({ status: response.statusCode ?? 0, text: Buffer.concat(chunks).toString() }),
            reject,
          ),
      )
      .on("upgrade", (_, socket) => {
        socket.destroy();
        resolve({ status: 101, text: "" });
      })
      .on("error", reject)
      .end();
  });
}

export async function dial(port: number, { cert, key }: Partial<KeyPair> = {}): Promise<TLSSocket> {
  const socket = connect({ host: "127.0.0.1", port, cert, key, rejectUnauthorized: false });
  await once(socket, "secureConnect");
  return socket.on("error", () => {});
}

export async function servedCertificate(port: number): Promise<X509Certificate> {
  const socket = await dial(port);
  const certificate = socket.getPeerX509Certificate();
  socket.destroy();
  if (!certificate) throw new Error("the server showed no certificate");
  return certificate;
}

/** Sends a GET on an open connection, and gives the first bytes of the answer. `headers` are whole lines. */
export async function exchange(socket: Socket, path: string, headers = ""): Promise<string> {
  socket.write(`GET ${path} HTTP/1.1\r\nHost: device\r\n${headers}\r\n`);
  return String((await once(socket, "data"))[0]);
}
