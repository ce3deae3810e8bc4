/** Asks a proxy for a tunnel to the API server. Errors carry no address: the dialer adds the proxy's. */
import type { Socket } from "node:net";
import { hostOf, portOf } from "../../values/url.ts";

const MAX_REPLY_BYTES = 16 << 10;

/** Sends a message and reads the reply, which is whole when `isWhole` says so. The server never speaks first. */
function exchange(socket: Socket, message: string | Buffer, isWhole: (reply: Buffer) => boolean): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    let reply = Buffer.alloc(0);
    const finish = (failure?: string): void => {
      socket.off("data", onData).off("close", onClose);
      if (failure) reject(new Error(failure));
      else resolve(reply);
    };
    const onClose = (): void => finish("it closed the connection");
    const onData = (chunk: Buffer): void => {
      reply = Buffer.concat([reply, chunk]);
      if (isWhole(reply)) finish();
      else if (reply.length > MAX_REPLY_BYTES) finish("its reply is too long");
    };
    socket.on("data", onData).on("close", onClose).write(message);
  });
}

/** A URL's user name or password as bytes, with its %XX escapes undone and a stray % left alone. */
function unescaped(text: string): Buffer {
  const latin1 = text.replace(/%([\da-f]{2})/gi, (_, hex: string) => String.fromCharCode(Number.parseInt(hex, 16)));
  return Buffer.from(latin1, "latin1");
}

/** The value of an authorization header for a URL's user name and password. */
export function basicLogin({ username, password }: URL): string {
  return `Basic ${unescaped(`${username}:${password}`).toString("base64")}`;
}

async function httpConnect(socket: Socket, proxy: URL, server: URL): Promise<void> {
  const target = `${server.hostname}:${portOf(server)}`;
  const authorization = proxy.username ? `Proxy-Authorization: ${basicLogin(proxy)}\r\n` : "";
  const request = `CONNECT ${target} HTTP/1.1\r\nHost: ${target}\r\n${authorization}\r\n`;
  const reply = await exchange(socket, request, (bytes) => /\r?\n\r?\n/.test(bytes.toString("latin1")));
  const status = /^HTTP\/1\.[01] (\d{3})/.exec(reply.toString("latin1"))?.[1];
  if (status === "407") throw new Error("it answered 407: it wants another user name and password");
  if (!status?.startsWith("2"))
    throw new Error(status ? `it answered ${status} to CONNECT ${target}` : "it does not speak HTTP");
}

async function socksConnect(socket: Socket, proxy: URL, server: URL): Promise<void> {
  const sized = (bytes: Buffer): Buffer => Buffer.concat([Buffer.from([bytes.length]), bytes]);
  const twoBytes = (reply: Buffer): boolean => reply.length >= 2;
  const [version, method] = await exchange(socket, Buffer.from(proxy.username ? [5, 2, 0, 2] : [5, 1, 0]), twoBytes);
  if (version !== 5) throw new Error("it does not speak SOCKS5");
  if (method === 2) {
    const login = Buffer.concat([Buffer.from([1]), sized(unescaped(proxy.username)), sized(unescaped(proxy.password))]);
    if ((await exchange(socket, login, twoBytes))[1] !== 0) throw new Error("it refused the user name and password");
  } else if (method !== 0) throw new Error("it wants a user name and password");
  const port = Buffer.from([portOf(server) >> 8, portOf(server) & 255]);
  const request = Buffer.concat([Buffer.from([5, 1, 0, 3]), sized(Buffer.from(hostOf(server))), port]);
  const addressBytes = (reply: Buffer): number => ({ 1: 4, 4: 16 })[reply[3] ?? 0] ?? 1 + (reply[4] ?? 0);
  const reply = await exchange(
    socket,
    request,
    (bytes) => Boolean(bytes[1]) || bytes.length >= 6 + addressBytes(bytes),
  );
  if (reply[1] !== 0) throw new Error(`it refused the tunnel with SOCKS code ${reply[1]}`);
}

export function openTunnel(socket: Socket, proxy: URL, server: URL): Promise<void> {
  return (proxy.protocol.startsWith("socks") ? socksConnect : httpConnect)(socket, proxy, server);
}
