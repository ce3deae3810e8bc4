/** Pods need IP forwarding, which would also make a router of a device with two links. */
import { mkdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { orMissing } from "../system/disk.ts";
import type { Family } from "../values/cidr.ts";
import { RUN_FOLDER } from "./network-state.ts";
import { GUEST_LINKS } from "./rules.ts";

const SWITCH = { 4: "/proc/sys/net/ipv4/ip_forward", 6: "/proc/sys/net/ipv6/conf/all/forwarding" };
/** While it exists, the device forwards only for limpet's sake. A boot resets it along with the switch. */
const markOf = (family: Family): string => join(RUN_FOLDER, `forwarding-ipv${family}`);
const read = (path: string): Promise<string | undefined> => orMissing(readFile(path, "utf8"));

/** The families in which the device itself does not forward. Call it before anything turns forwarding on. */
export async function claimForwarding(families: Family[]): Promise<Family[]> {
  const claimed: Family[] = [];
  for (const family of families) {
    if ((await read(markOf(family))) === undefined) {
      if ((await read(SWITCH[family]))?.trim() !== "0") continue;
      await mkdir(RUN_FOLDER, { recursive: true, mode: 0o700 });
      await writeFile(markOf(family), "");
    }
    claimed.push(family);
  }
  return claimed;
}

/** Turns off what limpet turned on, unless Docker or its like has come to rely on it. */
export async function releaseForwarding(): Promise<void> {
  for (const family of [4, 6] as const) {
    if ((await read(markOf(family))) === undefined) continue;
    const links = (await read("/proc/net/dev"))?.split("\n") ?? [];
    const hasGuests = links.some((line) => GUEST_LINKS.some((start) => line.trimStart().startsWith(start)));
    if (!hasGuests) await writeFile(SWITCH[family], "0");
    await rm(markOf(family));
  }
}
