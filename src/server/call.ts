import type { Exchange } from "../http/front-end.ts";
import { HttpError } from "../http/http-error.ts";
import type { ContainerView, PodLookup, PodView } from "../pods/lookup.ts";
import { quote } from "../values/invalid.ts";

/** A request whose caller is authenticated and authorized. */
export interface Call extends Exchange {
  /** The path's first part, which decides the permission that it needs. */
  resource: string;
  user: string;
}

export interface CallEnv {
  Bindings: Exchange;
  Variables: { call: Call };
}

/** The names in a path. */
export type Target = Partial<Record<"namespace" | "pod" | "uid" | "container", string>>;

/** Names from a URL are only ever compared with those of the pods. Every path and id comes from the pod that is found. */
export function findPod(pods: PodLookup, { namespace = "", pod: name = "", uid }: Target): PodView {
  const pod = pods.find(namespace, name);
  if (pod?.namespace === namespace && pod.name === name && (uid === undefined || uid === pod.uid)) return pod;
  throw new HttpError(404, `pod ${quote(name)} does not exist on this node`);
}

export function findContainer(pod: PodView, name = ""): ContainerView {
  const container = pod.containers.find((each) => each.name === name);
  if (container) return container;
  throw new HttpError(404, `container ${quote(name)} not found in pod ${quote(pod.name)}`);
}

/** A switch in a query, as Kubernetes reads it: on unless it is absent, 0 or false. */
export function isOn(query: URLSearchParams, name: string): boolean {
  return !/^(0|false)$/i.test(query.get(name) ?? "0");
}
