/** How full file systems are, and how much of one a folder takes. */
import * as fs from "node:fs/promises";
import { join } from "node:path";
import { Slots } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { FsCounts } from "../host/host.ts";

export interface Used {
  usedBytes: number;
  inodesUsed: number;
}

/** With the names of the kubelet's FsStats. */
export interface FsStats extends Used {
  availableBytes: number;
  capacityBytes: number;
  inodes: number;
  inodesFree: number;
}

/** A folder's size is kept this long, as the kubelet keeps a volume's. */
const KEPT_MS = 60_000;

export async function fsStats(
  path: string,
  ask: (path: string) => Promise<FsCounts | undefined> = fs.statfs,
): Promise<FsStats | undefined> {
  const found = await ask(path).catch(() => undefined);
  if (!found) return undefined;
  const { bsize, blocks, bfree, bavail, files, ffree } = found;
  return {
    availableBytes: bavail * bsize,
    capacityBytes: blocks * bsize,
    usedBytes: (blocks - bfree) * bsize,
    inodesFree: ffree,
    inodes: files,
    inodesUsed: files - ffree,
  };
}

/** As du does, it follows no link, enters no other file system, and counts a file with several names once. */
async function walk(top: string): Promise<Used | undefined> {
  const first = await fs.lstat(top).catch(() => undefined);
  if (!first) return undefined;
  const used = { usedBytes: 512 * first.blocks, inodesUsed: 1 };
  const linked = new Set<number>();
  for (let folders = [top], folder = folders.pop(); folder; folder = folders.pop()) {
    try {
      for await (const { name } of await fs.opendir(folder)) {
        const found = await fs.lstat(join(folder, name)).catch(() => undefined);
        if (found?.dev !== first.dev || linked.has(found.ino)) continue;
        if (found.isDirectory()) folders.push(join(folder, name));
        else if (found.nlink > 1) linked.add(found.ino);
        used.usedBytes += 512 * found.blocks;
        used.inodesUsed++;
      }
    } catch {
      // The pod has removed it meanwhile, or has made its path too long to name.
    }
  }
  return used;
}

interface Measurement {
  /** The last one that finished. */
  used: Used | undefined;
  done: Promise<void>;
  /** Infinite while it is under way. */
  dueAtMs: number;
}

/** Measures folders when asked, a few at a time, and none more than once a minute. */
export class FolderSizes {
  readonly #byPath = new Map<string, Measurement>();
  readonly #slots = new Slots(4);

  constructor(private readonly clock: Clock) {}

  /** Forgets all other folders. One that takes longer than `patienceMs` has its last size, or none. */
  async measure(paths: string[], patienceMs: number): Promise<Map<string, Used | undefined>> {
    const wanted = new Set(paths);
    for (const path of this.#byPath.keys()) if (!wanted.has(path)) this.#byPath.delete(path);
    const measurements = new Map(paths.map((path) => [path, this.#measurementOf(path)]));
    const late = Promise.withResolvers<void>();
    const cancel = this.clock.after(patienceMs, late.resolve);
    await Promise.race([Promise.all([...measurements.values()].map(({ done }) => done)), late.promise]);
    cancel();
    return new Map([...measurements].map(([path, { used }]) => [path, used]));
  }

  #measurementOf(path: string): Measurement {
    const last = this.#byPath.get(path);
    if (last && this.clock.monotonicMs() < last.dueAtMs) return last;
    const measure = async (): Promise<void> => {
      // It outlasts the request, so that the next one has the answer.
      const endTurn = await this.#slots.take(new AbortController().signal);
      next.used = await walk(path).finally(endTurn);
      next.dueAtMs = this.clock.monotonicMs() + (next.used ? KEPT_MS : 0);
    };
    const next: Measurement = { used: last?.used, dueAtMs: Infinity, done: measure() };
    this.#byPath.set(path, next);
    return next;
  }
}
