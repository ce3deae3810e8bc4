/** The TLS handshake, and the decision to trust the peer. */
import { isIP, type Socket } from "node:net";
import * as tls from "node:tls";
import type { TrustedTime } from "../pki/trusted-time.ts";
import { DATE_FAULTS, hasDateFault, presentedChain, type Validity, validityOf, WRONG_SIGNER } from "../pki/validity.ts";
import { ProblemError } from "../problems/problem.ts";
import { codeOf } from "../system/errors.ts";
import { hostOf } from "../values/url.ts";
import type { ConnectionConfig } from "./access.ts";
import { blockedByClock, checkFloor, untrustedError } from "./dial-errors.ts";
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
  ca: string | undefined;
}

type VerifyChain = typeof import("../pki/chain.ts").verifyChain;

const contexts = new WeakMap<ConnectionConfig, { context: tls.SecureContext; onlyTls13: boolean }>();

function contextOf(access: ConnectionConfig, onlyTls13: boolean): tls.SecureContext {
  const cached = contexts.get(access);
  if (cached?.onlyTls13 === onlyTls13) return cached.context;
  const context = tls.createSecureContext({
    ...{ ca: access.endpoint.ca, cert: access.pair?.certificatePem, key: access.pair?.keyPem },
    ...(access.ecdhCurve && { ecdhCurve: access.ecdhCurve }),
    ...(onlyTls13 && { minVersion: "TLSv1.3" }),
    // A cluster's CA is often an intermediate, and its file then has no root.
    allowPartialTrustChain: true,
  });
  contexts.set(access, { context, onlyTls13 });
  return context;
}

function checkName(name: string, certificate: tls.PeerCertificate): Error | undefined {
  if (!tls.checkServerIdentity(name, certificate)) return undefined;
  const names = certificate.subjectaltname?.replace(/(DNS|IP Address):/g, "") || "no name";
  return new ProblemError("server-name-mismatch", `the server's certificate is not for ${name}, but for ${names}`);
}

/** `judge` runs before the client's last message of a TLS 1.3 handshake is sent, and that carries its certificate. */
function handshake(
  socket: Socket,
  name: string,
  options: tls.ConnectionOptions & { rejectUnauthorized: boolean },
  judge: (stream: tls.TLSSocket) => Validity | undefined,
): Promise<Secured> {
  const stream = tls.connect({
    socket,
    host: name,
    ...(isIP(name) ? {} : { servername: name }),
    checkServerIdentity: (_, certificate) => checkName(name, certificate),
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

/** The TLS library has verified the peer by the device's clock, which may be years behind. */
function judgeByClock(stream: tls.TLSSocket, { host }: Peer, time: TrustedTime | undefined): Validity {
  const validity = validityOf(presentedChain(stream));
  const floorMs = time?.floorMs();
  // What ended may be a certificate that the chain can do without, which only the other way of judging can tell.
  if (floorMs !== undefined && validity.untilMs < floorMs) time?.doubtClock();
  checkFloor(host, validity, floorMs);
  return validity;
}

/** The TLS library has let the handshake through, whatever it found. */
function judgeByFloor(stream: tls.TLSSocket, peer: Peer, floorMs: number, verifyChain: VerifyChain): Validity {
  const chain = presentedChain(stream);
  let validity = validityOf(chain);
  if (!stream.authorized || validity.untilMs < floorMs) {
    try {
      validity = verifyChain(chain, peer.ca, "server", peer.name);
    } catch (error) {
      // A wrong signer keeps its kind, so that the dialer goes on to the next CA of that name.
      throw untrustedError(peer.host, String(stream.authorizationError) === WRONG_SIGNER ? WRONG_SIGNER : error);
    }
  }
  const mismatch = checkName(peer.name, stream.getPeerCertificate());
  if (mismatch) throw mismatch;
  if (!stream.authorized && !hasDateFault(stream)) throw untrustedError(peer.host, stream.authorizationError);
  checkFloor(peer.host, validity, floorMs);
  return validity;
}

async function verified(
  socket: Socket,
  peer: Peer,
  time: TrustedTime | undefined,
  optionsFor: (ignoresClock: boolean) => tls.ConnectionOptions,
): Promise<Secured> {
  const floorMs = time?.ignoresClock ? time.floorMs() : undefined;
  if (floorMs !== undefined) {
    const { verifyChain } = await import("../pki/chain.ts");
    const options = { ...optionsFor(true), rejectUnauthorized: false };
    try {
      return await handshake(socket, peer.name, options, (stream) => judgeByFloor(stream, peer, floorMs, verifyChain));
    } catch (error) {
      if (!/PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL/.test(codeOf(error) ?? "")) throw error;
      time?.retryClock();
      throw blockedByClock(
        `the certificate of ${peer.host} is outside its dates by this device's clock, and it does not offer TLS 1.3`,
        "Turn on TLS 1.3 there, check its certificate's dates, or set the clock: timedatectl set-ntp true",
      );
    }
  }
  // Always explicit, or NODE_TLS_REJECT_UNAUTHORIZED could turn verification off.
  const options = { ...optionsFor(false), rejectUnauthorized: true };
  try {
    return await handshake(socket, peer.name, options, (stream) => judgeByClock(stream, peer, time));
  } catch (error) {
    if (DATE_FAULTS[codeOf(error) ?? ""]) time?.doubtClock();
    throw error;
  }
}

/** `offer` lists the protocols for ALPN. */
export function secureServer(
  socket: Socket,
  access: ConnectionConfig,
  offer: string[],
  time: TrustedTime | undefined,
): Promise<Secured> {
  const { server, serverName, ca, insecure } = access.endpoint;
  const name = serverName ?? hostOf(server);
  // In TLS 1.2 the client's certificate would leave before limpet could judge the server.
  const optionsFor = (ignoresClock: boolean): tls.ConnectionOptions => ({
    secureContext: contextOf(access, ignoresClock && access.pair !== undefined),
    ALPNProtocols: offer,
  });
  if (insecure) return handshake(socket, name, { ...optionsFor(false), rejectUnauthorized: false }, () => undefined);
  return verified(socket, { host: server.host, name, ca }, time, optionsFor);
}

/** An https:// proxy is verified against the system's roots. */
export async function secureProxy(socket: Socket, proxy: URL, time: TrustedTime | undefined): Promise<tls.TLSSocket> {
  return (await verified(socket, { host: proxy.host, name: hostOf(proxy), ca: undefined }, time, () => ({}))).stream;
}
