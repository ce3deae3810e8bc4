/** Requests to the kernel over netlink, so that a device needs neither `ip` nor `conntrack`. */
import { constants } from "node:os";
import { syscalls } from "./syscalls.ts";

export const NETLINK_ROUTE = 0;
export const NETLINK_NETFILTER = 12;

const AF_NETLINK = 16;
const SOCK_RAW_CLOEXEC = 3 | 0o2000000;
const MSG_DONTWAIT = 0x40;
const HEADER_BYTES = 16;
const [ERROR, DONE] = [2, 3];
const [REQUEST, ACK, DUMP] = [1, 4, 0x300];
export const CREATE_OR_REPLACE = 0x500;
export const NESTED = 0x8000;

/** The kernel makes no reply larger. All calls are synchronous, so they share it. */
const received = Buffer.alloc(32 << 10);

const padded = (length: number): number => (length + 3) & ~3;

export function attribute(type: number, value: Buffer | string): Buffer {
  const content = typeof value === "string" ? Buffer.from(`${value}\0`) : value;
  const bytes = Buffer.alloc(padded(4 + content.length));
  bytes.writeUInt16LE(4 + content.length);
  bytes.writeUInt16LE(type, 2);
  content.copy(bytes, 4);
  return bytes;
}

/** As pairs of type and value. */
export function attributeList(bytes: Buffer | undefined): [number, Buffer][] {
  const found: [number, Buffer][] = [];
  for (let at = 0; bytes && at + 4 <= bytes.length; ) {
    const length = Math.max(4, bytes.readUInt16LE(at));
    found.push([bytes.readUInt16LE(at + 2) & 0x3fff, bytes.subarray(at + 4, at + length)]);
    at += padded(length);
  }
  return found;
}

export function attributes(bytes: Buffer | undefined): Map<number, Buffer> {
  return new Map(attributeList(bytes));
}

/** Each reply is valid only until the next is asked for. */
function* exchange(protocol: number, type: number, flags: number, body: Buffer[]): Generator<Buffer> {
  const { socket, send, recv, close } = syscalls();
  const message = Buffer.concat([Buffer.alloc(HEADER_BYTES), ...body]);
  message.writeUInt32LE(message.length);
  message.writeUInt16LE(type, 4);
  message.writeUInt16LE(REQUEST | flags, 6);
  const fd = socket(AF_NETLINK, SOCK_RAW_CLOEXEC, protocol);
  if (fd < 0) throw new Error("the kernel gives no netlink socket");
  try {
    if (send(fd, message, message.length, 0) < 0) throw new Error("the kernel takes no netlink request");
    for (;;) {
      // The kernel answers within the call that asks, so there is never anything to wait for.
      const size = recv(fd, received, received.length, MSG_DONTWAIT);
      if (size <= 0) throw new Error("the kernel does not answer a netlink request");
      for (let at = 0; at < size; at += padded(received.readUInt32LE(at))) {
        const payload = received.subarray(at + HEADER_BYTES, at + received.readUInt32LE(at));
        if (![ERROR, DONE].includes(received.readUInt16LE(at + 4))) yield payload;
        else if (payload.readInt32LE() >= 0) return;
        else throw refusal(-payload.readInt32LE());
      }
    }
  } finally {
    close(fd);
  }
}

function refusal(errno: number): Error {
  const [code = `error ${errno}`] = Object.entries(constants.errno).find(([, number]) => number === errno) ?? [];
  return Object.assign(new Error(`the kernel refuses a netlink request: ${code}`), { code });
}

/** Lists objects, and keeps what `read` makes of each. `read` must copy any bytes that it keeps. */
export function dump<T>(protocol: number, type: number, body: Buffer[], read: (reply: Buffer) => T[]): T[] {
  return exchange(protocol, type, DUMP, body).flatMap(read).toArray();
}

/** Gives the reply, if there is one besides the acknowledgement. */
export function request(protocol: number, type: number, body: Buffer[], flags = 0): Buffer | undefined {
  return exchange(protocol, type, ACK | flags, body)
    .map((reply) => Buffer.from(reply))
    .toArray()[0];
}

/** For what may be gone already. */
export function unlessAbsent<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch (error) {
    if (error instanceof Error && "code" in error && /^E(NOENT|SRCH|ADDRNOTAVAIL)$/.test(String(error.code))) return;
    throw error;
  }
}
