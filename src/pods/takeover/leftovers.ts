/** Unmounts what a kubelet left of pods that are gone. It removes no file, since the folder is not limpet's. */
import * as fs from "node:fs/promises";
import { join, relative } from "node:path";
import { mountTable } from "../../system/mount-table.ts";
import { forEachDespiteFailures } from "../chore.ts";
import { isServed } from "../host/plugin-sockets.ts";
import type { Tool } from "../host/programs.ts";
import { unmountAll } from "../host/removal.ts";

/** The cgroups of all processes, as one text. A pod's has its UID, in which systemd turns dashes to underscores. */
async function cgroupsInUse(): Promise<string> {
  let text = "";
  for (const pid of await fs.readdir("/proc"))
    if (/^\d+$/.test(pid)) text += await fs.readFile(`/proc/${pid}/cgroup`, "utf8").catch(() => "");
  return text.replaceAll("_", "-");
}

export async function unmountLeftovers(
  tool: Tool,
  kubeletDir: string,
  isGone: (uid: string) => boolean,
): Promise<void> {
  const pods = await fs.realpath(join(kubeletDir, "pods"));
  const uids = (await mountTable()).flatMap(({ point }) => {
    const uid = /^([\w-]+)\/(volumes|volume-subpaths)\//.exec(relative(pods, point))?.[1];
    return uid && isGone(uid) ? uid : [];
  });
  // Every kubelet serves this socket, also one that is built into another program, as in k3s.
  if (uids.length === 0 || (await isServed(join(kubeletDir, "pod-resources/kubelet.sock")))) return;
  // A kubelet that is stopped may have pods on another runtime.
  const cgroups = await cgroupsInUse();
  const unused = new Set(uids.filter((uid) => !cgroups.includes(`pod${uid}`)));
  await forEachDespiteFailures(unused, (uid) => unmountAll(tool, join(pods, uid)));
}
