/** What a node without a runtime does with a pod that is bound to it anyway. */

import * as v from "valibot";
import type { Api } from "../kube/api.ts";
import type { EventSink } from "../kube/events.ts";
import { Informer } from "../kube/informer.ts";
import { MetadataSchema } from "../kube/objects.ts";
import type { NodeView } from "../node/node-view.ts";
import { IDLE_MS, Wakeup } from "../system/async.ts";
import { Backoff } from "../system/backoff.ts";
import { messageOf } from "../system/errors.ts";
import type { Log } from "../system/log.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";
import { Rejections } from "./admission/rejections.ts";
import { deletePod, isTerminal, patchStatus, podsOn } from "./pod-api.ts";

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
  api: Api;
  system: Pick<System, "clock" | "random">;
  log: Log;
  events: EventSink;
  view: NodeView;
  nodeName: string;
  nowMs(): number;
}

const WHY = {
  reason: "NoContainerRuntime",
  message: "this node runs no pods: limpet has no containerRuntimeEndpoint (--container-runtime-endpoint)",
};

/** Rejects each such pod, and finishes its deletion so that a drain never hangs. */
export async function refusePods(parts: Parts, signal: AbortSignal): Promise<never> {
  const { api, system, log, view } = parts;
  const { clock } = system;
  const pods = new Map<string, BoundPod>();
  const rejections = new Rejections(parts.events);
  /** Decided once, so that a retry is not paced as a new rejection. */
  const verdicts = new Map<string, object>();
  const wakeup = new Wakeup();

  function forget(uid: string): void {
    pods.delete(uid);
    verdicts.delete(uid);
    rejections.forget(uid);
  }

  function note(pod: BoundPod): void {
    pods.set(pod.metadata.uid, pod);
    wakeup.ring();
  }

  /** Says how long until the pod needs another look. */
  async function settle({ metadata, status }: BoundPod): Promise<number> {
    if (!isTerminal(status)) {
      if (!verdicts.has(metadata.uid)) {
        const waitMs = metadata.deletionTimestamp ? 0 : rejections.waitMs(metadata, WHY, clock.monotonicMs());
        if (waitMs > 0) return waitMs;
        const verdict = rejections.reject(metadata, WHY, clock.monotonicMs());
        verdicts.set(metadata.uid, { ...verdict, startTime: formatTime(parts.nowMs()) });
      }
      await patchStatus(api, metadata, verdicts.get(metadata.uid), signal);
      status.phase = "Failed";
    }
    if (metadata.deletionTimestamp && metadata.deletionGracePeriodSeconds !== 0) {
      await deletePod(api, metadata, signal);
      metadata.deletionGracePeriodSeconds = 0;
    }
    return IDLE_MS;
  }

  async function work(): Promise<never> {
    const backoff = new Backoff(system.random, 1000, 300_000);
    for (;;) {
      let waitMs = IDLE_MS;
      let failed = false;
      for (const pod of [...pods.values()]) {
        try {
          waitMs = Math.min(waitMs, await settle(pod));
        } catch (error) {
          signal.throwIfAborted();
          log.debug("cannot refuse a pod yet", { pod: pod.metadata.name, cause: messageOf(error) });
          failed = true;
        }
      }
      if (!failed) backoff.reset();
      await wakeup.wait(clock, failed ? Math.min(waitMs, backoff.nextMs()) : waitMs, signal);
    }
  }

  while (!view.node) await view.changed.next(clock, IDLE_MS, signal);
  const reflection = {
    ...podsOn(parts.nodeName),
    schema: BoundPod,
    quiet: () => true,
    onList(items: BoundPod[]): void {
      for (const uid of pods.keys()) if (!items.some(({ metadata }) => metadata.uid === uid)) forget(uid);
      items.forEach(note);
    },
    onEvent: (type: string, pod: BoundPod): void => (type === "DELETED" ? forget(pod.metadata.uid) : note(pod)),
  };
  return Promise.race([new Informer(api, system, reflection).run(signal), work()]);
}
