/** Whether another device is alive under the name that this one is about to take. */
import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import { LeaseSchema, NodeSchema } from "../kube/objects.ts";
import { leasePath } from "../kube/paths.ts";
import { isReady, nodePath } from "../node/node-view.ts";
import { INSTANCE_ANNOTATION, instanceId } from "../node/registration.ts";
import { sleep } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { formatDuration } from "../values/duration.ts";
import { orRefused } from "./cluster-dns.ts";

const POLL_MS = 1000;
const LONGEST_WATCH_MS = 60_000;

/** A re-imaged device finds its Node still Ready too. Only a Lease that moves shows that someone else has the name. */
export async function isNameInUse(
  api: Api,
  settings: Settings,
  { clock, machine, stdout }: System,
  nowMs: number,
  signal: AbortSignal,
): Promise<boolean> {
  const { nodeName } = settings;
  const node = await api.find(nodePath(nodeName), NodeSchema, signal).catch(orRefused);
  if (!node || node.metadata.annotations[INSTANCE_ANNOTATION] === instanceId(settings, await machine.facts()))
    return false;
  const readLease = async (): Promise<{ renewTime?: string | null; leaseDurationSeconds?: number }> =>
    (await api.find(leasePath(nodeName), LeaseSchema, signal).catch(orRefused))?.spec ?? {};
  const { renewTime, leaseDurationSeconds = 40 } = await readLease();
  const durationMs = leaseDurationSeconds * 1000;
  // The Lease has the other device's date, which may be wrong, so the cluster's own verdict counts too.
  if (!renewTime || !(isReady(node) || nowMs - Date.parse(renewTime) < durationMs)) return false;
  const watchMs = Math.min(durationMs / 2, LONGEST_WATCH_MS);
  stdout(`The Node ${nodeName} exists. Waiting up to ${formatDuration(watchMs)} to see whether it is alive.\n`);
  for (const endMs = clock.monotonicMs() + watchMs; clock.monotonicMs() < endMs; ) {
    await sleep(clock, POLL_MS, signal);
    if ((await readLease()).renewTime !== renewTime) return true;
  }
  return false;
}
