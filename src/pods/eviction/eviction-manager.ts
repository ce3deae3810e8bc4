import { join } from "node:path";
import { isShort, LingeringPressure } from "../../node/pressure.ts";
import { sleep, Topic } from "../../system/async.ts";
import { messageOf } from "../../system/errors.ts";
import type { Amount, DiskUsage } from "../../system/machine.ts";
import { type EvictionSignal, thresholdAmount } from "../../values/threshold.ts";
import type { StaticPods } from "../config/static-pods.ts";
import type { Context } from "../context.ts";
import { ImageCollector } from "../images/garbage-collector.ts";
import { rotateLog } from "../kuberuntime/log-rotation.ts";
import { podsFolder } from "../layout.ts";
import type { PodManager } from "../manager.ts";
import { isTerminal } from "../pod-api.ts";
import type { Pod } from "../spec/pod.ts";
import { enforceDiskLimits, relieve, type Scarce } from "./evict.ts";
import { Reserve } from "./reserve.ts";

const TURN_MS = 10_000;
/** While a log is growing fast, it is looked at this often. */
const BUSY_LOG_MS = 1000;
const SLOW_TURN_MS = 60_000;
/** An eviction that takes longer than this holds back no other. */
const EVICTION_WAIT_MS = 30_000;

/** Keeps pods from using up the device: watches memory and disk, rotates logs, and clears what is left over. */
export class Steward {
  /** Published when `imageDiskFull` or `podsMemoryShort` changes. */
  readonly changed = new Topic();
  imageDiskFull = false;
  podsMemoryShort = false;
  readonly #images: ImageCollector;
  readonly #reserve: Reserve;
  readonly #lingering: LingeringPressure;
  #diskShort = false;
  #imageFolder: string | undefined;
  #imageDisk: DiskUsage | undefined;
  #slowTurnAtMs = 0;

  constructor(
    private readonly context: Context,
    private readonly manager: PodManager,
    private readonly statics: StaticPods,
  ) {
    this.#images = new ImageCollector(context, () => this.#wantedPods());
    this.#reserve = new Reserve(context);
    this.#lingering = new LingeringPressure(context.settings.evictionPressureTransitionPeriod);
  }

  async rotateLogs(signal: AbortSignal): Promise<never> {
    const { clock } = this.context.system;
    for (let busyUntilMs = 0; ; ) {
      await sleep(clock, clock.monotonicMs() < busyUntilMs ? BUSY_LOG_MS : TURN_MS, signal);
      if (this.context.monitor.state.kind !== "up") continue;
      for (const run of [...this.manager.workers.values()].flatMap(({ state }) => state.observed.runs)) {
        if (run.state !== "running" || !run.logPath) continue;
        const rotated = await this.#tolerating("rotate a log", rotateLog(this.context, run, signal), signal);
        if (rotated) busyUntilMs = clock.monotonicMs() + TURN_MS;
      }
    }
  }

  async guardResources(signal: AbortSignal): Promise<never> {
    const { clock } = this.context.system;
    for (;;) {
      await this.#tolerating("check memory and disk", this.#turn(signal), signal);
      await sleep(clock, TURN_MS, signal);
    }
  }

  async #turn(signal: AbortSignal): Promise<void> {
    const { context, manager } = this;
    const { system, monitor } = context;
    let scarce = await this.#measure();
    if (!this.#diskShort) await this.#tolerating("reserve disk space", this.#reserve.hold(), signal);
    // Until the manifests have been read, nothing can be said to be unused.
    if (monitor.state.kind !== "up" || !this.statics.pods) return;
    const workers = [...manager.workers.values()];
    // What the last eviction frees is not known until it is over.
    const evicting = workers.some(
      ({ evictedAtMs, vacated }) =>
        evictedAtMs !== undefined && !vacated && system.clock.monotonicMs() < evictedAtMs + EVICTION_WAIT_MS,
    );
    // The pod was killed a turn ago, so it cannot take this room too.
    if (evicting && this.#diskShort) await this.#tolerating("free disk space", this.#reserve.release(), signal);
    if (scarce[0] === "memory" && !evicting && (await relieve(context, workers, "memory", signal))) return;
    if (this.#diskShort || system.clock.monotonicMs() >= this.#slowTurnAtMs) {
      this.#slowTurnAtMs = system.clock.monotonicMs() + SLOW_TURN_MS;
      await this.#tolerating("clear what pods left behind", this.#sweep(), signal);
      await this.#tolerating("remove unused images", this.#collectImages(signal), signal);
      scarce = await this.#measure();
    }
    // What finished pods hold goes before any pod that runs.
    const shedding = this.#diskShort && workers.filter((worker) => worker.shed()).length > 0;
    const next = scarce.find((name) => name !== "memory");
    if (next && !evicting && !shedding) await relieve(context, workers, next, signal);
    await enforceDiskLimits(context, workers, signal);
  }

  /** What is below its hard eviction threshold, the most urgent first. */
  async #measure(): Promise<Scarce[]> {
    const { system, settings } = this.context;
    const usage = await system.machine.usage(settings.rootDir);
    const low = (signal: EvictionSignal, amount: Amount | undefined): boolean =>
      isShort(amount, settings.evictionHard[signal]);
    const images = {
      bytes: low("imagefs.available", this.#imageDisk?.bytes),
      inodes: low("imagefs.inodesFree", this.#imageDisk?.inodes),
    };
    const podsMemoryShort = await this.#isPodsMemoryShort();
    const verdicts: [Scarce, boolean][] = [
      ["memory", podsMemoryShort || low("memory.available", usage.memoryBytes)],
      ["ephemeral-storage", images.bytes || low("nodefs.available", usage.disk?.bytes)],
      ["inodes", images.inodes || low("nodefs.inodesFree", usage.disk?.inodes)],
      ["pids", low("pid.available", usage.pids)],
    ];
    const scarce = verdicts.filter(([, isLow]) => isLow).map(([name]) => name);
    this.#diskShort = scarce.includes("ephemeral-storage") || scarce.includes("inodes");
    const now = { memory: scarce.includes("memory"), disk: this.#diskShort, pids: scarce.includes("pids") };
    this.manager.pressure = this.#lingering.update(now, system.clock.monotonicMs());
    const imageDiskFull = images.bytes || images.inodes;
    if (this.imageDiskFull !== imageDiskFull || this.podsMemoryShort !== podsMemoryShort) {
      this.imageDiskFull = imageDiskFull;
      this.podsMemoryShort = podsMemoryShort;
      this.changed.publish();
    }
    return scarce;
  }

  /** With memory reserved, pods can reach the limit of their cgroup while the device still has room. */
  async #isPodsMemoryShort(): Promise<boolean> {
    const { evictionHard, systemReserved, kubeReserved } = this.context.settings;
    const own = evictionHard["allocatableMemory.available"];
    if (!own && systemReserved.memoryBytes + kubeReserved.memoryBytes === 0) return false;
    const { allotment } = this.context;
    // A share is one of the device's memory, as in the Node's allocatable.
    const keptFree = thresholdAmount(own ?? evictionHard["memory.available"], allotment.capacity.memoryBytes);
    return keptFree > 0 && isShort(await allotment.podsMemory(), { kind: "amount", amount: keptFree });
  }

  async #collectImages(signal: AbortSignal): Promise<void> {
    const { runtime, system, settings } = this.context;
    this.#imageFolder ??= (await runtime.call("ImageFsInfo", {}, signal)).filesystems[0]?.mountpoint;
    const usedPercent = async (): Promise<number> => {
      this.#imageDisk = (await system.machine.usage(this.#imageFolder ?? settings.rootDir)).disk;
      await this.#measure();
      const { available = 1, total = 1 } = this.#imageDisk?.bytes ?? {};
      return 100 - (100 * available) / total;
    };
    const high =
      (await usedPercent()) >= settings.imageGCHighThresholdPercent && settings.imageGCHighThresholdPercent < 100;
    if (!high && !this.#diskShort) return;
    const enough = async (): Promise<boolean> =>
      ((await usedPercent()) <= settings.imageGCLowThresholdPercent || !high) && !this.#diskShort;
    await this.#images.collect(this.#diskShort, enough, signal);
  }

  /** The images of a pod whose entry or manifest cannot be read are unknown, and are kept only by its containers. */
  #wantedPods(): Pod[] {
    const running = [...this.manager.workers.values()]
      .filter(({ state }) => !state.ending)
      .map(({ state }) => state.pod);
    const bound = [...(this.context.apiPods.pods?.values() ?? [])].filter(({ status }) => !isTerminal(status));
    return [...running, ...bound, ...(this.statics.pods?.values() ?? [])];
  }

  /** Removes the folders and checkpoint entries of pods that nothing knows of any more. */
  async #sweep(): Promise<void> {
    const { host, settings, checkpoint, apiPods, monitor } = this.context;
    const isLeftOver = (uid: string): boolean =>
      this.manager.knowsAll &&
      !this.manager.workers.has(uid) &&
      !apiPods.pods?.has(uid) &&
      !monitor.tenants().some((tenant) => tenant.uid === uid) &&
      ![...(this.statics.pods?.values() ?? [])].some(({ metadata }) => metadata.uid === uid);
    for (const uid of checkpoint.damaged) if (isLeftOver(uid)) await checkpoint.remove(uid);
    for (const uid of await host.list(podsFolder(settings))) {
      if (!isLeftOver(uid)) continue;
      // Only the logs of a pod that had a folder here are ours to remove.
      const logs = (await host.list(settings.podLogsDir)).filter((name) => name.endsWith(`_${uid}`));
      for (const name of logs) await host.remove(join(settings.podLogsDir, name));
      if (isLeftOver(uid)) await host.remove(join(podsFolder(settings), uid));
    }
  }

  async #tolerating<T>(what: string, work: Promise<T>, signal: AbortSignal): Promise<T | undefined> {
    try {
      return await work;
    } catch (error) {
      signal.throwIfAborted();
      this.context.log.warn(`cannot ${what}`, { cause: messageOf(error) });
      return undefined;
    }
  }
}
