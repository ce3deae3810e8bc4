/** Services, RuntimeClasses, claims and tokens, read as rarely as it can be and shared between pods. */

import * as v from "valibot";
import type { Api } from "../../kube/api.ts";
import { path } from "../../kube/paths.ts";
import type { Clock } from "../../system/clock.ts";
import { noteGarbage } from "../../system/garbage.ts";
import type { PodId } from "../pod-api.ts";
import { type Content, type Service, serviceVariables } from "../spec/environment.ts";
import { int, list, text } from "../spec/fields.ts";
import { SharedRead } from "./shared-read.ts";

const ServiceSchema = v.object({
  metadata: v.object({ name: v.string() }),
  spec: v.object({ clusterIP: text, ports: list(v.object({ name: text, port: v.number(), protocol: v.string() })) }),
});
const ServiceList = v.object({ items: v.nullish(v.array(ServiceSchema), []) });
const TokenReply = v.object({ spec: v.object({ expirationSeconds: int }), status: v.object({ token: v.string() }) });

/** How long an answer may be shared. */
const SHARED_MS = 5000;
/** Its JSON, as bytes, as text and parsed. */
const GARBAGE_PER_SERVICE = 4096;

export interface TokenRequest {
  serviceAccount: string;
  audience: string | undefined;
  expirationSeconds: number;
}

export class ClusterObjects {
  /** By namespace, and whether its own Services are wanted. */
  readonly #variables = new Map<string, SharedRead<Content>>();

  constructor(
    private readonly api: Api,
    private readonly clock: Clock,
    private readonly stopping: AbortSignal,
  ) {}

  /** Read when a container starts, since a watch on Services would cost data all day. */
  serviceVariables(namespace: string, links: boolean, sinceMs: number): Promise<Content> {
    const key = `${namespace} ${links}`;
    const read = async (): Promise<Content> => {
      try {
        return { text: serviceVariables(await this.#services(namespace, links)), binary: {} };
      } finally {
        this.clock.after(SHARED_MS, () => this.#variables.get(key)?.isIdle && this.#variables.delete(key));
      }
    };
    const shared = this.#variables.get(key) ?? new SharedRead(this.clock, read);
    this.#variables.set(key, shared);
    return shared.since(sinceMs);
  }

  async #services(namespace: string, links: boolean): Promise<Service[]> {
    const listed = async (within: string, fieldSelector?: string): Promise<Service[]> => {
      const call = {
        method: "GET",
        path: path`/api/v1/namespaces/${within}/services`,
        query: { fieldSelector },
      } as const;
      const { items } = await this.api.call(call, ServiceList, this.stopping);
      noteGarbage(GARBAGE_PER_SERVICE * items.length);
      return items.flatMap(({ metadata: { name }, spec: { clusterIP: clusterIp, ports = [] } }) =>
        clusterIp && clusterIp !== "None" ? [{ name, clusterIp, ports }] : [],
      );
    };
    const [master, own] = await Promise.all([
      links && namespace === "default" ? [] : listed("default", "metadata.name=kubernetes"),
      links ? listed(namespace) : [],
    ]);
    return [...master.filter(({ name }) => !own.some((each) => each.name === name)), ...own];
  }

  /** Undefined if there is no such object. */
  find<T>(target: string, schema: v.GenericSchema<unknown, T>, signal: AbortSignal): Promise<T | undefined> {
    return this.api.find(target, schema, signal);
  }

  async runtimeHandler(className: string, signal: AbortSignal): Promise<string> {
    const target = path`/apis/node.k8s.io/v1/runtimeclasses/${className}`;
    const found = await this.api.find(target, v.object({ handler: v.string() }), signal);
    if (!found) throw new Error(`RuntimeClass "${className}" not found`);
    return found.handler;
  }

  async token(pod: PodId, request: TokenRequest, signal: AbortSignal): Promise<{ token: string; lifeMs: number }> {
    const { serviceAccount, audience, expirationSeconds } = request;
    const boundObjectRef = { apiVersion: "v1", kind: "Pod", name: pod.name, uid: pod.uid };
    const body = { spec: { audiences: audience ? [audience] : undefined, expirationSeconds, boundObjectRef } };
    const target = path`/api/v1/namespaces/${pod.namespace}/serviceaccounts/${serviceAccount}/token`;
    const { spec, status } = await this.api.call({ method: "POST", path: target, body }, TokenReply, signal);
    return { token: status.token, lifeMs: 1000 * (spec.expirationSeconds ?? expirationSeconds) };
  }
}
