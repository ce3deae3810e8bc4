/** Stops and removes all pods with no help from the cluster or the agent. Every step is safe to repeat. */
import { lstat, readdir, readFile, readlink, realpath, rm, rmdir, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { KUBELETS_ROOT } from "../config/options.ts";
import type { Settings } from "../config/settings.ts";
import { RuntimeClient } from "../cri/client.ts";
import { RUNTIME_TIMEOUT_MS } from "../cri/runtime.ts";
import { removeDamagedCniFiles } from "../pods/executor/cni-cache.ts";
import { RealCgroups } from "../pods/host/cgroups.ts";
import { realFiles } from "../pods/host/files.ts";
import type { Files } from "../pods/host/host.ts";
import { isServed } from "../pods/host/plugin-sockets.ts";
import { realPrograms, type Tool } from "../pods/host/programs.ts";
import { unmountAll } from "../pods/host/removal.ts";
import { podsFolder } from "../pods/layout.ts";
import { ANNOTATION } from "../pods/spec/annotations.ts";
import { POD_UID_LABEL } from "../pods/spec/traits.ts";
import { orMissing } from "../system/disk.ts";
import { messageOf } from "../system/errors.ts";
import { mountsUnder } from "../system/mount-table.ts";
import type { System } from "../system/system.ts";

/** An API server's, or a static pod's. The folder of pods may be a disk that holds other things too. */
export const POD_UID = /^[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}$/;
/** A person is waiting, so no pod gets longer than this to stop. */
const MAX_GRACE_SECONDS = 60;
const NEVER = new AbortController().signal;

async function namesIn(folder: string): Promise<string[]> {
  return (await orMissing(readdir(folder))) ?? [];
}

/** In the kubelet's place, its folder is limpet's too, unless a kubelet has it back. */
async function podFolders(settings: Settings, hasKubelet = false): Promise<{ uid: string; path: string }[]> {
  const found: { uid: string; path: string }[] = [];
  for (const folder of new Set([podsFolder(settings), ...(hasKubelet ? [] : [join(settings.kubeletDir, "pods")])]))
    for (const uid of await namesIn(folder)) if (POD_UID.test(uid)) found.push({ uid, path: join(folder, uid) });
  return found;
}

/** A pod's cgroup has its UID, in which systemd turns dashes to underscores. */
async function hasProcesses(uids: string[]): Promise<boolean> {
  for (const pid of uids.length > 0 ? await readdir("/proc") : []) {
    const cgroups = /^\d+$/.test(pid) ? await readFile(`/proc/${pid}/cgroup`, "utf8").catch(() => "") : "";
    if (uids.some((uid) => cgroups.replaceAll("_", "-").includes(`pod${uid}`))) return true;
  }
  return false;
}

/**
 * The runtime, if it answers. Throws if it does not and a pod still runs, since nothing else can stop that pod. A device
 * whose runtime is gone for good can so be reset after a reboot.
 */
export async function reachRuntime(settings: Settings, system: System): Promise<RuntimeClient | undefined> {
  const socket = settings.containerRuntimeEndpoint;
  const runtime = socket ? new RuntimeClient(socket, system.clock) : undefined;
  let why = "no runtime is set. Give --container-runtime-endpoint";
  try {
    if (await runtime?.call("Version", {}, NEVER, 10_000)) return runtime;
  } catch (error) {
    runtime?.close();
    why = `the runtime at ${socket} does not answer (${messageOf(error)}). Start it`;
  }
  if (!(await hasProcesses((await podFolders(settings)).map(({ uid }) => uid)))) return undefined;
  throw new Error(`pods are running, and ${why}, or reboot, and run this again.`);
}

async function stopContainer(runtime: RuntimeClient, id: string): Promise<void> {
  const { status } = await runtime.call("ContainerStatus", { id }, NEVER);
  const wanted = Number(status.annotations[ANNOTATION.grace] ?? 30);
  const timeoutSeconds = Math.min(Number.isInteger(wanted) ? wanted : 30, MAX_GRACE_SECONDS);
  await runtime.call("StopContainer", { id, timeoutSeconds }, NEVER, 1000 * timeoutSeconds + RUNTIME_TIMEOUT_MS);
}

/** Resolves to the pods' UIDs. */
async function removeSandboxes(
  runtime: RuntimeClient,
  files: Files,
  isOwn: (uid: string) => boolean,
): Promise<string[]> {
  const { sandboxes } = await runtime.call("ListPodSandbox", {}, NEVER);
  const own = sandboxes.filter(({ labels, metadata }) => labels[POD_UID_LABEL] && isOwn(metadata.uid));
  const { containers } = await runtime.call("ListContainers", {}, NEVER);
  const running = containers.filter(
    ({ state, sandboxId }) => state === "running" && own.some(({ id }) => id === sandboxId),
  );
  // A container that does not stop in order is killed with its sandbox.
  await Promise.allSettled(running.map(({ id }) => stopContainer(runtime, id)));
  for (const { id } of own) {
    await removeDamagedCniFiles(files, id);
    await runtime.call("StopPodSandbox", { id }, NEVER);
    await runtime.call("RemovePodSandbox", { id }, NEVER);
  }
  return own.map(({ metadata }) => metadata.uid);
}

async function removeCgroups(tool: Tool, uids: Set<string>): Promise<void> {
  const cgroups = new RealCgroups(tool);
  for (const driver of ["cgroupfs", "systemd"] as const) {
    for (const parent of [["kubepods"], ["kubepods", "burstable"], ["kubepods", "besteffort"]]) {
      for (const name of await cgroups.list({ driver, names: parent }))
        if (uids.has(name.replace(/^pod/, ""))) await cgroups.remove({ driver, names: [...parent, name] });
    }
  }
}

/** The cgroups above the pods' own. Stopping a slice kills what is in it, so one that holds anything stays. */
async function removeSharedCgroups(tool: Tool): Promise<void> {
  const cgroups = new RealCgroups(tool);
  for (const driver of ["cgroupfs", "systemd"] as const) {
    for (const names of [["kubepods", "burstable"], ["kubepods", "besteffort"], ["kubepods"]]) {
      const cgroup = { driver, names };
      const isThere = (await cgroups.list({ driver, names: names.slice(0, -1) })).includes(names.at(-1) ?? "");
      if (isThere && (await cgroups.list(cgroup)).length === 0 && (await cgroups.countProcesses(cgroup)) === 0)
        await cgroups.remove(cgroup);
    }
  }
}

/** The sockets that the agent serves for add-ons, and the folders that it makes for them, if those are then empty. */
async function removeKubeletFolders(): Promise<void> {
  for (const path of ["device-plugins", "pod-resources"].map((name) => join(KUBELETS_ROOT, name, "kubelet.sock")))
    if ((await orMissing(lstat(path)))?.isSocket()) await rm(path);
  for (const name of ["device-plugins", "pod-resources", "plugins_registry", "plugins", "pods", ""])
    await rmdir(join(KUBELETS_ROOT, name)).catch(() => {});
}

async function removeLogs({ podLogsDir }: Settings, files: Files, uids: Set<string>): Promise<void> {
  const isOwn = (folder: string): boolean => uids.has(folder.slice(folder.lastIndexOf("_") + 1));
  const links = join(dirname(podLogsDir), "containers");
  for (const name of await namesIn(links)) {
    const target = await readlink(join(links, name)).catch(() => "");
    if (isOwn(dirname(dirname(target)))) await rm(join(links, name));
  }
  for (const name of (await namesIn(podLogsDir)).filter(isOwn)) await files.remove(join(podLogsDir, name));
}

/** Under an init other than systemd, the agent mounts the folder of pods on itself to share it. A disk there stays. */
async function unshare(tool: Tool, folder: string): Promise<void> {
  const real = await orMissing(realpath(folder));
  const mounts = real ? await mountsUnder(real) : [];
  if (!real || mounts.length !== 1 || !mounts[0]?.root.endsWith("/pods") || (await namesIn(real)).length > 0) return;
  if ((await stat(real)).dev === (await stat(dirname(real))).dev) await unmountAll(tool, real);
}

/** Resolves to how many pods there were. A claim's or a hostPath's data is at most mounted here, and is only unmounted. */
export async function removePods(
  settings: Settings,
  system: System,
  runtime: RuntimeClient | undefined,
): Promise<number> {
  const programs = realPrograms(system, NEVER);
  const files = realFiles(programs, system.clock, NEVER);
  // Every kubelet serves this socket, and the agent has stopped. A kubelet's sandboxes look just like limpet's.
  const hasKubelet = await isServed(join(KUBELETS_ROOT, "pod-resources/kubelet.sock"));
  const folders = await podFolders(settings, hasKubelet);
  const uids = new Set(folders.map(({ uid }) => uid));
  const isOwn = (uid: string): boolean => !hasKubelet || uids.has(uid);
  for (const uid of runtime ? await removeSandboxes(runtime, files, isOwn) : []) uids.add(uid);
  if (uids.size > 0) {
    await removeCgroups(programs.tool, uids);
    await removeLogs(settings, files, uids);
  }
  // Last, since these folders tell a second run which cgroups and logs are limpet's.
  for (const { path } of folders) await files.remove(path);
  await unshare(programs.tool, podsFolder(settings));
  if (settings.containerRuntimeEndpoint && !hasKubelet) {
    await removeSharedCgroups(programs.tool);
    await removeKubeletFolders();
  }
  for (const program of runtime && !hasKubelet && settings.makeIPTablesUtilChains ? ["iptables", "ip6tables"] : []) {
    // It fails where the chain or the program does not exist.
    await programs.tool([program, "-w", "5", "-t", "mangle", "-X", "KUBE-IPTABLES-HINT"]).catch(() => {});
  }
  return uids.size;
}
