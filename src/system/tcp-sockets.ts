/** What the kernel counts of another process's TCP connections. The layouts are those of Linux's `inet_diag.h`. */
import { dlopen } from "bun:ffi";
import type { Disk } from "./disk.ts";

export interface Connection {
  inode: number;
  receivedBytes: number;
  /** Received, and not yet read by the process. */
  unreadBytes: number;
}

interface TcpSocket extends Connection {
  localPort: number;
  isListening: boolean;
}

interface Calls {
  /** 0 if nothing listens there, or the process is in a namespace that this one cannot see. */
  listenerPid(socketPath: string): number;
  tcpSockets(family: number): TcpSocket[];
}

const [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK] = [1, 2, 10, 16];
const CLOEXEC_NONBLOCK = 0o2000000 | 0o4000;
const [SOCK_STREAM, SOCK_DGRAM] = [1 | CLOEXEC_NONBLOCK, 2 | CLOEXEC_NONBLOCK];
const [SOL_SOCKET, SO_PEERCRED] = [1, 17];
const [NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST_DUMP] = [4, 20, 0x301];
const [IPPROTO_TCP, INET_DIAG_INFO] = [6, 2];
const [TCP_ESTABLISHED, TCP_SYN_SENT, TCP_LISTEN] = [1, 2, 10];
/** Offsets in a reply, which is a netlink header, a `struct inet_diag_msg` and its attributes. */
const REPLY = { type: 4, state: 17, localPort: 20, unread: 72, inode: 84, attributes: 88 };
/** In `struct tcp_info`. */
const BYTES_RECEIVED = 128;

const aligned = (length: number): number => Math.max(4, (length + 3) & ~3);

function dumpRequest(family: number): Buffer {
  const request = Buffer.alloc(72);
  request.writeUInt32LE(request.length);
  request.writeUInt16LE(SOCK_DIAG_BY_FAMILY, 4);
  request.writeUInt16LE(NLM_F_REQUEST_DUMP, 6);
  request.set([family, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1)], 16);
  request.writeUInt32LE((1 << TCP_ESTABLISHED) | (1 << TCP_SYN_SENT) | (1 << TCP_LISTEN), 20);
  return request;
}

function socketIn(reply: Buffer): TcpSocket {
  let receivedBytes = 0;
  for (let at = REPLY.attributes; at + 4 <= reply.length; at += aligned(reply.readUInt16LE(at))) {
    const value = reply.subarray(at + 4, at + reply.readUInt16LE(at));
    if (reply.readUInt16LE(at + 2) === INET_DIAG_INFO && value.length >= BYTES_RECEIVED + 8)
      receivedBytes = Number(value.readBigUInt64LE(BYTES_RECEIVED));
  }
  return {
    inode: reply.readUInt32LE(REPLY.inode),
    receivedBytes,
    unreadBytes: reply.readUInt32LE(REPLY.unread),
    localPort: reply.readUInt16BE(REPLY.localPort),
    isListening: reply[REPLY.state] === TCP_LISTEN,
  };
}

function bind(): Calls {
  const { symbols } = dlopen("libc.so.6", {
    socket: { args: ["i32", "i32", "i32"], returns: "i32" },
    connect: { args: ["i32", "ptr", "u32"], returns: "i32" },
    getsockopt: { args: ["i32", "i32", "i32", "ptr", "ptr"], returns: "i32" },
    send: { args: ["i32", "ptr", "u64", "i32"], returns: "i32" },
    recv: { args: ["i32", "ptr", "u64", "i32"], returns: "i32" },
    close: { args: ["i32"], returns: "i32" },
  });
  function withSocket<T>(family: number, type: number, protocol: number, use: (fd: number) => T): T {
    const fd = symbols.socket(family, type, protocol);
    if (fd < 0) throw new Error("cannot open a socket");
    try {
      return use(fd);
    } finally {
      symbols.close(fd);
    }
  }
  return {
    listenerPid: (socketPath) =>
      withSocket(AF_UNIX, SOCK_STREAM, 0, (fd) => {
        const target = Buffer.concat([Buffer.from([AF_UNIX, 0]), Buffer.from(socketPath)]);
        const peer = new Int32Array(3);
        if (symbols.connect(fd, target, target.length) === 0)
          symbols.getsockopt(fd, SOL_SOCKET, SO_PEERCRED, peer, new Int32Array([peer.byteLength]));
        return peer[0] ?? 0;
      }),
    // The kernel makes each part of a dump inside the call that reads it, so nothing here waits.
    tcpSockets: (family) =>
      withSocket(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG, (fd) => {
        const [request, buffer] = [dumpRequest(family), Buffer.allocUnsafe(16 << 10)];
        const sockets: TcpSocket[] = [];
        symbols.send(fd, request, request.length, 0);
        for (;;) {
          const length = symbols.recv(fd, buffer, buffer.length, 0);
          if (length <= 0) return sockets;
          for (let at = 0; at < length; at += aligned(buffer.readUInt32LE(at))) {
            if (buffer.readUInt16LE(at + REPLY.type) !== SOCK_DIAG_BY_FAMILY) return sockets;
            sockets.push(socketIn(buffer.subarray(at, at + buffer.readUInt32LE(at))));
          }
        }
      }),
  };
}

let bound: Calls | undefined;

/** The connections that the server behind a unix socket has dialled. None if the kernel will not tell. */
export async function connectionsDialledBy(disk: Disk, socketPath: string): Promise<Connection[]> {
  try {
    bound ??= bind();
    const folder = `/proc/${bound.listenerPid(socketPath)}/fd`;
    const links = (await disk.list(folder)).map((fd) => disk.readlink(`${folder}/${fd}`).catch(() => ""));
    const open = new Set(await Promise.all(links));
    const own = [AF_INET, AF_INET6].flatMap(bound.tcpSockets).filter(({ inode }) => open.has(`socket:[${inode}]`));
    const served = new Set(own.filter(({ isListening }) => isListening).map(({ localPort }) => localPort));
    return own.filter(({ localPort }) => !served.has(localPort));
  } catch {
    return [];
  }
}
