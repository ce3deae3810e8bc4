/** The TLS handshake, and the decision to trust the peer. */
import { isIP, type Socket } from "node:net";
import * as tls from "node:tls";
import { presentedChain, verifyChain } from "../pki/chain.ts";
import { isFor } from "../pki/names.ts";
import { systemRoots, webRoots } from "../pki/roots.ts";
import type { TrustedTime } from "../pki/trusted-time.ts";
import { isWithin, type Validity } from "../pki/validity.ts";
import { ProblemError } from "../problems/problem.ts";
import { codeOf } from "../system/errors.ts";
import { formatTime } from "../values/time.ts";
import { CURVES, POST_QUANTUM_CURVES } from "../values/tls.ts";
import { hostOf } from "../values/url.ts";
import type { ConnectionConfig, Endpoint } from "./access.ts";
import { expiredError, OutsideValidity, untrustedError } from "./dial-errors.ts";
import { socketEvent } from "./sockets.ts";

export interface Secured {
  stream: tls.TLSSocket;
  /** `undefined` if the peer was not verified. */
  validity: Validity | undefined;
}

interface Peer {
  /** For messages. */
  host: string;
  /** What its certificate must be for. */
  name: string;
  ca: string;
}

/** The handshake only showed how to make the next one. The caller dials again at once. */
export class HandshakeAgain extends ProblemError {
  constructor(host: string) {
    super("tls-failed", `${host} does not offer TLS 1.3`);
  }
}

/**
 * TLS 1.3 sends the client's certificate after the server has been judged, and TLS 1.2 before, unencrypted. So TLS 1.2
 * carries a certificate only to a server that has proved, in a handshake without one, that it has nothing newer.
 */
const tls12Only = new WeakMap<Endpoint, "claimed" | "proved">();

/** The library's verdict is not used, so it needs none. Given no list, it would load all the public ones. */
const NO_CAS: string[] = [];

const contexts = new WeakMap<ConnectionConfig, { context: tls.SecureContext; onlyTls13: boolean }>();

function contextOf(config: ConnectionConfig, onlyTls13: boolean): tls.SecureContext {
  const cached = contexts.get(config);
  if (cached?.onlyTls13 === onlyTls13) return cached.context;
  const context = tls.createSecureContext({
    ca: NO_CAS,
    cert: config.pair?.certificatePem,
    key: config.pair?.keyPem,
    minVersion: onlyTls13 ? "TLSv1.3" : "TLSv1.2",
    ecdhCurve: config.isClassical ? CURVES : POST_QUANTUM_CURVES,
  });
  contexts.set(config, { context, onlyTls13 });
  return context;
}

/** Of the paths to a trusted CA, the dates of one that is valid now. Without `time`, the device's clock says when that is. */
export function checkDates(host: string, paths: Validity[], time: TrustedTime | undefined): Validity {
  const latest = paths.reduce((best, path) => (path.untilMs > best.untilMs ? path : best));
  const clockMs = time ? time.believedClockMs() : Date.now();
  if (clockMs !== undefined) {
    const valid = paths.find((path) => isWithin(path, clockMs));
    if (valid) return valid;
    throw new OutsideValidity(host, latest.untilMs < clockMs ? "expired" : "not yet valid");
  }
  const floorMs = time?.floorMs() ?? 0;
  if (latest.untilMs >= floorMs) return latest;
  throw expiredError(
    host,
    `: it ended at ${formatTime(latest.untilMs)}, and the date is at least ${formatTime(floorMs)}`,
  );
}

function verify(stream: tls.TLSSocket, { host, name, ca }: Peer, time: TrustedTime | undefined): Validity {
  const chain = presentedChain(stream);
  let paths: Validity[];
  try {
    paths = verifyChain(chain, ca, "server");
  } catch (error) {
    throw untrustedError(host, error);
  }
  if (!chain[0] || !isFor(chain[0], name)) {
    const names = chain[0]?.subjectAltName?.replace(/(DNS|IP Address):/g, "") || "no name";
    throw new ProblemError("server-name-mismatch", `the server's certificate is not for ${name}, but for ${names}`);
  }
  return checkDates(host, paths, time);
}

/** `judge` alone decides. It runs before the client's last message of a TLS 1.3 handshake, which has its certificate. */
function handshake(
  socket: Socket,
  name: string,
  options: tls.ConnectionOptions,
  judge: (stream: tls.TLSSocket) => Validity | undefined,
): Promise<Secured> {
  const stream = tls.connect({
    socket,
    host: name,
    ...(isIP(name) ? {} : { servername: name }),
    rejectUnauthorized: false,
    checkServerIdentity: () => undefined,
    ...options,
  });
  return new Promise((resolve, reject) => {
    stream.once("secureConnect", () => {
      try {
        resolve({ stream, validity: judge(stream) });
      } catch (error) {
        reject(error);
        stream.destroy();
      }
    });
    socketEvent(stream, "secureConnect").catch(reject);
  });
}

/** `offer` lists the protocols for ALPN. */
export async function secureServer(
  socket: Socket,
  config: ConnectionConfig,
  offer: string[],
  time: TrustedTime | undefined,
): Promise<Secured> {
  const { endpoint } = config;
  const peer = { host: endpoint.server.host, name: endpoint.serverName ?? hostOf(endpoint.server) };
  const connect = (secureContext: tls.SecureContext): Promise<Secured> =>
    handshake(socket, peer.name, { secureContext, ALPNProtocols: offer }, (stream) =>
      endpoint.insecure ? undefined : verify(stream, { ...peer, ca: endpoint.ca ?? systemRoots() }, time),
    );
  if (!config.pair || endpoint.insecure || tls12Only.get(endpoint) === "proved")
    return connect(contextOf(config, false));
  if (tls12Only.delete(endpoint)) {
    const { stream } = await connect(contextOf({ ...config, pair: undefined }, false));
    if (stream.getProtocol() === "TLSv1.2") tls12Only.set(endpoint, "proved");
    stream.destroy();
    throw new HandshakeAgain(peer.host);
  }
  return connect(contextOf(config, true)).catch((error: unknown) => {
    if (!/PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL|HANDSHAKE_FAILURE/.test(codeOf(error) ?? "")) throw error;
    tls12Only.set(endpoint, "claimed");
    throw new HandshakeAgain(peer.host);
  });
}

export async function secureProxy(socket: Socket, proxy: URL, time: TrustedTime | undefined): Promise<tls.TLSSocket> {
  const peer = { host: proxy.host, name: hostOf(proxy), ca: webRoots() };
  return (await handshake(socket, peer.name, { ca: NO_CAS }, (stream) => verify(stream, peer, time))).stream;
}
