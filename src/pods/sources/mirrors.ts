/** Keeps a mirror in the API server for each static pod, so that it can be seen and its resources are counted. */

import type { Api } from "../../kube/api.ts";
import type { Node } from "../../kube/objects.ts";
import { path } from "../../kube/paths.ts";
import type { Reachability } from "../../kube/reachability.ts";
import { hasStatus } from "../../kube/status-error.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import type { Topic } from "../../system/async.ts";
import { Wakeup } from "../../system/async.ts";
import type { Random } from "../../system/backoff.ts";
import { Backoff, TokenBucket } from "../../system/backoff.ts";
import { BoundedMap } from "../../system/bounded-map.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { formatTime } from "../../values/time.ts";
import { deletePod, failedAlone, isRefusal } from "../pod-api.ts";
import type { Pod } from "../spec/pod.ts";
import { CONFIG_MIRROR, fullName } from "../spec/traits.ts";
import type { ApiPods } from "./api-pods.ts";
import type { StaticPods } from "./static-pods.ts";

interface MirrorParts {
  clock: Clock;
  random: Random;
  problems: ProblemBoard;
  api: Api;
  reachability: Reachability;
  view: NodeView;
  apiPods: ApiPods;
  statics: StaticPods;
  nowMs(): number;
}

interface Write {
  /** Such as "create the mirror of the static pod default/web". */
  action: string;
  /** What it is paced by: the version of the static pod that it is for, or else the mirror's name. */
  subject: string;
  send(): Promise<unknown>;
}

/** Long enough for the watch to show what a write did, so that it is not made twice. */
const ECHO_MS = 5000;
/** For one version of one static pod, whose mirror something else may keep deleting or replacing. */
const WRITES = { burst: 10, refillMs: 1_800_000 };
const MAX_SUBJECTS = 2000;

function mirrorOf({ metadata, spec }: Pod, node: Node, nowMs: number): unknown {
  const { name, namespace, labels, annotations, uid } = metadata;
  const owner = { apiVersion: "v1", kind: "Node", name: node.metadata.name, uid: node.metadata.uid, controller: true };
  return {
    metadata: {
      name,
      namespace,
      labels,
      annotations: { ...annotations, [CONFIG_MIRROR]: uid, "kubernetes.io/config.seen": formatTime(nowMs) },
      ownerReferences: [owner],
    },
    spec,
  };
}

export async function keepMirrors(
  parts: MirrorParts,
  running: { readonly changed: Topic; mayBeRunning(uid: string): boolean },
  signal: AbortSignal,
): Promise<never> {
  const { api, reachability, apiPods, statics, view, clock, random, problems } = parts;
  const wakeup = new Wakeup();
  const allowances = new BoundedMap<string, TokenBucket>(MAX_SUBJECTS);
  const tries = new Map<string, { atMs: number; backoff: Backoff }>();
  for (const topic of [apiPods.changed, reachability.changed, statics.changed, view.changed, running.changed])
    topic.subscribe(wakeup.ring);

  /** The writes that are due, by the UID of the mirror to delete or of the static pod to mirror. */
  function dueWrites(): Map<string, Write> {
    const due = new Map<string, Write>();
    const { node } = view;
    if (!node || !apiPods.pods || !statics.pods) return due;
    const wanted = new Map([...statics.pods.values()].map((pod) => [fullName(pod), pod]));
    for (const held of apiPods.pods.values()) {
      const { annotations, uid, deletionTimestamp, deletionGracePeriodSeconds } = held.metadata;
      const pod = wanted.get(fullName(held));
      wanted.delete(fullName(held));
      if (!annotations[CONFIG_MIRROR] || deletionGracePeriodSeconds === 0) continue;
      // Until its pod has stopped, the mirror is what tells the scheduler that its resources are taken.
      const outdated =
        annotations[CONFIG_MIRROR] !== pod?.metadata.uid && !running.mayBeRunning(annotations[CONFIG_MIRROR]);
      const action = `delete the mirror pod ${fullName(held)}`;
      const subject = pod?.metadata.uid ?? fullName(held);
      if (outdated || deletionTimestamp)
        due.set(uid, { action, subject, send: () => deletePod(api, held.metadata, signal) });
    }
    for (const pod of wanted.values()) {
      const pods = path`/api/v1/namespaces/${pod.metadata.namespace}/pods`;
      due.set(pod.metadata.uid, {
        action: `create the mirror of the static pod ${fullName(pod)}`,
        subject: pod.metadata.uid,
        send: () => api.write({ method: "POST", path: pods, body: mirrorOf(pod, node, parts.nowMs()) }, signal),
      });
    }
    return due;
  }

  for (;;) {
    const due = reachability.isReachable ? dueWrites() : new Map<string, Write>();
    for (const uid of tries.keys()) {
      if (due.has(uid)) continue;
      tries.delete(uid);
      problems.report(`mirror ${uid}`, undefined);
    }
    for (const [uid, { action, subject, send }] of due) {
      const attempt = tries.get(uid) ?? { atMs: 0, backoff: new Backoff(random, 2 * ECHO_MS, 900_000) };
      tries.set(uid, attempt);
      if (attempt.atMs > clock.monotonicMs()) continue;
      const allowance = allowances.get(subject) ?? new TokenBucket(WRITES.burst, WRITES.refillMs);
      allowances.set(subject, allowance);
      const waitMs = Math.ceil(allowance.waitMs(clock.monotonicMs()));
      if (waitMs > 0) {
        const message = `limpet waits to ${action}, as something else keeps undoing that`;
        problems.report(`mirror ${uid}`, problem("pod-status-contested", message));
        attempt.atMs = clock.monotonicMs() + waitMs;
        continue;
      }
      try {
        await send();
        allowance.take(clock.monotonicMs());
      } catch (error) {
        signal.throwIfAborted();
        // Another writer came first, which is a round of the same fight.
        if (hasStatus(error, 409)) allowance.take(clock.monotonicMs());
        // The first refusal may only mean that the API server's authorizer has yet to learn of the Node.
        else if ((isRefusal(error) || failedAlone(api, error)) && attempt.backoff.failures > 0)
          problems.report(`mirror ${uid}`, problem("mirror-pod-refused", `cannot ${action}: ${messageOf(error)}`));
      }
      attempt.atMs = clock.monotonicMs() + attempt.backoff.nextMs();
    }
    const nextMs = Math.min(...[...tries.values()].map(({ atMs }) => atMs - clock.monotonicMs()));
    await wakeup.wait(clock, nextMs, signal);
  }
}
