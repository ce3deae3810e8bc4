import { existsSync, readFileSync, readlinkSync } from "node:fs";
import { loadLibc } from "./libc.ts";

const MADV_RANDOM = 1;
const MADV_DONTDUMP = 16;
const PIECE_BYTES = 32n << 10n;

/**
 * Has the kernel read this program's pages as they are needed. By default it reads some hundred
 * kilobytes around each, and little of that is ever run. Where memory is short, those pages push out the ones in use,
 * which are then read again in the same way, until the device does nothing else.
 */
export function stopReadingAhead(): void {
  const libc = loadLibc();
  if (!libc || !existsSync("/proc/self/maps")) return;
  const program = readlinkSync("/proc/self/exe");
  const maps = readFileSync("/proc/self/maps", "utf8");
  for (const [, from, to, mode, path] of maps.matchAll(/^(\w+)-(\w+) (\S+) \S+ \S+ \S+ +(.*)$/gm)) {
    if (path !== program) continue;
    const [start, end] = [BigInt(`0x${from}`), BigInt(`0x${to}`)];
    libc.madvise(start, end - start, MADV_RANDOM);
    if (!mode?.includes("x")) continue;
    // Recent kernels read code ahead whatever the advice, but never past the end of a mapping. So the code is cut into
    // many, by a flag that means nothing for it.
    for (let at = start; at + PIECE_BYTES <= end; at += 2n * PIECE_BYTES) libc.madvise(at, PIECE_BYTES, MADV_DONTDUMP);
  }
}
