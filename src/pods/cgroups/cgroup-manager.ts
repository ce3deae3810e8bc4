import type { Settings } from "../../config/settings.ts";
import type { PodsUsage } from "../../node/pressure.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import { codeOf, reasonOf } from "../../system/errors.ts";
import type { Cgroup, CgroupLimits, Host } from "../host/host.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { Pod } from "../spec/pod.ts";
import { cpuQuotaUs, cpuShares, podLimit, podRequest, qosOf } from "../spec/resources.ts";

/** Where less is reserved, up to this much memory is kept from pods, however fast one grows. */
const AGENT_ROOM_BYTES = 100 << 20;
/** A small device's eviction threshold is less than its system uses. With no more room than that, it would thrash. */
const SMALL_DEVICE = { belowBytes: 512 << 20, roomBytes: 128 << 20, roomShare: 0.6 };
/** At the limit of all pods the kernel kills their processes, which frees no file in memory. So eviction comes first. */
const NEARLY_ALL = 0.9;
/** The parents of pods' cgroups, for Guaranteed, Burstable and BestEffort pods. */
const CLASSES = [[], ["burstable"], ["besteffort"]];
const UNLIMITED = { cpuQuotaUs: 0, memoryBytes: 0, pids: 0 };

export interface CgroupParts {
  settings: Settings;
  resources: ResourceMonitor;
  host: Pick<Host, "cgroups" | "features">;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
}

/** Keeps the cgroups that hold pods to their share of the device. */
export class CgroupManager {
  /** The CPU requests of burstable pods, by UID. Their class's weight is the sum. */
  readonly #burstable = new Map<string, number>();
  /** What the shared cgroups were last set to. */
  readonly #applied = new Map<string, CgroupLimits>();

  constructor(private readonly parts: CgroupParts) {}

  /** Gives no figures where the device's own serve. */
  async podsUsage(): Promise<PodsUsage> {
    const { settings, resources, host } = this.parts;
    const total = this.#unreservedBytes();
    const limit = this.#limitsOfAll().memoryBytes;
    const isReserved = total < resources.capacity.memory || settings.evictionHard["allocatableMemory.available"];
    const all = this.#cgroup([]);
    const used = isReserved ? await host.cgroups.workingSetBytes(all) : undefined;
    const held = limit < resources.allocatable.memory ? await host.cgroups.unreclaimableBytes(all) : undefined;
    return {
      memoryBytes: used === undefined ? undefined : { total, available: total - used },
      isAtMemoryLimit: (held ?? 0) > limit * NEARLY_ALL,
    };
  }

  /** The one that holds all pods. */
  get top(): Cgroup {
    return this.#cgroup([]);
  }

  cgroupOf(pod: Pod): Cgroup {
    const qos = qosOf(pod);
    return this.#cgroup([...(qos === "Guaranteed" ? [] : [qos.toLowerCase()]), `pod${pod.metadata.uid}`]);
  }

  /** For a pod that has a sandbox. Its limits leave room for `actuated` too, which is the pod as it still runs. */
  async enforce(pod: Pod, actuated = pod): Promise<void> {
    const limitOf = (resource: string): number => {
      const limits = [pod, actuated].map((each) => podLimit(each, resource));
      return limits.includes(0) ? 0 : Math.max(...limits);
    };
    const { cpuCFSQuota, podPidsLimit } = this.parts.settings;
    const qos = qosOf(pod);
    const milliCpu = podRequest(pod, "cpu");
    if (qos === "Burstable") this.#burstable.set(pod.metadata.uid, milliCpu);
    const classMilliCpu = qos === "Burstable" ? [...this.#burstable.values()].reduce((sum, each) => sum + each) : 0;
    await Promise.all([
      this.#limitShared([], this.#limitsOfAll()),
      qos === "Guaranteed" ||
        this.#limitShared([qos.toLowerCase()], { ...UNLIMITED, cpuShares: cpuShares(classMilliCpu) }),
      this.#limit(this.cgroupOf(pod), {
        cpuShares: cpuShares(milliCpu),
        cpuQuotaUs: cpuCFSQuota ? cpuQuotaUs(limitOf("cpu")) : 0,
        memoryBytes: limitOf("memory"),
        pids: Math.max(0, podPidsLimit),
      }),
    ]);
  }

  /** The UIDs of the pods whose cgroup holds no process. One that does may be another program's, and is left alone. */
  async emptyPodUids(): Promise<string[]> {
    const { host } = this.parts;
    const uids: string[] = [];
    for (const parent of CLASSES) {
      for (const name of await host.cgroups.list(this.#cgroup(parent))) {
        const uid = /^pod([\w-]+)$/.exec(name)?.[1];
        if (uid && (await host.cgroups.countProcesses(this.#cgroup([...parent, name]))) === 0) uids.push(uid);
      }
    }
    return uids;
  }

  /** For a pod whose containers have all stopped. A start that was cut short leaves a process that the runtime forgets. */
  killLeftovers(pod: Pod): Promise<void> {
    return this.parts.host.cgroups.killProcesses(this.cgroupOf(pod));
  }

  /** The class of a pod whose spec is unknown cannot be told, so each is tried. */
  async release(uid: string, pod: Pod | undefined): Promise<void> {
    this.#burstable.delete(uid);
    const anyClass = CLASSES.map((names) => this.#cgroup([...names, `pod${uid}`]));
    for (const cgroup of pod ? [this.cgroupOf(pod)] : anyClass) await this.parts.host.cgroups.remove(cgroup);
  }

  #unreservedBytes(): number {
    const { settings, resources } = this.parts;
    return resources.capacity.memory - settings.systemReserved.memoryBytes - settings.kubeReserved.memoryBytes;
  }

  #roomBytes(): number {
    const { capacity, allocatable } = this.parts.resources;
    if (this.parts.settings.given.has("evictionHard")) {
      return Math.min(AGENT_ROOM_BYTES, this.#unreservedBytes() - allocatable.memory);
    }
    if (capacity.memory >= SMALL_DEVICE.belowBytes) return AGENT_ROOM_BYTES;
    return Math.min(SMALL_DEVICE.roomBytes, Math.round(capacity.memory * SMALL_DEVICE.roomShare));
  }

  #limitsOfAll(): CgroupLimits {
    const { settings, resources } = this.parts;
    const { capacity, allocatable, usage } = resources;
    const reservedPids = settings.systemReserved.pids + settings.kubeReserved.pids;
    return {
      cpuShares: cpuShares(allocatable.cpu),
      cpuQuotaUs: 0,
      memoryBytes: Math.max(0, Math.min(this.#unreservedBytes(), capacity.memory - this.#roomBytes())),
      pids: reservedPids > 0 && usage?.pids ? Math.max(1, usage.pids.total - reservedPids) : 0,
    };
  }

  #cgroup(names: string[]): Cgroup {
    return {
      driver: this.parts.runtimeMonitor.facts?.cgroupDriver ?? this.parts.settings.cgroupDriver,
      names: ["kubepods", ...names],
    };
  }

  async #limitShared(names: string[], limits: CgroupLimits): Promise<void> {
    if (Bun.deepEquals(this.#applied.get(names.join()), limits)) return;
    await this.#limit(this.#cgroup(names), limits);
    this.#applied.set(names.join(), limits);
  }

  async #limit(cgroup: Cgroup, limits: CgroupLimits): Promise<void> {
    const { host } = this.parts;
    try {
      await host.cgroups.limit(cgroup, limits);
    } catch (error) {
      // A kernel that lacks a controller has a problem of its own, and no further try would find the file.
      const { controllers, cfsQuota } = await host.features();
      const needed = limits.pids > 0 ? (["cpu", "memory", "pids"] as const) : (["cpu", "memory"] as const);
      if (codeOf(error) === "ENOENT" && !(cfsQuota && needed.every((name) => controllers.includes(name)))) return;
      throw new Error(`cannot set the limits of ${cgroup.names.join("/")}: ${reasonOf(error)}`);
    }
  }
}
