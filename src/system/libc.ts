/** The system calls that Bun has no API for. FFI can be unavailable, so every caller has a way to do without. */
import { dlopen } from "bun:ffi";
import { showsSynchronisedClock, TIMEX_BYTES } from "./timex.ts";

export interface TcpCounters {
  sentBytes: number;
  receivedBytes: number;
  sentSegments: number;
  receivedSegments: number;
  /** Segments that wait behind a lost one. Always 0 before Linux 5.4. */
  outOfOrderSegments: number;
  isEstablished: boolean;
}

/** What the two ends agree on as they connect. */
export interface TcpTuning {
  maxSegmentBytes: number | undefined;
  /** The first window. Later ones can then be at most 64 KiB. */
  windowBytes: number | undefined;
}

export interface Libc {
  /** Takes an exclusive `flock` without waiting. The kernel drops it when the process ends, however it ends. */
  tryLock(fd: number): boolean;
  /** Sends one datagram to a unix socket. A leading `@` names an abstract one. */
  sendDatagram(address: string, text: string): boolean;
  tcpCounters(fd: number): TcpCounters | undefined;
  /** Has the kernel hold back its next acknowledgement for a moment, so that one covers several segments. */
  delayAck(fd: number): void;
  /** Limits how much the peer may have on its way. What the kernel has offered already, it cannot take back. */
  clampWindow(fd: number, bytes: number): void;
  /** Begins to connect, and gives the socket's descriptor. */
  connectTuned(address: string, port: number, tuning: TcpTuning): number | undefined;
  madvise(address: bigint, bytes: bigint, advice: number): void;
  isClockSynchronised(): boolean;
  setClock(wallMs: number): boolean;
}

const AF_UNIX = 1;
const AF_INET = 2;
const AF_INET6 = 10;
const SOCK_STREAM_CLOEXEC_NONBLOCK = 1 | 0o2000000 | 0o4000;
const SOCK_DGRAM_CLOEXEC_NONBLOCK = 2 | 0o2000000 | 0o4000;
const MSG_NOSIGNAL = 0x4000;
const LOCK_EX_NB = 2 | 4;
const SOL_SOCKET = 1;
const SO_RCVBUF = 8;
const MIN_RECEIVE_BUFFER_BYTES = 64 << 10;
const IPPROTO_TCP = 6;
const TCP_MAXSEG = 2;
const TCP_ESTABLISHED = 1;
const TCP_WINDOW_CLAMP = 10;
const TCP_INFO = 11;
const TCP_QUICKACK = 12;
/** Offsets in Linux's `struct tcp_info`. `bytesSent`, which counts retransmissions, came in 4.19. */
const INFO = {
  bytesAcked: 120,
  bytesReceived: 128,
  segmentsOut: 136,
  segmentsIn: 140,
  bytesSent: 200,
  outOfOrder: 224,
  size: 228,
};
const CLOCK_REALTIME = 0;

function bind(): Libc {
  // musl's loader answers to this name too.
  const { symbols } = dlopen("libc.so.6", {
    flock: { args: ["i32", "i32"], returns: "i32" },
    socket: { args: ["i32", "i32", "i32"], returns: "i32" },
    sendto: { args: ["i32", "ptr", "u64", "i32", "ptr", "u32"], returns: "i32" },
    connect: { args: ["i32", "ptr", "u32"], returns: "i32" },
    inet_pton: { args: ["i32", "ptr", "ptr"], returns: "i32" },
    madvise: { args: ["u64", "u64", "i32"], returns: "i32" },
    adjtimex: { args: ["ptr"], returns: "i32" },
    clock_settime: { args: ["i32", "ptr"], returns: "i32" },
    close: { args: ["i32"], returns: "i32" },
    getsockopt: { args: ["i32", "i32", "i32", "ptr", "ptr"], returns: "i32" },
    setsockopt: { args: ["i32", "i32", "i32", "ptr", "u32"], returns: "i32" },
  });
  const setOption = (fd: number, level: number, option: number, value: number): void =>
    void symbols.setsockopt(fd, level, option, new Int32Array([value]), 4);
  const clampWindow = (fd: number, bytes: number): void => {
    // A buffer whose size is set is not tuned by the kernel, which would lift the clamp.
    setOption(fd, SOL_SOCKET, SO_RCVBUF, Math.max(bytes, MIN_RECEIVE_BUFFER_BYTES));
    setOption(fd, IPPROTO_TCP, TCP_WINDOW_CLAMP, bytes);
  };
  const info = Buffer.alloc(INFO.size);
  const infoSize = Buffer.alloc(4);
  return {
    tryLock: (fd: number): boolean => symbols.flock(fd, LOCK_EX_NB) === 0,
    sendDatagram(address: string, text: string): boolean {
      const target = Buffer.concat([Buffer.from([AF_UNIX, 0]), Buffer.from(address.replace(/^@/, "\0"))]);
      const message = Buffer.from(text);
      const fd = symbols.socket(AF_UNIX, SOCK_DGRAM_CLOEXEC_NONBLOCK, 0);
      if (fd < 0) return false;
      const sent = symbols.sendto(fd, message, message.length, MSG_NOSIGNAL, target, target.length);
      symbols.close(fd);
      return sent >= 0;
    },
    tcpCounters(fd: number): TcpCounters | undefined {
      infoSize.writeUInt32LE(INFO.size);
      if (symbols.getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, infoSize) !== 0) return undefined;
      const size = infoSize.readUInt32LE();
      if (size < INFO.segmentsIn + 4) return undefined;
      return {
        sentBytes: Number(info.readBigUInt64LE(size > INFO.bytesSent ? INFO.bytesSent : INFO.bytesAcked)),
        receivedBytes: Number(info.readBigUInt64LE(INFO.bytesReceived)),
        sentSegments: info.readUInt32LE(INFO.segmentsOut),
        receivedSegments: info.readUInt32LE(INFO.segmentsIn),
        outOfOrderSegments: size >= INFO.size ? info.readUInt32LE(INFO.outOfOrder) : 0,
        isEstablished: info[0] === TCP_ESTABLISHED,
      };
    },
    connectTuned(address: string, port: number, { maxSegmentBytes, windowBytes }: TcpTuning): number | undefined {
      // `struct sockaddr_in` or `sockaddr_in6`.
      const [family, addressAt, size] = address.includes(":") ? [AF_INET6, 8, 28] : [AF_INET, 4, 16];
      const target = Buffer.alloc(size);
      target.writeUInt16LE(family);
      target.writeUInt16BE(port, 2);
      if (symbols.inet_pton(family, Buffer.from(`${address}\0`), target.subarray(addressAt)) !== 1) return undefined;
      const fd = symbols.socket(family, SOCK_STREAM_CLOEXEC_NONBLOCK, 0);
      if (fd < 0) return undefined;
      if (maxSegmentBytes) setOption(fd, IPPROTO_TCP, TCP_MAXSEG, maxSegmentBytes);
      if (windowBytes) clampWindow(fd, windowBytes);
      symbols.connect(fd, target, size);
      return fd;
    },
    madvise: (address: bigint, bytes: bigint, advice: number): void => void symbols.madvise(address, bytes, advice),
    isClockSynchronised(): boolean {
      // With its modes zero, the call only reads.
      const timex = Buffer.alloc(TIMEX_BYTES);
      return symbols.adjtimex(timex) >= 0 && showsSynchronisedClock(timex);
    },
    setClock(wallMs: number): boolean {
      const ms = BigInt(Math.round(wallMs));
      return symbols.clock_settime(CLOCK_REALTIME, new BigInt64Array([ms / 1000n, (ms % 1000n) * 1_000_000n])) === 0;
    },
    clampWindow,
    delayAck: (fd: number): void => setOption(fd, IPPROTO_TCP, TCP_QUICKACK, 0),
  };
}

let bound: Libc | undefined;

export function loadLibc(): Libc | undefined {
  try {
    bound ??= bind();
  } catch {
    // Callers do without.
  }
  return bound;
}
