/**
 * The program behind `SlowWire`: it carries Ethernet frames between two tap devices at a rate, with a delay and a
 * drop-tail queue each way. Its arguments are the two taps, and a `LinkSpeed` as JSON.
 */
import { dlopen } from "bun:ffi";
import { openSync, read, writeSync } from "node:fs";
import { promisify } from "node:util";
import type { LinkSpeed } from "./slow-wire.ts";

const TUNSETIFF = 0x400454ca;
const TAP_WITHOUT_PACKET_INFO = 0x1002;
const ETHERTYPE_ARP = 0x0806;

const { ioctl } = dlopen("libc.so.6", { ioctl: { args: ["i32", "u64", "ptr"], returns: "i32" } }).symbols;
const [nearName = "", farName = "", speedJson = ""] = process.argv.slice(2);
const speed: LinkSpeed = JSON.parse(speedJson);

function openTap(name: string): number {
  const fd = openSync("/dev/net/tun", "r+");
  const request = Buffer.alloc(40);
  request.write(name);
  request.writeUInt16LE(TAP_WITHOUT_PACKET_INFO, 16);
  if (ioctl(fd, TUNSETIFF, request) < 0) throw new Error(`cannot open the tap device ${name}`);
  return fd;
}

async function carry(from: number, to: number): Promise<never> {
  const buffer = Buffer.alloc(65536);
  const inFlight: Buffer[] = [];
  for (let freeAtMs = 0; ; ) {
    const { bytesRead } = await promisify(read)(from, buffer, 0, buffer.length, null);
    const frame = Buffer.from(buffer.subarray(0, bytesRead));
    const nowMs = performance.now();
    // A mobile link has no ARP.
    if (frame.readUInt16BE(12) === ETHERTYPE_ARP) writeSync(to, frame);
    else if (freeAtMs - nowMs < speed.queueMs) {
      freeAtMs = Math.max(freeAtMs, nowMs) + (8 * frame.length) / speed.kilobitsPerSecond;
      // Timers may fire out of order, so each delivers whichever frame is oldest.
      inFlight.push(frame);
      setTimeout(() => writeSync(to, inFlight.shift() as Buffer), freeAtMs - nowMs + speed.roundTripMs / 2);
    }
  }
}

const [near, far] = [openTap(nearName), openTap(farName)];
console.log("ready");
await Promise.all([carry(near, far), carry(far, near)]);
