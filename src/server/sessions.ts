/** exec, attach and port-forward. The runtime's streaming server speaks their protocols, and limpet carries the bytes. */
import { type IncomingMessage, request } from "node:http";
import type { Socket } from "node:net";
import type { Upgrade } from "../http/front-end.ts";
import { HttpError } from "../http/http-error.ts";
import { onAbort, withDeadline } from "../system/async.ts";
import { messageOf, reasonOf } from "../system/errors.ts";
import { noteGarbage } from "../system/garbage.ts";
import { resetSocket } from "../transport/sockets.ts";
import { quote } from "../values/invalid.ts";
import { type Call, findContainer, findPod, isOn, type Target } from "./call.ts";
import type { Context } from "./context.ts";
import { LIMITS } from "./limits.ts";
import { delayPingsWhileBehind, pingWhileInputStalls } from "./pings.ts";

export type SessionKind = "exec" | "attach" | "portForward";

/** Only the headers that negotiate the stream are passed to the runtime. The caller's credential never is. */
const FORWARDED = /^(upgrade|x-stream-protocol-version|sec-websocket-(key|version|protocol))$/;
const MAX_REFUSAL_LENGTH = 1000;

interface Upstream {
  reply: IncomingMessage;
  socket: Socket;
  head: Buffer;
}

export function isSession(name: string): name is SessionKind {
  return name === "exec" || name === "attach" || name === "portForward";
}

function portsOf(query: URLSearchParams): number[] {
  const texts = query.getAll("port").flatMap((list) => list.split(","));
  const bad = texts.find((text) => !/^[1-9]\d{0,4}$/.test(text) || Number(text) > 65535);
  if (bad !== undefined) throw new HttpError(400, `${quote(bad)} is not a port. Give one from 1 to 65535`);
  return texts.map(Number);
}

/** Asks the runtime for a session, and gives the URL at which it waits. */
async function prepare(
  { pods, runtime }: Context,
  kind: SessionKind,
  { query }: Call,
  target: Target,
  signal: AbortSignal,
): Promise<string> {
  const pod = findPod(pods, target);
  if (kind === "portForward") {
    if (!pod.sandboxId) throw new HttpError(400, `pod ${quote(pod.name)} is not running`);
    return (await runtime.call("PortForward", { sandboxId: pod.sandboxId, ports: portsOf(query) }, signal)).url;
  }
  const container = findContainer(pod, target.container);
  if (container.current?.state !== "running")
    throw new HttpError(400, `container ${quote(container.name)} is not running`);
  const tty = isOn(query, "tty");
  // A terminal has one output.
  const streams = {
    tty,
    stdin: isOn(query, "input"),
    stdout: isOn(query, "output"),
    stderr: isOn(query, "error") && !tty,
  };
  if (!streams.stdin && !streams.stdout && !streams.stderr) throw new HttpError(400, "ask for input, output or error");
  const { id } = container.current;
  if (kind === "attach") return (await runtime.call("Attach", { id, ...streams }, signal)).url;
  if (!query.has("command")) throw new HttpError(400, "there is no command to run");
  return (await runtime.call("Exec", { id, command: query.getAll("command"), ...streams }, signal)).url;
}

/**
 * Opens the runtime's stream. No byte of the caller's is passed on until the runtime has upgraded, so the caller cannot
 * send it requests.
 */
function connect(url: string, { method, headers }: Call, signal: AbortSignal): Promise<Upstream> {
  const target = new URL(url, "http://localhost");
  if (target.protocol !== "http:") {
    throw new HttpError(502, "the runtime's streaming server uses TLS. Turn that off, and keep it on loopback");
  }
  const forwarded = Object.entries(headers).filter(([name]) => FORWARDED.test(name));
  // The runtime wants each version on a line of its own.
  const lines = forwarded.map(([name, value]) => [name, name.startsWith("x-") ? String(value).split(/ *, */) : value]);
  return new Promise((resolve, reject) => {
    const outgoing = request(target, {
      method,
      agent: false,
      headers: { ...Object.fromEntries(lines), connection: "Upgrade" },
    });
    const detach = onAbort(signal, () => outgoing.destroy());
    outgoing.on("upgrade", (reply, socket, head) => {
      detach();
      socket.on("error", () => {});
      resolve({ reply, socket, head });
    });
    outgoing.on("response", (reply) => {
      let text = "";
      const refuse = (): void =>
        reject(
          new HttpError(
            502,
            `the runtime refused the stream with ${reply.statusCode}: ${text.slice(0, MAX_REFUSAL_LENGTH).trim()}`,
          ),
        );
      reply.setEncoding("utf8").on("data", (chunk: string) => {
        text += chunk;
        if (text.length > MAX_REFUSAL_LENGTH) refuse();
      });
      reply.on("end", refuse).on("error", refuse);
    });
    outgoing.on("error", (error) =>
      reject(new HttpError(502, `cannot reach the runtime's streaming server: ${reasonOf(error)}`)),
    );
    outgoing.end();
  });
}

/** Resolves when the caller's connection has closed. Each direction moves at the pace of its reader. */
function splice(
  { system, settings }: Context,
  { connection }: Call,
  caller: Upgrade,
  upstream: Upstream,
): Promise<void> {
  const { clock } = system;
  const { rawHeaders } = upstream.reply;
  const lines = rawHeaders.map((text, at) => (at % 2 === 0 ? `${text}: ` : `${text}\r\n`));
  caller.socket.write(`HTTP/1.1 101 Switching Protocols\r\n${lines.join("")}\r\n`);
  if (upstream.head.length > 0) caller.socket.write(upstream.head);
  if (caller.head.length > 0) upstream.socket.write(caller.head);
  delayPingsWhileBehind(clock, caller.socket, upstream.socket);
  caller.socket.pipe(upstream.socket).pipe(caller.socket);
  if (/^SPDY\//i.test(upstream.reply.headers.upgrade ?? "")) {
    onAbort(connection.signal, pingWhileInputStalls(clock, caller.socket, upstream.socket, upstream.head));
  }
  upstream.socket.once("close", () => {
    // Closing with input unread would reset the connection, and lose the end of the output.
    caller.socket.unpipe(upstream.socket).resume();
    if (!upstream.socket.readableEnded) caller.socket.end();
  });

  let activeMs = clock.monotonicMs();
  for (const socket of [caller.socket, upstream.socket]) {
    socket.on("data", (chunk: Buffer) => {
      noteGarbage(chunk.length);
      activeMs = clock.monotonicMs();
    });
  }
  const checkIdle = (): void => {
    const leftMs = activeMs + settings.streamingConnectionIdleTimeout - clock.monotonicMs();
    if (leftMs > 0) connection.expireIn(leftMs, checkIdle);
    else connection.drop();
  };
  checkIdle();
  // Neither SPDY nor WebSocket half-closes, so the end of the caller's input means that it has left.
  caller.socket.once("end", () => connection.expireIn(LIMITS.requestMs));
  return new Promise((resolve) => {
    onAbort(connection.signal, () => {
      resetSocket(upstream.socket);
      resolve();
    });
  });
}

export async function serveSession(context: Context, kind: SessionKind, call: Call, target: Target): Promise<void> {
  const { connection, sink: caller } = call;
  if ("response" in caller) throw new HttpError(400, "Upgrade request required");
  const late = (): Error => new HttpError(504, "the container runtime did not answer in time");
  const upstream = await withDeadline(
    context.system.clock,
    LIMITS.runtimeMs,
    connection.signal,
    late,
    async (signal) => {
      const url = await prepare(context, kind, call, target, signal).catch((error: unknown) => {
        throw error instanceof HttpError ? error : new HttpError(502, `the container runtime: ${messageOf(error)}`);
      });
      return connect(url, call, signal);
    },
  );
  // The command is left out: it may hold a secret.
  context.log.info("session started", {
    kind,
    target: call.path.slice(kind.length + 2),
    user: call.user,
    from: connection.address,
  });
  await splice(context, call, caller, upstream);
}
