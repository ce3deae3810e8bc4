/** The device under simulated pods. Only volumes' contents and what pods use up are modelled. */
import type { HostFeatures } from "../../../src/pods/host/features.ts";
import type { Cgroup, Cgroups, Files, Host, Mounts } from "../../../src/pods/host/host.ts";
import type { Clock } from "../../../src/system/clock.ts";
import { textIn } from "../world/disk.ts";
import type { PodWorld } from "./pod-world.ts";

const nothing = async (): Promise<void> => {};
const isUnder = (folder: string, path: string): boolean => `${path}/`.startsWith(`${folder}/`);
const uidOf = ({ names }: Cgroup): string => names.at(-1)?.slice("pod".length) ?? "";
const total = (amounts: number[]): number => amounts.reduce((sum, amount) => sum + amount, 0);

/** A test may replace a method of `files`, `mounts` or `cgroups`, to make it slow or fail. */
export class ModelHost {
  /** What was last projected into each volume, by its path. */
  readonly volumes = new Map<string, Record<string, string | undefined>>();
  /** What files take up, by a path that they are in or under. */
  readonly fileBytes = new Map<string, number>();
  /** How many files each pod has, by its UID. */
  readonly inodes = new Map<string, number>();
  /** By pod UID. */
  readonly processes = new Map<string, number>();
  readonly missingPaths = new Set<string>();
  readonly mountPoints = new Set<string>();
  /** Each time that an fsGroup was applied, as "PATH GROUP". */
  readonly groupChanges: string[] = [];
  readonly features: HostFeatures = {
    unified: true,
    controllers: ["cpu", "memory", "pids"],
    cfsQuota: true,
    swapLimit: true,
    swapBytes: 0,
    appArmor: true,
    systemd: true,
    missingPrograms: [],
    bootFile: undefined,
    thermalThrottles: [],
  };

  constructor(private readonly pods: PodWorld) {}

  readonly files: Files = {
    makeFolder: nothing,
    writeFile: nothing,
    link: nothing,
    rename: nothing,
    readTail: async () => "",
    list: async () => [],
    watch: () => () => {},
    fsCounts: async () => undefined,
    // The model runtime writes no logs.
    sizeOf: async (path) => (path.endsWith(".log") ? 0 : textIn(this.pods.world.disk.live, path)?.length),
    remove: async (folder) => {
      for (const path of this.fileBytes.keys()) if (isUnder(folder, path)) this.fileBytes.delete(path);
    },
    usedBytes: async (folders) =>
      total(
        [...this.fileBytes]
          .filter(([path]) => folders.some((folder) => isUnder(folder, path)))
          .map(([, bytes]) => bytes),
      ),
    usedInodes: async ([folder]) => [...this.inodes].find(([uid]) => folder.includes(`/${uid}/`))?.[1] ?? 0,
    findDeviceFiles: (globs) => this.pods.hardware.findDeviceFiles(globs),
  };

  readonly mounts: Mounts = {
    makeVolume: nothing,
    bindSubPath: nothing,
    makeMountPoint: nothing,
    share: async () => undefined,
    readInVolume: async () => "",
    checkHostPath: async (path) => {
      if (this.missingPaths.has(path)) throw new Error(`${path} is missing`);
    },
    mountPointOf: async (path) => [...this.mountPoints].find((point) => isUnder(point, path)) ?? "/",
    missingMount: async () => undefined,
    giveToGroup: async (path, group) => void this.groupChanges.push(`${path} ${group}`),
    project: async (path, files) => {
      const held = this.volumes.get(path);
      const textOf = (file) =>
        file.data === undefined ? held?.[file.path] : `${Buffer.from(file.data, file.encoding)}`;
      this.volumes.set(path, Object.fromEntries(files.map((file) => [file.path, textOf(file)])));
    },
    isProjected: async (path) => this.volumes.has(path),
  };

  readonly cgroups: Cgroups = {
    limit: nothing,
    killProcesses: nothing,
    list: async () => [...this.pods.runtime.cgroups].map((uid) => `pod${uid}`),
    remove: async (cgroup) => void this.pods.runtime.cgroups.delete(uidOf(cgroup)),
    countProcesses: async (cgroup) => this.processes.get(uidOf(cgroup)) ?? 0,
    unreclaimableBytes: async () => total([...this.pods.runtime.memoryBytes.values()]),
    workingSetBytes: async (cgroup) =>
      total(
        [...this.pods.runtime.memoryBytes]
          .filter(([name]) => cgroup.names.length === 1 || uidOf(cgroup) === this.pods.pod(name)?.metadata.uid)
          .map(([, bytes]) => bytes),
      ),
  };

  /** For one run of the agent. */
  client(clock: Clock): Host {
    return {
      files: this.files,
      mounts: this.mounts,
      cgroups: this.cgroups,
      pluginSockets: this.pods.hardware.pluginSockets(clock),
      kubelet: { adoptVolumes: nothing, unmountLeftovers: nothing },
      features: async () => this.features,
      hintIptables: nothing,
    };
  }
}
