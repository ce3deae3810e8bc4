/** What the kernel has counted for a cgroup, on either version, by cAdvisor's definitions. */
import * as fs from "node:fs/promises";
import { basename, join } from "node:path";
import { CGROUP_ROOT, isUnified } from "../host/cgroup-version.ts";

/** A figure that the kernel does not keep, or a limit that is not set, is undefined. */
type Figures<Name extends string> = Record<Name, number | undefined>;

export type CpuStats = Figures<"usageSeconds" | "userSeconds" | "systemSeconds">;
export type MemoryStats = Figures<
  "usage" | "workingSet" | "rss" | "cache" | "swap" | "limit" | "pageFaults" | "majorPageFaults"
>;
export type Throttling = Figures<"periods" | "throttledPeriods" | "throttledSeconds" | "quotaUs" | "periodUs">;
export type DeviceIo = { device: string } & Figures<"reads" | "writes" | "readBytes" | "writtenBytes">;

export interface Usage {
  cpu: CpuStats;
  /** In bytes, but for the faults. */
  memory: MemoryStats;
}

export type Resource = "cpu" | "memory" | "io";
/** For how long all of a cgroup's tasks, or some, have waited: as a share of the last seconds, and in microseconds. */
export type Stalls = Record<"full" | "some", Record<"avg10" | "avg60" | "avg300" | "total", number>>;

/** Version 1 shows "no limit" as a number near 2^63. */
const UNLIMITED = 2 ** 62;
/** The unit of /proc/stat and cpuacct.stat, on every architecture that limpet runs on. */
export const TICKS_PER_SECOND = 100;

/** Empty if it cannot be read: a container may exit, and its cgroup go, at any moment. */
export function textOf(path: string): Promise<string> {
  return fs.readFile(path, "utf8").catch(() => "");
}

/** The number after a name at the start of a line, divided by `per`. */
export function field(text: string, name: string, per = 1): number | undefined {
  const digits = new RegExp(`^${name} +(\\d+)`, "m").exec(text)?.[1];
  return digits === undefined ? undefined : Number(digits) / per;
}

function amount(text = "", per = 1): number | undefined {
  const value = Number.parseInt(text, 10);
  return value >= 0 && value < UNLIMITED ? value / per : undefined;
}

function parseStalls(text: string): Stalls | undefined {
  const of = (kind: string): Stalls["full"] => {
    const pattern = new RegExp(`^${kind} avg10=(\\S+) avg60=(\\S+) avg300=(\\S+) total=(\\d+)`, "m");
    const [avg10 = 0, avg60 = 0, avg300 = 0, total = 0] = pattern.exec(text)?.slice(1).map(Number) ?? [];
    return { total, avg10, avg60, avg300 };
  };
  return text ? { full: of("full"), some: of("some") } : undefined;
}

async function deviceName(numbers: string): Promise<string> {
  const link = await fs.readlink(`/sys/dev/block/${numbers}`).catch(() => undefined);
  return link ? `/dev/${basename(link)}` : numbers;
}

/** Each method takes a cgroup's path from the root of the hierarchy. */
export class CgroupStats {
  private constructor(
    private readonly root: string,
    private readonly isUnified: boolean,
  ) {}

  static async open(root = CGROUP_ROOT): Promise<CgroupStats> {
    return new CgroupStats(root, await isUnified(root));
  }

  /** The paths of the cgroups directly under one. */
  async children(path: string): Promise<string[]> {
    const entries = await fs.readdir(this.#folder(path, "cpuacct"), { withFileTypes: true }).catch(() => []);
    return entries.filter((entry) => entry.isDirectory()).map(({ name }) => `${path}/${name}`);
  }

  /** Undefined if there is no such cgroup. */
  async usage(path: string): Promise<Usage | undefined> {
    const [cpu, memory] = await Promise.all([this.#cpu(path), this.#memory(path)]);
    return cpu.usageSeconds === undefined ? undefined : { cpu, memory };
  }

  /** Undefined on version 1, and on a kernel that does not keep them. */
  async stalls(path: string, resource: Resource): Promise<Stalls | undefined> {
    if (!this.isUnified) return undefined;
    return parseStalls(
      await (path === "/" ? textOf(`/proc/pressure/${resource}`) : this.#read(path, `${resource}.pressure`)),
    );
  }

  /** A process's cgroup, from the text of its /proc/PID/cgroup. */
  pathIn(text: string): string | undefined {
    return (this.isUnified ? /^0::(.*)$/m : /^\d+:[^:]*\bcpuacct\b[^:]*:(.*)$/m).exec(text)?.[1];
  }

  async throttling(path: string): Promise<Throttling> {
    const stat = await this.#read(path, "cpu.stat");
    const [quota, period] = this.isUnified
      ? (await this.#read(path, "cpu.max")).split(" ")
      : [await this.#read(path, "cpu.cfs_quota_us"), await this.#read(path, "cpu.cfs_period_us")];
    return {
      periods: field(stat, "nr_periods"),
      throttledPeriods: field(stat, "nr_throttled"),
      throttledSeconds: field(stat, "throttled_usec", 1e6) ?? field(stat, "throttled_time", 1e9),
      quotaUs: amount(quota),
      periodUs: amount(period),
    };
  }

  async io(path: string): Promise<DeviceIo[]> {
    const bytes = await this.#read(path, this.isUnified ? "io.stat" : "blkio.throttle.io_service_bytes_recursive");
    const calls = this.isUnified ? bytes : await this.#read(path, "blkio.throttle.io_serviced_recursive");
    const ofDevice = async (numbers: string): Promise<DeviceIo> => {
      const of = (text: string, key: string, operation: string): number | undefined =>
        amount(new RegExp(`^${numbers} (?:.*\\b${key}=|${operation} )(\\d+)`, "m").exec(text)?.[1]);
      return {
        device: await deviceName(numbers),
        reads: of(calls, "rios", "Read"),
        writes: of(calls, "wios", "Write"),
        readBytes: of(bytes, "rbytes", "Read"),
        writtenBytes: of(bytes, "wbytes", "Write"),
      };
    };
    return Promise.all([...new Set(bytes.match(/^\d+:\d+/gm))].map(ofDevice));
  }

  /** The processes in the cgroup itself, or under it: some runtimes put a container's one level down. */
  async pids(path: string): Promise<string[]> {
    const own = (await textOf(join(this.#folder(path, "cpuacct"), "cgroup.procs"))).match(/\d+/g);
    if (own) return own;
    const under = await Promise.all(
      (await this.children(path)).map((child) => textOf(join(this.#folder(child, "cpuacct"), "cgroup.procs"))),
    );
    return under.join("").match(/\d+/g) ?? [];
  }

  async #cpu(path: string): Promise<CpuStats> {
    const stat = await this.#read(path, this.isUnified ? "cpu.stat" : "cpuacct.stat");
    return {
      usageSeconds: this.isUnified
        ? field(stat, "usage_usec", 1e6)
        : amount(await this.#read(path, "cpuacct.usage"), 1e9),
      userSeconds: field(stat, "user_usec", 1e6) ?? field(stat, "user", TICKS_PER_SECOND),
      systemSeconds: field(stat, "system_usec", 1e6) ?? field(stat, "system", TICKS_PER_SECOND),
    };
  }

  async #memory(path: string): Promise<MemoryStats> {
    const { isUnified } = this;
    const stat = await this.#read(path, "memory.stat");
    const of = (name: string, older = name): number | undefined => field(stat, isUnified ? name : `total_${older}`);
    const usage = amount(await this.#read(path, isUnified ? "memory.current" : "memory.usage_in_bytes"));
    return {
      usage,
      workingSet: usage && Math.max(0, usage - (of("inactive_file") ?? 0)),
      rss: of("anon", "rss"),
      cache: of("file", "cache"),
      swap: isUnified ? amount(await this.#read(path, "memory.swap.current")) : of("swap"),
      limit: amount(await this.#read(path, isUnified ? "memory.max" : "memory.limit_in_bytes")),
      pageFaults: of("pgfault"),
      majorPageFaults: of("pgmajfault"),
    };
  }

  #read(path: string, name: string): Promise<string> {
    return textOf(join(this.#folder(path, name.slice(0, name.indexOf("."))), name));
  }

  #folder(path: string, controller: string): string {
    return join(this.root, this.isUnified ? "" : controller, path);
  }
}
