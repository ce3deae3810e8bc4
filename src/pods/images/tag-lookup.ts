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

/** Less than it takes a layer to get under way. */
const POLL_MS = 50;

/**
 * The layers that an image's name stands for in its registry now, or none if that cannot be told. Only containerd knows
 * the mirrors and their certificates, so a pull is begun under a lease of its own, and ended once it has the manifest.
 */
export async function lookUpLayers(
  { clock, containerd, leases }: LookupParts,
  reference: string,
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
    await scoped(signal, (scope) => Promise.race([containerd.pull(request, lease, scope), untilManifest(scope)]));
    await monitor.readStored(signal);
    return monitor.layers;
  } catch (error) {
    if (!DISK_FULL.test(messageOf(error))) throw error;
    return [];
  } finally {
    await leases.release(name, signal);
  }
}
