import type { Duplex } from "node:stream";
import type { Cancel, Clock } from "../system/clock.ts";

/** A SPDY ping, in hexadecimal, is this and four bytes more. It may come in pieces, and the next waits for its answer. */
const PING_HEADER = "8003000600000004";
const PING_BYTES = 12;
/** A caller that has kept up for this long has taken all that the runtime had queued. */
const CAUGHT_UP_MS = 1000;
/** A server's pings have even numbers. The runtime ignores the answer to one that it did not send. */
const OWN_PING = Buffer.from(`${PING_HEADER}fffffffe`, "hex");
const STALL_PING_MS = 3000;

/**
 * When a command ends, the container runtime closes its socket, perhaps with megabytes still queued for a slow link. A
 * ping from the caller would reset that socket and lose them, so pings are held while the output lags. Other input goes
 * at once: it may be a Ctrl-C. Call this before piping the two together.
 */
export function delayPingsWhileBehind(clock: Clock, caller: Duplex, runtime: Duplex): void {
  let behind = false;
  let held = "";
  let cancel: Cancel | undefined;
  const release = (): void => {
    held = "";
    while (runtime.writableCorked) runtime.uncork();
  };
  caller.on("data", (chunk: Buffer) => {
    if (!behind) return;
    held += chunk.toString("hex", 0, PING_BYTES + 1);
    if (held.length <= 2 * PING_BYTES && PING_HEADER.startsWith(held.slice(0, PING_HEADER.length))) runtime.cork();
    else release();
  });
  runtime.on("pause", () => {
    behind = true;
  });
  runtime.on("resume", () => {
    cancel?.();
    cancel = clock.after(CAUGHT_UP_MS, () => {
      behind = runtime.isPaused();
      if (!behind) release();
    });
  });
}

/** Finds the ends of SPDY frames: each has a header of 8 bytes, whose last three give the length of the rest. */
class FrameTracker {
  readonly #header = Buffer.alloc(8);
  #headerBytes = 0;
  #bodyBytesLeft = 0;

  get isBetweenFrames(): boolean {
    return this.#headerBytes === 0 && this.#bodyBytesLeft === 0;
  }

  take(chunk: Buffer): void {
    for (let at = 0; at < chunk.length; ) {
      const skipped = Math.min(this.#bodyBytesLeft, chunk.length - at);
      this.#bodyBytesLeft -= skipped;
      const copied = chunk.copy(this.#header, this.#headerBytes, at + skipped);
      at += skipped + copied;
      this.#headerBytes = (this.#headerBytes + copied) % this.#header.length;
      if (copied > 0 && this.#headerBytes === 0) this.#bodyBytesLeft = this.#header.readUIntBE(5, 3);
    }
  }
}

/**
 * While a command leaves its input unread, the news that its caller has gone waits in line behind that input. Writing
 * to a caller that has gone fails, so this pings it. `head` is the runtime's output so far.
 */
export function pingWhileInputStalls(clock: Clock, caller: Duplex, runtime: Duplex, head: Buffer): Cancel {
  const frames = new FrameTracker();
  frames.take(head);
  runtime.on("data", (chunk: Buffer) => frames.take(chunk));
  const check = (): void => {
    const canPing = frames.isBetweenFrames && caller.writable && caller.writableLength === 0;
    if (caller.isPaused() && canPing) caller.write(OWN_PING);
    cancel = clock.after(STALL_PING_MS, check);
  };
  let cancel = clock.after(STALL_PING_MS, check);
  return (): void => cancel();
}
