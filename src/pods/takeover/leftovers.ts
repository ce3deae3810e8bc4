/** Unmounts what a kubelet left of pods that are gone. It removes no file, since the folder is not limpet's. */
import * as fs from "node:fs/promises";
import { join, relative } from "node:path";
import { mountTable } from "../host/mounts.ts";
import { isServed } from "../host/plugin-sockets.ts";
import type { Tool } from "../host/programs.ts";

/** The cgroups of all processes, as one text. A pod's has its UID, in which systemd turns dashes to underscores. */
async function cgroupsInUse(): Promise<string> {
  let text = "";
  for (const pid of await fs.readdir("/proc"))
    if (/^\d+$/.test(pid)) text += await fs.readFile(`/proc/${pid}/cgroup`, "utf8").catch(() => "");
  return text.replaceAll("_", "-");
}

async function unmount(tool: Tool, points: string[]): Promise<void> {
  // A disk that the device has mounted under a volume's source shows here too, and must stay mounted there.
  for (const point of points) await tool(["mount", "--make-rslave", point]);
  for (const point of points.toReversed()) await tool(["umount", "-l", point]);
}

export async function unmountLeftovers(
  tool: Tool,
  kubeletDir: string,
  isGone: (uid: string) => boolean,
): Promise<void> {
  const pods = await fs.realpath(join(kubeletDir, "pods"));
  const mounts = (await mountTable()).flatMap(({ point }) => {
    const uid = /^([\w-]+)\/(volumes|volume-subpaths)\//.exec(relative(pods, point))?.[1];
    return uid && isGone(uid) ? { uid, point } : [];
  });
  // Every kubelet serves this socket, also one that is built into another program, as in k3s.
  if (mounts.length === 0 || (await isServed(join(kubeletDir, "pod-resources/kubelet.sock")))) return;
  // A kubelet that is stopped may have pods on another runtime.
  const cgroups = await cgroupsInUse();
  const failures: unknown[] = [];
  for (const [uid, own] of Map.groupBy(mounts, ({ uid }) => uid)) {
    const points = own.map(({ point }) => point);
    if (!cgroups.includes(`pod${uid}`)) await unmount(tool, points).catch((error: unknown) => failures.push(error));
  }
  if (failures.length > 0) throw failures[0];
}
