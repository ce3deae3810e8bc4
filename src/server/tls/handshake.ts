/** The server's side of TLS, on any stream, and what it shows about the caller. */
import { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { createSecureContext, type PeerCertificate, type SecureContext, TLSSocket } from "node:tls";
import type { InboundConnection } from "../../http/listener.ts";
import { presentedChain, verifyChain } from "../../pki/chain.ts";
import { isWithin } from "../../pki/validity.ts";
import { onAbort, Slots } from "../../system/async.ts";
import { TokenBucket } from "../../system/backoff.ts";
import { codeOf, messageOf, reasonOf } from "../../system/errors.ts";
import { socketEvent } from "../../transport/sockets.ts";
import { KEY_USAGE_ERROR, KEY_USAGE_REMEDY, openSslCiphers, POST_QUANTUM_CURVES } from "../../values/tls.ts";
import type { NodeContext } from "../context.ts";
import { LIMITS } from "../limits.ts";
import { type Material, TlsMaterial } from "./material.ts";
import type { ServingCertificate } from "./serving-certificate.ts";

export interface Secured {
  socket: TLSSocket;
  /** The caller's certificate, for as long as the CA that verified it is the trusted one. */
  certificate(): Promise<PeerCertificate | undefined>;
}

/** On a stream that is no socket, Bun's TLS calls each write done at once, however much that stream has queued. */
function writeAtPaceOf(stream: Duplex, socket: TLSSocket): void {
  const [write, writev] = [socket._write.bind(socket), socket._writev?.bind(socket)];
  const paced = (done: (error?: Error | null) => void) => (error?: Error | null) =>
    error || !stream.writableNeedDrain ? done(error) : stream.once("drain", done);
  socket._write = (chunk, encoding, done) => write(chunk, encoding, paced(done));
  if (writev) socket._writev = (chunks, done) => writev(chunks, paced(done));
}

export class Handshaker {
  readonly #material: TlsMaterial;
  readonly #slots = new Slots(LIMITS.handshakes);
  readonly #complaints = new TokenBucket(1, 600_000);
  #latest: { material: Material; secureContext: SecureContext } | undefined;

  constructor(
    private readonly context: NodeContext,
    issued: ServingCertificate | undefined,
  ) {
    this.#material = new TlsMaterial(context, issued);
  }

  async secure(connection: InboundConnection): Promise<Secured> {
    this.context.system.clock.after(LIMITS.handshakeSlotMs, await this.#slots.take(connection.signal));
    const material = await this.#material.current();
    const { clientCa } = material;
    connection.signal.throwIfAborted();
    const socket = new TLSSocket(connection.socket, {
      isServer: true,
      secureContext: this.#secureContext(material),
      ALPNProtocols: ["http/1.1"],
      requestCert: clientCa !== undefined,
      rejectUnauthorized: false,
    });
    if (!(connection.socket instanceof Socket)) writeAtPaceOf(connection.socket, socket);
    socket.on("error", (error) => {
      this.#explain(error, connection);
      connection.drop();
    });
    onAbort(connection.signal, () => socket.destroy());
    await socketEvent(socket, "secure");
    const isVerified = clientCa !== undefined && this.#isTrusted(socket, clientCa);
    const certificate = isVerified ? socket.getPeerCertificate() : undefined;
    return {
      socket,
      certificate: async () => ((await this.#material.current()).clientCa === clientCa ? certificate : undefined),
    };
  }

  /** The kubelet would serve this caller, who is told only of a TLS alert. Anybody can cause it, so it is no problem. */
  #explain(error: unknown, { address }: InboundConnection): void {
    const { system, log } = this.context;
    if (codeOf(error) !== KEY_USAGE_ERROR || !this.#complaints.take(system.clock.monotonicMs())) return;
    log.warn("refusing a caller", { address, cause: reasonOf(error), remedy: KEY_USAGE_REMEDY });
  }

  /** A new context for new material also ends the resumption of sessions that the old CA verified. */
  #secureContext(material: Material): SecureContext {
    if (this.#latest && Bun.deepEquals(this.#latest.material, material)) return this.#latest.secureContext;
    const { pair, clientCa } = material;
    if (!pair) throw new Error("there is no usable serving certificate");
    const { tlsMinVersion, tlsCipherSuites } = this.context.settings;
    const secureContext = createSecureContext({
      cert: pair.certificatePem,
      key: pair.keyPem,
      ca: clientCa,
      minVersion: tlsMinVersion === "VersionTLS13" ? "TLSv1.3" : "TLSv1.2",
      ciphers: openSslCiphers(tlsCipherSuites).join(":") || undefined,
      ecdhCurve: POST_QUANTUM_CURVES,
      sessionIdContext: "limpet",
    });
    this.#latest = { material, secureContext };
    return secureContext;
  }

  /** The API server's date decides, since the device's clock may be wrong. */
  #isTrusted(socket: TLSSocket, clientCa: string): boolean {
    const { nowMs, log } = this.context;
    try {
      return verifyChain(presentedChain(socket), clientCa, "client").some((path) => isWithin(path, nowMs()));
    } catch (error) {
      log.debug("a caller's certificate is not trusted", { cause: messageOf(error) });
      return false;
    }
  }
}
