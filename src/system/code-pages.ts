import { readFile, readlink } from "node:fs/promises";
import type { Libc } from "./libc.ts";

/**
 * Gives back the pages of this program's machine code. Most of them ran once, at the start, and the kernel can now reuse
 * them before it takes anything from a pod's cache. Those that are needed again are mapped again, from the page cache.
 */
export async function releaseCodePages(libc: Pick<Libc, "releasePages">): Promise<void> {
  const program = await readlink("/proc/self/exe");
  const maps = await readFile("/proc/self/maps", "utf8");
  // Only code is sure to equal the file. The loader has written to some of the data that is read-only now.
  for (const [, start, end, path] of maps.matchAll(/^(\w+)-(\w+) r-xp \S+ \S+ \S+ +(.*)$/gm)) {
    if (path === program) libc.releasePages(BigInt(`0x${start}`), BigInt(`0x${end}`) - BigInt(`0x${start}`));
  }
}
