import type { ChannelLimits, GrpcChannel } from "../../grpc/client.ts";
import type { UnaryHandler } from "../../grpc/server-connection.ts";
import type { Problem } from "../../problems/problem.ts";
import type { Cancel } from "../../system/clock.ts";
import type { HostFeatures } from "./features.ts";

export interface ProjectedFile {
  /** Relative to the volume. */
  path: string;
  /** Undefined keeps what the volume has under that path, if anything. */
  data: string | undefined;
  encoding?: "base64" | undefined;
  mode: number;
  owner?: number | undefined;
}

export interface VolumeOptions {
  /** Set for a volume in memory. */
  memoryBytes: number | undefined;
  /** The pod's fsGroup. */
  group: number | undefined;
}

export interface AdoptedVolume {
  name: string;
  /** Where limpet keeps it. */
  path: string;
  inMemory: boolean;
}

export interface DeviceFile {
  path: string;
  /** With its links followed. */
  target: string;
}

/** As statfs gives them. */
export type FsCounts = Record<"bsize" | "blocks" | "bfree" | "bavail" | "files" | "ffree", number>;

export type PluginChannel = Pick<GrpcChannel, "call" | "stream" | "close">;

export type CgroupDriver = "cgroupfs" | "systemd";

export interface Cgroup {
  driver: CgroupDriver;
  /** From the top, like ["kubepods", "burstable", "pod1234"]. */
  names: string[];
}

/** 0 means no limit. */
export interface CgroupLimits {
  cpuShares: number;
  cpuQuotaUs: number;
  memoryBytes: number;
  pids: number;
}

/** The device's files. */
export interface Files {
  makeFolder(path: string): Promise<void>;
  /** Writes in place, since a container may have the file mounted. */
  writeFile(path: string, data: string | Uint8Array, mode: number): Promise<void>;
  link(target: string, path: string): Promise<void>;
  /** Empty if there is no such file. */
  readTail(path: string, maxBytes: number): Promise<string>;
  /** Undefined if the path is missing, or a folder. */
  sizeOf(path: string): Promise<number | undefined>;
  /** The disk space under the paths that exist, together. */
  usedBytes(paths: string[], signal: AbortSignal): Promise<number>;
  /** How many files and folders those paths hold. */
  usedInodes(paths: string[], signal: AbortSignal): Promise<number>;
  /** Of the file system that holds a path, if they can be had. Throws if it hangs, which harms nothing else. */
  fsCounts(path: string): Promise<FsCounts | undefined>;
  /** Empty if there is no such folder. */
  list(folder: string): Promise<string[]>;
  rename(from: string, to: string): Promise<void>;
  /** Unmounts whatever is under the path, then removes it. Neither reaches beyond the path. */
  remove(path: string): Promise<void>;
  /** Calls `action` when something in a folder may have changed. It can miss changes, so poll as well. */
  watch(path: string, action: () => void): Cancel;
  /** The character and block devices that the globs match. */
  findDeviceFiles(globs: string[]): Promise<DeviceFile[]>;
}

/** What containers mount. */
export interface Mounts {
  /** Leaves a volume that exists as it is. */
  makeVolume(path: string, options: VolumeOptions): Promise<void>;
  /** Swaps a volume's files all at once, and writes nothing if they are the same. */
  project(path: string, files: ProjectedFile[], group: number | undefined): Promise<void>;
  isProjected(path: string): Promise<boolean>;
  /** Makes a place in a projected volume at which `source` can be mounted. A later `project` leaves it be. */
  makeMountPoint(volume: string, path: string, source: string): Promise<void>;
  /** Checks a hostPath volume against its type, and creates it if the type says so. */
  checkHostPath(path: string, type: string): Promise<void>;
  /** Where the file system that holds a path is mounted. */
  mountPointOf(path: string): Promise<string>;
  /** The mount point above a path that /etc/fstab lists and that is not mounted, if there is one. */
  missingMount(path: string): Promise<string | undefined>;
  /** Lets a group read and write all that is in a folder. With `trustTop`, a folder that is right itself is left. */
  giveToGroup(folder: string, group: number, trustTop: boolean, signal: AbortSignal): Promise<void>;
  /** Mounts a part of a volume at `target`, and throws if it leads outside. `twoWay` lets mounts spread back. */
  bindSubPath(volume: string, subPath: string, target: string, twoWay: boolean): Promise<void>;
  /** Reads a file that a container has written. Throws if it is too large, is no plain file, or leads outside. */
  readInVolume(volume: string, path: string, maxBytes: number): Promise<string>;
  /** Makes a folder a shared mount, unless it is on one. Gives the problem if it cannot. */
  share(folder: string): Promise<Problem | undefined>;
}

/** The cgroups above containers: one for all pods, one for each class of service, and one for each pod. */
export interface Cgroups {
  /** The runtime must have made the cgroup, by putting a sandbox in it or under it. */
  limit(cgroup: Cgroup, limits: CgroupLimits): Promise<void>;
  /** Its memory, less the cache that the kernel can drop at once. Undefined if there is no such cgroup. */
  workingSetBytes(cgroup: Cgroup): Promise<number | undefined>;
  /** The same, less the cache that is in use too, which the kernel drops before it kills. */
  unreclaimableBytes(cgroup: Cgroup): Promise<number | undefined>;
  /** The names of the cgroups directly under one. */
  list(cgroup: Cgroup): Promise<string[]>;
  countProcesses(cgroup: Cgroup): Promise<number>;
  killProcesses(cgroup: Cgroup): Promise<void>;
  remove(cgroup: Cgroup): Promise<void>;
}

/** The sockets by which device plugins register and are called. */
export interface PluginSockets {
  /** Removes the sockets in the folder of `socket`, then listens there. Throws if another program does. */
  serve(socket: string, register: UnaryHandler, signal: AbortSignal): Promise<void>;
  /** The sockets in a folder and below it, but for hidden ones. One that is made anew has another identity. */
  find(folder: string): Promise<{ path: string; identity: string }[]>;
  dial(socket: string, limits: ChannelLimits): PluginChannel;
}

/** The volumes that a kubelet left on the device. */
export interface KubeletVolumes {
  /** Moves those volumes out of a kubelet's folder for a pod, replacing any at their paths, and unmounts the rest. */
  adoptVolumes(folder: string, volumes: AdoptedVolume[]): Promise<void>;
  /** Unmounts the volumes that a kubelet left of pods that are gone, unless it still runs. It removes no file. */
  unmountLeftovers(kubeletDir: string, isGone: (uid: string) => boolean): Promise<void>;
}

/** What running pods needs of the device, besides the runtime. A simulation passes its own. */
export interface Host {
  files: Files;
  mounts: Mounts;
  cgroups: Cgroups;
  pluginSockets: PluginSockets;
  kubelet: KubeletVolumes;
  features(): Promise<HostFeatures>;
  /** Makes the empty chain by which images such as kube-proxy's tell which iptables the device uses, if it has any. */
  hintIptables(): Promise<void>;
}

/** Under systemd, a slice's name repeats those of its parents. */
export function cgroupPath({ driver, names }: Cgroup): string {
  if (driver === "cgroupfs") return `/${names.join("/")}`;
  const parts = names.map((name) => name.replaceAll("-", "_"));
  return parts.map((_, at) => `/${parts.slice(0, at + 1).join("-")}.slice`).join("");
}

/** Refuses a path that could lead out of the folder that it is taken from. */
export function checkRelative(path: string): void {
  if (path === "" || path.startsWith("/") || path.includes("\0") || path.split("/").includes("..")) {
    throw new Error(`the path ${JSON.stringify(path)} must be relative, and must not contain ".."`);
  }
}
