import { allocatableOf, capacityOf, type Resources } from "../../node/resources.ts";
import { reasonOf } from "../../system/errors.ts";
import type { Amount, MachineUsage } from "../../system/machine.ts";
import type { Outside } from "../context.ts";
import type { Cgroup, CgroupLimits } from "../host/host.ts";
import type { RuntimeMonitor } from "../pleg.ts";
import type { Pod } from "../spec/pod.ts";
import { cpuQuotaUs, cpuShares, podLimit, podRequest, qosOf } from "../spec/resources.ts";

/** Where less is reserved, up to this much of the eviction threshold is kept from pods, however fast one grows. */
const AGENT_ROOM_BYTES = 100 << 20;
const UNLIMITED = { cpuQuotaUs: 0, memoryBytes: 0, pids: 0 };

/** The share of the device that pods get, and the cgroups that hold them to it. */
export class Allotment {
  capacity: Resources = { milliCpu: 0, memoryBytes: 0, storageBytes: 0, pods: 0 };
  allocatable: Resources = this.capacity;
  #maxMemoryBytes = 0;
  #unreservedBytes = 0;
  #maxPids = 0;
  /** The CPU requests of burstable pods, by UID. Their class's weight is the sum. */
  readonly #burstable = new Map<string, number>();
  /** What the shared cgroups were last set to. */
  readonly #applied = new Map<string, CgroupLimits>();

  constructor(
    private readonly outside: Outside,
    private readonly monitor: RuntimeMonitor,
  ) {}

  measure(usage: MachineUsage): void {
    const { settings, facts } = this.outside;
    const reservedPids = settings.systemReserved.pids + settings.kubeReserved.pids;
    this.capacity = capacityOf(settings, facts, usage);
    this.allocatable = allocatableOf(settings, this.capacity);
    const unreserved =
      this.capacity.memoryBytes - settings.systemReserved.memoryBytes - settings.kubeReserved.memoryBytes;
    const room = Math.min(AGENT_ROOM_BYTES, unreserved - this.allocatable.memoryBytes);
    this.#unreservedBytes = unreserved;
    this.#maxMemoryBytes = Math.max(0, Math.min(unreserved, this.capacity.memoryBytes - room));
    this.#maxPids = reservedPids > 0 && usage.pids ? Math.max(1, usage.pids.total - reservedPids) : 0;
  }

  /** The memory that is not reserved, and how much of it pods have left. Undefined until a pod has run. */
  async podsMemory(): Promise<Amount | undefined> {
    const used = await this.outside.host.workingSetBytes(this.#cgroup([]));
    return used === undefined ? undefined : { total: this.#unreservedBytes, available: this.#unreservedBytes - used };
  }

  cgroupOf(pod: Pod): Cgroup {
    const qos = qosOf(pod);
    return this.#cgroup([...(qos === "Guaranteed" ? [] : [qos.toLowerCase()]), `pod${pod.metadata.uid}`]);
  }

  /** For a pod that has a sandbox. A kernel without a controller costs a warning, not the pod. */
  async enforce(pod: Pod): Promise<void> {
    const qos = qosOf(pod);
    const milliCpu = podRequest(pod, "cpu");
    if (qos === "Burstable") this.#burstable.set(pod.metadata.uid, milliCpu);
    const classMilliCpu = qos === "Burstable" ? [...this.#burstable.values()].reduce((sum, each) => sum + each) : 0;
    await Promise.all([
      this.#limitShared([], {
        ...UNLIMITED,
        cpuShares: cpuShares(this.allocatable.milliCpu),
        memoryBytes: this.#maxMemoryBytes,
        pids: this.#maxPids,
      }),
      qos === "Guaranteed" ||
        this.#limitShared([qos.toLowerCase()], { ...UNLIMITED, cpuShares: cpuShares(classMilliCpu) }),
      this.#limit(this.cgroupOf(pod), {
        cpuShares: cpuShares(milliCpu),
        cpuQuotaUs: cpuQuotaUs(podLimit(pod, "cpu")),
        memoryBytes: podLimit(pod, "memory"),
        pids: 0,
      }),
    ]);
  }

  /** `known` is false for a stray, whose class cannot be told. */
  async release(pod: Pod, known: boolean): Promise<void> {
    const { uid } = pod.metadata;
    this.#burstable.delete(uid);
    const anyClass = [[], ["burstable"], ["besteffort"]].map((names) => this.#cgroup([...names, `pod${uid}`]));
    for (const cgroup of known ? [this.cgroupOf(pod)] : anyClass) await this.outside.host.removeCgroup(cgroup);
  }

  #cgroup(names: string[]): Cgroup {
    return {
      driver: this.monitor.facts?.cgroupDriver ?? this.outside.settings.cgroupDriver,
      names: ["kubepods", ...names],
    };
  }

  async #limitShared(names: string[], limits: CgroupLimits): Promise<void> {
    if (Bun.deepEquals(this.#applied.get(names.join()), limits)) return;
    if (await this.#limit(this.#cgroup(names), limits)) this.#applied.set(names.join(), limits);
  }

  async #limit(cgroup: Cgroup, limits: CgroupLimits): Promise<boolean> {
    try {
      await this.outside.host.limitCgroup(cgroup, limits);
      return true;
    } catch (error) {
      this.outside.log.warn("cannot set a cgroup's limits", { cgroup: cgroup.names.join("/"), cause: reasonOf(error) });
      return false;
    }
  }
}
