import type { Api } from "../kube/api.ts";
import { NodeSchema } from "../kube/objects.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { IDLE_MS, sleep, type Topic, Wakeup } from "../system/async.ts";
import { TokenBucket } from "../system/backoff.ts";
import type { Clock } from "../system/clock.ts";
import { type NodeView, nodePath } from "./node-view.ts";

export interface LabelSource {
  /** `null` is a label that the Node must not have. */
  labels(): Record<string, string | null>;
  changed: Topic;
}

/** Keeps on the Node the labels by which limpet tells an administrator of its own state. */
export async function keepOwnLabels(
  sources: LabelSource[],
  { api, view, clock, problems }: { api: Api; view: NodeView; clock: Clock; problems: ProblemBoard },
  signal: AbortSignal,
): Promise<never> {
  const wakeup = new Wakeup();
  for (const { changed } of [view, ...sources]) changed.subscribe(wakeup.ring);
  // Somebody else may keep changing them back, or a policy may refuse each try.
  const writes = new TokenBucket(10, 300_000);
  for (;;) {
    const held = view.node?.metadata.labels;
    const wanted = sources.flatMap((source) => Object.entries(source.labels()));
    const changes = held ? wanted.filter(([key, value]) => (held[key] ?? null) !== value) : [];
    if (changes.length === 0) {
      problems.report("own labels", undefined);
      await wakeup.wait(clock, IDLE_MS, signal);
    } else if (writes.take(clock.monotonicMs())) {
      const body = { metadata: { labels: Object.fromEntries(changes) } };
      try {
        view.observe(
          await api.call({ method: "PATCH", path: nodePath(view.name), patch: "merge", body }, NodeSchema, signal),
        );
      } catch (error) {
        const found = api.ownProblem(error);
        problems.report("own labels", found && { ...found, severity: "warning" });
        await sleep(clock, 15_000, signal);
      }
    } else await sleep(clock, writes.waitMs(clock.monotonicMs()), signal);
  }
}
