/** The calls on pods that a node makes whether or not it has a runtime. */
import type { Api, Call } from "../kube/api.ts";
import type { EventSubject } from "../kube/events.ts";
import { path } from "../kube/paths.ts";
import { resourceVersionOf } from "../kube/protobuf.ts";
import { isNotFound, StatusError } from "../kube/status-error.ts";
import { asTable, TABLE_CHECK_BYTES } from "../kube/table.ts";
import { type Problem, ProblemError, problem } from "../problems/problem.ts";
import { messageOf } from "../system/errors.ts";

export interface PodId {
  namespace: string;
  name: string;
  uid: string;
  annotations?: Record<string, string>;
}

function podPath({ namespace, name }: PodId): string {
  return path`/api/v1/namespaces/${namespace}/pods/${name}`;
}

/** An empty version asks for a consistent first list, so that a pod which is long gone is not started. */
export function podsOn(nodeName: string): { path: string; fieldSelector: string; notOlderThan: string } {
  return { path: "/api/v1/pods", fieldSelector: `spec.nodeName=${nodeName}`, notOlderThan: "" };
}

export function subjectOf({ namespace, name, uid }: PodId, fieldPath?: string): EventSubject {
  return { kind: "Pod", namespace, name, uid, fieldPath };
}

export function isTerminal(status: { phase?: string | undefined }): boolean {
  return status.phase === "Succeeded" || status.phase === "Failed";
}

/** This many refusals in a row are a problem. Fewer may only mean that the server's authorizer lags. */
export const LASTING_REFUSALS = 4;

/** The server answered, and said no. The troubles of a connection or a credential are the heartbeat's to report. */
export function isRefusal(error: unknown): error is StatusError {
  return error instanceof StatusError && error.status !== 401;
}

/** The call got no usable answer, though other calls do. So the heartbeat has nothing to report. */
export function failedAlone({ reachability }: Api, error: unknown): boolean {
  return reachability.isReachable && !(error instanceof StatusError);
}

/** What to show once a write to a pod has failed `LASTING_REFUSALS` times. */
export function writeProblem(api: Api, { namespace, name }: PodId, error: unknown): Problem | undefined {
  if (isRefusal(error)) return error.problem;
  if (!failedAlone(api, error)) return undefined;
  return problem(
    "pod-update-failing",
    `cannot report the status of the pod ${namespace}/${name}: ${messageOf(error)}`,
    "Check the cluster's admission webhooks, and any proxy on the way. limpet keeps trying.",
  );
}

/** Gives the pod's new version. A reply without one is not the API server's, and does not show that it was written. */
async function write(api: Api, pod: PodId, call: Call, signal: AbortSignal): Promise<string> {
  // The usual reply is the pod's metadata, with its annotations.
  const isBulky = JSON.stringify(pod.annotations ?? {}).length > TABLE_CHECK_BYTES;
  const version = resourceVersionOf(await api.write(isBulky ? { ...asTable(call.path), ...call } : call, signal));
  if (!version) throw new ProblemError("server-error", `${call.method} ${call.path}: the reply is not a pod`);
  return version;
}

/** Gives the pod's new version. It fails on another pod of the same name, and on one that is not at `resourceVersion`. */
export function patchStatus(
  api: Api,
  pod: PodId,
  status: unknown,
  signal: AbortSignal,
  resourceVersion?: string,
): Promise<string> {
  const body = { metadata: { uid: pod.uid, resourceVersion }, status };
  return write(api, pod, { method: "PATCH", path: `${podPath(pod)}/status`, patch: "strategic-merge", body }, signal);
}

/** Removes the object at once. It succeeds if there is none, and fails on another pod of the same name. */
export async function deletePod(api: Api, pod: PodId, signal: AbortSignal): Promise<string | undefined> {
  const body = { gracePeriodSeconds: 0, preconditions: { uid: pod.uid } };
  try {
    return await write(api, pod, { method: "DELETE", path: podPath(pod), body }, signal);
  } catch (error) {
    if (!isNotFound(error)) throw error;
    return undefined;
  }
}
