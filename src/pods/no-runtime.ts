/** What a node without a runtime does with a pod that is bound to it anyway. */

import { join } from "node:path";
import * as v from "valibot";
import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import type { EventSink } from "../kube/events.ts";
import { Informer } from "../kube/informer.ts";
import { MetadataSchema } from "../kube/objects.ts";
import type { NodeView } from "../node/node-view.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import { IDLE_MS, sleep, Wakeup } from "../system/async.ts";
import { Backoff, TokenBucket } from "../system/backoff.ts";
import { orMissing } from "../system/disk.ts";
import { reasonOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";
import { Rejections } from "./admission/rejections.ts";
import { deletePod, isTerminal, LASTING_REFUSALS, patchStatus, podsOn, writeProblem } from "./pod-api.ts";

const BoundPod = v.object({
  metadata: v.object({
    ...MetadataSchema.entries,
    namespace: v.string(),
    generation: v.optional(v.number()),
    deletionGracePeriodSeconds: v.optional(v.number()),
  }),
  status: v.optional(v.object({ phase: v.optional(v.string()) }), {}),
});
type BoundPod = v.InferOutput<typeof BoundPod>;

interface Parts {
  settings: Pick<Settings, "nodeName" | "rootDir" | "declinesPods">;
  system: Pick<System, "clock" | "random" | "disk">;
  api: Api;
  problems: ProblemBoard;
  events: EventSink;
  view: NodeView;
  nowMs(): number;
}

const CHECK_STORED_MS = 60_000;
/** For each pod, whatever keeps undoing them. */
const WRITES = { burst: 5, refillMs: 1_800_000 };

const WHY = {
  reason: "NoContainerRuntime",
  message: "this node runs no pods: limpet has no containerRuntimeEndpoint (--container-runtime-endpoint)",
};

/** Reports the problem if pods are stored. Their containers may be running, and a setting that has gone ends none of them. */
export async function checkStoredPods({ settings, system, problems }: Parts): Promise<boolean> {
  const folder = join(settings.rootDir, "checkpoint");
  const found = await orMissing(system.disk.list(folder)).then(
    (names = []) => names.some((name) => name.endsWith(".json")) && `pods are stored in ${folder}`,
    (error) => `pods may be stored in ${folder} (${reasonOf(error)})`,
  );
  const message = !settings.declinesPods && found && `${found}, but containerRuntimeEndpoint is not set`;
  problems.report("stored pods", message ? problem("runtime-not-set", message) : undefined);
  return Boolean(message);
}

/** What is kept for one pod until it has gone. */
interface Refusal {
  pod: BoundPod;
  /** Decided once, so that a retry is not paced as a new rejection. */
  status?: object;
  writes: TokenBucket;
  backoff: Backoff;
  retryAtMs: number;
}

/** Rejects each such pod, and finishes its deletion so that a drain never hangs. */
export async function refusePods(parts: Parts, signal: AbortSignal): Promise<never> {
  const { api, system, problems, view } = parts;
  const { clock } = system;
  const refusals = new Map<string, Refusal>();
  const rejections = new Rejections(parts.events);
  const wakeup = new Wakeup();

  function forget(uid: string): void {
    refusals.delete(uid);
    rejections.forget(uid);
    problems.report(`pod status ${uid}`, undefined);
  }

  function note(pod: BoundPod): void {
    const writes = new TokenBucket(WRITES.burst, WRITES.refillMs);
    const first = { pod, writes, backoff: new Backoff(system.random, 1000, 300_000), retryAtMs: 0 };
    refusals.set(pod.metadata.uid, Object.assign(refusals.get(pod.metadata.uid) ?? first, { pod }));
    wakeup.ring();
  }

  /** Says how long until the pod is next due. */
  async function settle(refusal: Refusal): Promise<number> {
    const { metadata, status } = refusal.pod;
    if (!isTerminal(status)) {
      const isNew = !refusal.status && !metadata.deletionTimestamp;
      const waitMs = isNew
        ? rejections.waitMs(metadata, WHY, clock.monotonicMs())
        : refusal.writes.waitMs(clock.monotonicMs());
      if (waitMs > 0) return waitMs;
      refusal.status ??= {
        ...rejections.reject(metadata, WHY, clock.monotonicMs()),
        startTime: formatTime(parts.nowMs()),
      };
      await patchStatus(api, metadata, refusal.status, signal);
      refusal.writes.take(clock.monotonicMs());
      status.phase = "Failed";
    }
    if (metadata.deletionTimestamp && metadata.deletionGracePeriodSeconds !== 0) {
      await deletePod(api, metadata, signal);
      metadata.deletionGracePeriodSeconds = 0;
    }
    return IDLE_MS;
  }

  async function attempt(uid: string, refusal: Refusal): Promise<number> {
    if (refusal.retryAtMs > clock.monotonicMs()) return refusal.retryAtMs - clock.monotonicMs();
    try {
      const waitMs = await settle(refusal);
      refusal.backoff.reset();
      problems.report(`pod status ${uid}`, undefined);
      return waitMs;
    } catch (error) {
      signal.throwIfAborted();
      const found = writeProblem(api, refusal.pod.metadata, error);
      if (found && refusal.backoff.failures >= LASTING_REFUSALS && refusals.has(uid))
        problems.report(`pod status ${uid}`, found);
      const waitMs = refusal.backoff.nextMs();
      refusal.retryAtMs = clock.monotonicMs() + waitMs;
      return waitMs;
    }
  }

  async function work(): Promise<never> {
    for (;;) {
      let waitMs = IDLE_MS;
      for (const [uid, refusal] of [...refusals]) waitMs = Math.min(waitMs, await attempt(uid, refusal));
      await wakeup.wait(clock, Math.ceil(waitMs), signal);
    }
  }

  while (await checkStoredPods(parts)) await sleep(clock, CHECK_STORED_MS, signal);
  while (!view.node) await view.changed.next(clock, IDLE_MS, signal);
  const informer = new Informer(api, system, {
    ...podsOn(parts.settings.nodeName),
    schema: BoundPod,
    quiet: () => true,
    onList(items: BoundPod[]): void {
      for (const uid of refusals.keys()) if (!items.some(({ metadata }) => metadata.uid === uid)) forget(uid);
      items.forEach(note);
    },
    onEvent: (type: string, pod: BoundPod): void => (type === "DELETED" ? forget(pod.metadata.uid) : note(pod)),
  });
  return Promise.race([informer.run(signal), work()]);
}
