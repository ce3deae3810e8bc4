/** Carries bytes between a caller and a device, each way at the pace of its reader. They are TLS, and are not read. */
import type { Duplex } from "node:stream";
import type { InboundConnection } from "../../http/listener.ts";
import { onAbort } from "../../system/async.ts";
import type { Cancel, Clock } from "../../system/clock.ts";
import { noteGarbage } from "../../system/garbage.ts";
import { LIMITS } from "./limits.ts";

export interface TunnelParts {
  clock: Clock;
  /** Resolves to false if the device does not answer a ping. */
  isAlive(): Promise<boolean>;
  count(direction: "toDevice" | "fromDevice", bytes: number): void;
}

/** An upgraded request of the device's. */
export interface DeviceEnd {
  connection: InboundConnection;
  socket: Duplex;
}

/** Writes that follow each other more closely than this are one request. */
const ONE_REQUEST_MS = 1000;
/** With more than this on its way to the device, a slow link is reason enough for the device's silence. */
const BULK_BYTES = 16 << 10;

export class Tunnel {
  /** What the caller may still send before it is authorized. */
  #allowanceBytes: number = LIMITS.unauthorizedBytes;
  #heardMs: number;
  /** What the caller has sent since the device last sent anything. */
  #unanswered: { sinceMs: number; bytes: number; isOneRequest: boolean; cancel: Cancel } | undefined;

  /** `head` is what the caller has sent already. */
  constructor(
    private readonly parts: TunnelParts,
    private readonly caller: InboundConnection,
    private readonly device: DeviceEnd,
    head: Buffer,
  ) {
    this.#heardMs = parts.clock.monotonicMs();
    caller.trusted = true;
    caller.expireIn(LIMITS.unauthorizedMs, () => this.authorize());
    device.socket.on("data", (chunk: Buffer) => this.#fromDevice(chunk)).on("drain", () => this.#resumeCaller());
    caller.socket.on("data", (chunk: Buffer) => this.#toDevice(chunk)).on("drain", () => device.socket.resume());
    // The API server's proxy knows no half-closed stream, so the end of either side is the end of both.
    caller.socket.once("end", () => caller.drop());
    onAbort(caller.signal, () => {
      this.#unanswered?.cancel();
      device.connection.expireIn(LIMITS.requestMs);
      device.socket.resume().end(() => device.socket.destroy());
    });
    device.socket.once("end", () => this.#finish());
    onAbort(device.connection.signal, () => this.#finish());
    this.#toDevice(head);
    this.#resumeCaller();
  }

  authorize(): void {
    this.#allowanceBytes = Number.POSITIVE_INFINITY;
    this.#resumeCaller();
  }

  /** For when the device's address may have changed. Nothing else would tell the API server to stop using this. */
  dropIfSilent(): void {
    const { clock } = this.parts;
    const heardMs = this.#heardMs;
    clock.after(heardMs + LIMITS.silenceMs - clock.monotonicMs(), () => {
      if (this.#heardMs === heardMs && !this.#isBusy()) this.caller.drop();
    });
  }

  #isBusy(): boolean {
    return this.caller.socket.writableNeedDrain || (this.#unanswered?.bytes ?? 0) > BULK_BYTES;
  }

  /** The caller still gets what is queued for it. Its input is read on, since closing with some unread is a reset. */
  #finish(): void {
    const { socket } = this.caller;
    if (socket.writableEnded || socket.destroyed) return;
    this.#unanswered?.cancel();
    socket.resume().end(() => this.caller.expireIn(LIMITS.keepAliveMs));
  }

  #resumeCaller(): void {
    if (this.#allowanceBytes > 0 && !this.device.socket.writableNeedDrain) this.caller.socket.resume();
  }

  #toDevice(chunk: Buffer): void {
    const { socket } = this.caller;
    if (socket.writableEnded) return;
    const allowed = chunk.subarray(0, Math.min(chunk.length, this.#allowanceBytes));
    this.#allowanceBytes -= allowed.length;
    if (!this.device.socket.write(allowed) || this.#allowanceBytes === 0) socket.pause();
    if (allowed.length < chunk.length) socket.unshift(chunk.subarray(allowed.length));
    this.parts.count("toDevice", allowed.length);
    noteGarbage(allowed.length);
    this.#awaitReply(allowed.length);
  }

  #fromDevice(chunk: Buffer): void {
    if (this.caller.signal.aborted) return;
    this.#heardMs = this.parts.clock.monotonicMs();
    this.#unanswered?.cancel();
    this.#unanswered = undefined;
    if (!this.caller.socket.write(chunk)) this.device.socket.pause();
    this.parts.count("fromDevice", chunk.length);
    noteGarbage(chunk.length);
  }

  /**
   * The API server reuses a tunnel for logs, and would wait for minutes on one whose device has vanished. A caller that
   * goes on writing, as kubectl exec does with its pings, is in a session, which should outlast a stall of the link.
   */
  #awaitReply(bytes: number): void {
    const { clock, isAlive } = this.parts;
    const check = async (): Promise<void> => {
      const asked = this.#unanswered;
      const isWaiting = (): boolean => this.#unanswered === asked && asked?.isOneRequest === true && !this.#isBusy();
      if (isWaiting() && !(await isAlive()) && isWaiting()) this.caller.drop();
    };
    const nowMs = clock.monotonicMs();
    this.#unanswered ??= { sinceMs: nowMs, bytes: 0, isOneRequest: true, cancel: clock.after(LIMITS.replyMs, check) };
    this.#unanswered.bytes += bytes;
    this.#unanswered.isOneRequest = nowMs - this.#unanswered.sinceMs < ONE_REQUEST_MS;
  }
}
