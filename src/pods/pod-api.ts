/** The calls on pods that a node makes whether or not it has a runtime. */
import type { Api } from "../kube/api.ts";
import type { EventSubject } from "../kube/events.ts";
import { path } from "../kube/paths.ts";
import { hasStatus, isNotFound } from "../kube/status-error.ts";

export interface PodId {
  namespace: string;
  name: string;
  uid: string;
}

export function podPath({ namespace, name }: PodId): string {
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

/** The UID makes it fail on another pod of the same name. */
export function patchStatus(api: Api, pod: PodId, status: unknown, signal: AbortSignal): Promise<Buffer> {
  const body = { metadata: { uid: pod.uid }, status };
  return api.write({ method: "PATCH", path: `${podPath(pod)}/status`, patch: "strategic-merge", body }, signal);
}

/** Removes the object at once. It succeeds if that pod is gone already. */
export async function deletePod(api: Api, pod: PodId, signal: AbortSignal): Promise<void> {
  const body = { gracePeriodSeconds: 0, preconditions: { uid: pod.uid } };
  try {
    await api.write({ method: "DELETE", path: podPath(pod), body }, signal);
  } catch (error) {
    if (!isNotFound(error) && !hasStatus(error, 409)) throw error;
  }
}
