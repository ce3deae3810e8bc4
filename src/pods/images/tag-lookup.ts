import type { RequestOf } from "../../cri/runtime.ts";
import { scoped, sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Containerd } from "./containerd.ts";
import type { PullLeases } from "./leases.ts";
import { DISK_FULL } from "./pull-attempt.ts";
import { PullMonitor } from "./pull-monitor.ts";

interface LookupParts {
  clock: Clock;
  containerd: Containerd;
  leases: PullLeases;
}

const POLL_MS = 50;

function unlessFull(error: unknown): void {
  if (!DISK_FULL.test(messageOf(error))) throw error;
}

/**
 * The layers that an image's name stands for in its registry now, or none if that cannot be told. Only containerd knows
 * the mirrors and their certificates, so a pull is begun under a lease of its own, and ended once it has the manifest.
 * The `known` layers are locked meanwhile, so that a name which has not moved costs no more than that.
 */
export async function lookUpLayers(
  { clock, containerd, leases }: LookupParts,
  reference: string,
  known: string[],
  request: RequestOf<"PullImage">,
  signal: AbortSignal,
): Promise<string[]> {
  const name = `${reference}-lookup`;
  try {
    // An agent that was killed may have left an older manifest there.
    await leases.release(name, signal);
    const lease = (await leases.take(name, signal)) ?? "";
    const monitor = new PullMonitor(containerd, lease, clock);
    const untilManifest = async (scope: AbortSignal): Promise<void> => {
      while (monitor.layers.length === 0 && !monitor.hasStalled) {
        await sleep(clock, POLL_MS, scope);
        await monitor.readStored(scope);
      }
    };
    await scoped(signal, async (locked) => {
      // One that cannot be locked is being written for another image.
      await Promise.allSettled(known.map((digest) => containerd.lockLayer(digest, lease, locked)));
      await scoped(locked, (scope) => Promise.race([containerd.pull(request, lease, scope), untilManifest(scope)]));
    }).catch(unlessFull);
    await monitor.readStored(signal);
    if (!Bun.deepEquals(monitor.layers, known)) await leases.shareBlobs(name, reference, signal);
    return monitor.layers;
  } catch (error) {
    unlessFull(error);
    return [];
  } finally {
    // What it has unpacked is gone before the next try measures the disk.
    await leases.release(name, signal, true);
  }
}
