import { readFile, readlink } from "node:fs/promises";
import type { Libc } from "./libc.ts";

export interface Mapping {
  address: bigint;
  bytes: bigint;
}

/**
 * The mappings of a file, in the text of /proc/PID/smaps, that are sure to equal it. The loader has written to some data
 * that is read-only now, and a page that was written to counts as anonymous or as swapped.
 */
export function unchangedMappings(smaps: string, file: string): Mapping[] {
  const readOnly = /^(\w+)-(\w+) r-[-x]p \S+ \S+ \S+ +(.*)$[\s\S]*?^Anonymous: +(\d+)[\s\S]*?^Swap: +(\d+)/gm;
  return [...smaps.matchAll(readOnly)]
    .filter(([, , , path, anonymous, swapped]) => path === file && anonymous === "0" && swapped === "0")
    .map(([, start, end]) => ({ address: BigInt(`0x${start}`), bytes: BigInt(`0x${end}`) - BigInt(`0x${start}`) }));
}

/**
 * Gives back the pages of this program's machine code and constants. Most of them were used once, at the start, and the
 * kernel can now reuse them before it takes anything from a pod's cache. Those that are needed again are mapped again,
 * from the page cache.
 */
export async function releaseCodePages(libc: Pick<Libc, "releasePages">): Promise<void> {
  const program = await readlink("/proc/self/exe");
  for (const { address, bytes } of unchangedMappings(await readFile("/proc/self/smaps", "utf8"), program))
    libc.releasePages(address, bytes);
}
