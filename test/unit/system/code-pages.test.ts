import { expect, test } from "bun:test";
import { releaseCodePages, unchangedMappings } from "../../../src/system/code-pages.ts";

function entry(range: string, access: string, path: string, { anonymous = 0, swapped = 0 } = {}): string {
  return `${range} ${access} 00000000 fe:00 7      ${path}\nRss: 8 kB\nAnonymous: ${anonymous} kB\nSwap: ${swapped} kB\nSwapPss: 0 kB\n`;
}

test("only the program's read-only pages that were never written to may be given back", () => {
  const smaps = [
    entry("1000-3000", "r--p", "/bin/limpet"),
    entry("3000-4000", "r-xp", "/bin/limpet"),
    entry("4000-5000", "r--p", "/bin/limpet", { anonymous: 4 }),
    entry("5000-6000", "r--p", "/bin/limpet", { swapped: 4 }),
    entry("6000-7000", "rw-p", "/bin/limpet"),
    entry("7000-8000", "r--p", ""),
    entry("8000-9000", "r-xp", "/lib/libc.so.6"),
  ].join("");
  expect(unchangedMappings(smaps, "/bin/limpet")).toEqual([
    { address: 0x1000n, bytes: 0x2000n },
    { address: 0x3000n, bytes: 0x1000n },
  ]);
});

test("this program's constants are given back along with its code", async () => {
  const released: bigint[] = [];
  await releaseCodePages({ releasePages: (address) => void released.push(address) });
  const maps = await Bun.file("/proc/self/maps").text();
  const accessAt = (address: bigint): string | undefined =>
    new RegExp(`^0*${address.toString(16)}-\\w+ (\\S+)`, "m").exec(maps)?.[1];
  expect(new Set(released.map(accessAt))).toEqual(new Set(["r--p", "r-xp"]));
});
