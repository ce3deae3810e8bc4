/** `/stats/summary`, in the form of the kubelet's stats/v1alpha1. A figure that cannot be read is left out. */
import { join } from "node:path";
import type { ContainerStats } from "../../cri/messages.ts";
import { isClaim } from "../../pods/spec/traits.ts";
import type { CgroupStats } from "../../pods/stats/cgroup-stats.ts";
import { CpuRates, RATE_WINDOW } from "../../pods/stats/cpu-rates.ts";
import { FolderSizes, type FsStats, fsStats, type Used } from "../../pods/stats/disk-stats.ts";
import {
  claimedVolumes,
  type PodReading,
  podInterfaces,
  type Reading,
  readCgroup,
} from "../../pods/stats/pod-stats.ts";
import { defaultInterface, interfacesOf } from "../../pods/stats/proc-stats.ts";
import { SystemCgroups } from "../../pods/stats/system-cgroups.ts";
import { sleep } from "../../system/async.ts";
import type { InterfaceStats } from "../../system/interfaces.ts";
import { formatTime } from "../../values/time.ts";
import type { StatsContext } from "../context.ts";
import { LIMITS } from "../limits.ts";
import { gather, type Readings } from "./gather.ts";

/** What takes longer to learn than CPU and memory. */
interface Disks {
  time: string;
  root: FsStats | undefined;
  logs: FsStats | undefined;
  images: FsStats | undefined;
  /** By container id. */
  layers: Map<string, ContainerStats["writableLayer"]>;
  folders: Map<string, Used | undefined>;
}

/** A system container. */
interface SystemReading extends Reading {
  name: string;
  startedAtUptimeMs: number;
}

function network(time: string, all: InterfaceStats[], main: string | undefined): object | undefined {
  const interfaces = all.map(({ name, rxBytes, rxErrors, txBytes, txErrors }) => ({
    name,
    rxBytes,
    rxErrors,
    txBytes,
    txErrors,
  }));
  if (interfaces.length === 0) return undefined;
  return { time, ...(interfaces.find(({ name }) => name === main) ?? { name: "" }), interfaces };
}

/** A part of a file system: the whole one's room, with the part's own use. */
function part(time: string, whole: FsStats | undefined, used: Partial<Used> | undefined): object | undefined {
  return used && { time, ...whole, usedBytes: used.usedBytes, inodesUsed: used.inodesUsed };
}

/** The volumes that are in the pod's own folder. */
function ownVolumes({ source: { handle } }: PodReading): { name: string; path: string; isOnDisk: boolean }[] {
  return (handle.pod.spec.volumes ?? [])
    .filter((volume) => !volume.hostPath && !isClaim(volume))
    .map(({ name, emptyDir, configMap }) => ({
      name,
      path: handle.layout.volume(name),
      isOnDisk: Boolean(configMap ?? (emptyDir && !emptyDir.medium)),
    }));
}

function logsOf({ source }: PodReading, container: string): string {
  return join(source.handle.layout.logs, container);
}

export class Summarizer {
  readonly #rates = new CpuRates();
  readonly #systemCgroups = new SystemCgroups();
  readonly #folders: FolderSizes;

  constructor(private readonly context: StatsContext) {
    this.#folders = new FolderSizes(context.system.clock);
  }

  async summary(onlyCpuAndMemory: boolean, signal: AbortSignal): Promise<object> {
    const { settings, system } = this.context;
    const readings = await this.#readWithRates(signal);
    const disks = onlyCpuAndMemory ? undefined : await this.#disks(readings, signal);
    const { cgroups } = readings;
    const bootMs = system.clock.wallMs() - system.clock.uptimeMs();
    const systemContainers: object[] = [];
    for (const reading of readings.system) {
      const startTime = formatTime(bootMs + reading.startedAtUptimeMs);
      systemContainers.push({ name: reading.name, startTime, ...(await this.#usage(cgroups, reading, disks)) });
    }
    const pods: object[] = [];
    for (const pod of readings.pods) pods.push(await this.#pod(readings, pod, disks));
    const node = {
      nodeName: settings.nodeName,
      systemContainers,
      startTime: formatTime(bootMs),
      ...(await this.#usage(cgroups, readings.node, disks)),
      ...(disks && (await this.#restOfNode(disks))),
    };
    return { node, pods };
  }

  /** A cgroup that the last request did not see is read twice, a second apart. */
  async #readWithRates(signal: AbortSignal): Promise<Readings & { system: SystemReading[] }> {
    for (let isLast = false; ; isLast = true) {
      const readings = await gather(this.context);
      const { node, pods } = readings;
      const system = await this.#readSystem(readings);
      const all = [node, system, pods, pods.flatMap(({ containers }) => containers)].flat();
      if (this.#rates.update(all) || isLast) return { ...readings, system };
      await sleep(this.context.system.clock, RATE_WINDOW.minMs, signal);
    }
  }

  async #readSystem({ cgroups, node, allPods }: Readings): Promise<SystemReading[]> {
    const system: SystemReading[] = allPods ? [{ ...allPods, name: "pods", startedAtUptimeMs: 0 }] : [];
    for (const { name, path, startedAtUptimeMs } of await this.#systemCgroups.find(cgroups)) {
      // Without systemd a program may be in the root cgroup, whose figures are the node's.
      const reading = path === "/" ? node : await readCgroup(cgroups, path, () => this.context.system.clock.wallMs());
      if (reading) system.push({ ...reading, name, startedAtUptimeMs });
    }
    return system;
  }

  async #usage(cgroups: CgroupStats, { path, cpu, memory, atMs }: Reading, disks: Disks | undefined): Promise<object> {
    const ioStalls = disks && (await cgroups.stalls(path, "io"));
    const time = formatTime(atMs);
    const { limit, workingSet } = memory;
    return {
      cpu: {
        time,
        usageNanoCores: this.#rates.nanoCores(path),
        usageCoreNanoSeconds: cpu.usageSeconds && Math.round(1e9 * cpu.usageSeconds),
        psi: await cgroups.stalls(path, "cpu"),
      },
      memory: {
        time,
        availableBytes: limit && Math.max(0, limit - (workingSet ?? 0)),
        usageBytes: memory.usage,
        workingSetBytes: workingSet,
        rssBytes: memory.rss,
        pageFaults: memory.pageFaults,
        majorPageFaults: memory.majorPageFaults,
        psi: await cgroups.stalls(path, "memory"),
      },
      io: ioStalls && { time, psi: ioStalls },
      swap: memory.swap === undefined ? undefined : { time, swapUsageBytes: memory.swap },
    };
  }

  async #disks({ pods, node }: Readings, signal: AbortSignal): Promise<Disks> {
    const { settings, runtime } = this.context;
    const paths = pods.flatMap((pod) => [
      ...ownVolumes(pod).map(({ path }) => path),
      ...pod.containers.map(({ run }) => logsOf(pod, run.name)),
    ]);
    const [folders, containers, imageInfo] = await Promise.all([
      this.#folders.measure(paths, LIMITS.statsMs),
      runtime.call("ListContainerStats", {}, signal, LIMITS.statsMs).catch(() => undefined),
      runtime.call("ImageFsInfo", {}, signal, LIMITS.statsMs).catch(() => undefined),
    ]);
    const { mountpoint, usedBytes = 0, usedInodes = 0 } = imageInfo?.filesystems[0] ?? {};
    const images = mountpoint ? await fsStats(mountpoint) : undefined;
    return {
      time: formatTime(node.atMs),
      root: await fsStats(settings.rootDir),
      logs: await fsStats(settings.podLogsDir),
      images: images && { ...images, usedBytes, inodesUsed: usedInodes },
      layers: new Map(containers?.stats.map(({ attributes, writableLayer }) => [attributes.id, writableLayer])),
      folders,
    };
  }

  async #restOfNode({ time, root, images }: Disks): Promise<object> {
    const { settings, system } = this.context;
    const { pids } = await system.machine.usage(settings.rootDir);
    const imageFs = images && { time, ...images };
    return {
      network: network(time, await interfacesOf("self"), (await defaultInterface()) ?? "eth0"),
      fs: root && { time, ...root },
      runtime: imageFs && { imageFs, containerFs: imageFs },
      rlimit: pids && { time, maxpid: pids.total, curproc: pids.total - pids.available },
    };
  }

  async #pod({ cgroups }: Readings, pod: PodReading, disks: Disks | undefined): Promise<object> {
    const { handle } = pod.source;
    const { name, namespace, uid } = handle.pod.metadata;
    const ephemeral: (Partial<Used> | undefined)[] = [];
    const containers: object[] = [];
    for (const container of pod.containers) {
      const { run } = container;
      const layer = disks?.layers.get(run.id);
      const written = layer && { usedBytes: layer.usedBytes, inodesUsed: layer.usedInodes };
      const logged = disks?.folders.get(logsOf(pod, run.name));
      ephemeral.push(written, logged);
      containers.push({
        name: run.name,
        startTime: formatTime(run.startedAtMs),
        ...(await this.#usage(cgroups, container, disks)),
        rootfs: disks && part(disks.time, disks.images, written),
        logs: disks && part(disks.time, disks.logs, logged),
      });
    }
    const basics = {
      podRef: { name, namespace, uid },
      startTime: handle.shownStartTime,
      containers,
      ...(await this.#usage(cgroups, pod, disks)),
    };
    if (!disks) return basics;

    const { time } = disks;
    const volume: object[] = [];
    for (const { name, path, isOnDisk } of ownVolumes(pod)) {
      const used = disks.folders.get(path);
      if (used) volume.push({ ...part(time, await fsStats(path), used), name });
      if (isOnDisk) ephemeral.push(used);
    }
    for (const { name, stats, claim } of await claimedVolumes(pod.source))
      volume.push({ time, ...stats, name, pvcRef: { name: claim, namespace } });
    const sum = (key: keyof Used): number => ephemeral.reduce((total, each) => total + (each?.[key] ?? 0), 0);
    const pids = await Promise.all(pod.containers.map(({ path }) => cgroups.pids(path)));
    const main = (handle.pod.spec.hostNetwork && (await defaultInterface())) || "eth0";
    return {
      ...basics,
      network: network(time, await podInterfaces(cgroups, pod), main),
      volume: volume.length > 0 ? volume : undefined,
      "ephemeral-storage": part(time, disks.root, { usedBytes: sum("usedBytes"), inodesUsed: sum("inodesUsed") }),
      process_stats: { process_count: pids.flat().length },
    };
  }
}
