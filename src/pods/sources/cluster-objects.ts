/** What pods need from the API server, read as rarely as it can be and shared between them. */
import * as v from "valibot";
import { path } from "../../kube/paths.ts";
import { reflect } from "../../kube/reflector.ts";
import { Topic } from "../../system/async.ts";
import type { Cancel } from "../../system/clock.ts";
import type { Outside } from "../context.ts";
import type { PodId } from "../pod-api.ts";
import { type Content, type Service, serviceVariables } from "../spec/environment.ts";
import { int, list, Strings, text } from "../spec/fields.ts";
import type { Reference } from "../spec/traits.ts";

const ObjectSchema = v.object({
  metadata: v.object({ resourceVersion: v.string() }),
  data: v.nullish(Strings, {}),
  binaryData: v.nullish(Strings, {}),
});
const ServiceSchema = v.object({
  metadata: v.object({ name: v.string() }),
  spec: v.object({ clusterIP: text, ports: list(v.object({ name: text, port: v.number(), protocol: v.string() })) }),
});
const ServiceList = v.object({ items: v.nullish(v.array(ServiceSchema), []) });
const TokenReply = v.object({ spec: v.object({ expirationSeconds: int }), status: v.object({ token: v.string() }) });

/** The API server allows a connection about 100 streams. Objects past this many are read again now and then. */
const MAX_WATCHES = 64;
/** How long an answer may be shared. */
const SHARED_MS = 5000;

interface Watch {
  /** Undefined until it is first listed. Null if it does not exist. */
  content: Content | null | undefined;
  listeners: Set<() => void>;
  settled: Topic;
  failure: unknown;
  stop: AbortController;
}

export interface TokenRequest {
  serviceAccount: string;
  audience: string | undefined;
  expirationSeconds: number;
}

function collection(namespace: string, { kind }: Reference): string {
  return path`/api/v1/namespaces/${namespace}/${kind === "Secret" ? "secrets" : "configmaps"}`;
}

function contentOf({ kind }: Reference, object: v.InferOutput<typeof ObjectSchema> | undefined): Content | null {
  if (!object) return null;
  return kind === "Secret" ? { text: {}, binary: object.data } : { text: object.data, binary: object.binaryData };
}

export class ClusterObjects {
  readonly #watches = new Map<string, Watch>();
  readonly #answers = new Map<string, { askedAtMs: number; answer: Promise<unknown> }>();

  constructor(
    private readonly outside: Outside,
    private readonly stopping: AbortSignal,
  ) {}

  /** Calls `listener` when the object changes. Undefined if there is no watch to spare. */
  follow(namespace: string, reference: Reference, listener: () => void): Cancel | undefined {
    const key = `${collection(namespace, reference)}/${reference.name}`;
    if (!this.#watches.has(key) && this.#watches.size >= MAX_WATCHES) return undefined;
    const watch = this.#watches.get(key) ?? this.#startWatch(namespace, reference);
    this.#watches.set(key, watch);
    watch.listeners.add(listener);
    return (): void => {
      watch.listeners.delete(listener);
      if (watch.listeners.size > 0) return;
      watch.stop.abort("unused");
      this.#watches.delete(key);
    };
  }

  /** Null if the object does not exist. The answer is no older than `sinceMs`, or comes from a watch. */
  async read(namespace: string, reference: Reference, sinceMs: number, signal: AbortSignal): Promise<Content | null> {
    const { api, system } = this.outside;
    const objects = collection(namespace, reference);
    const watch = this.#watches.get(`${objects}/${reference.name}`);
    if (watch && watch.content === undefined && !watch.failure) await watch.settled.next(system.clock, 30_000, signal);
    if (watch?.content !== undefined) return watch.content;
    const target = objects + path`/${reference.name}`;
    return contentOf(
      reference,
      await this.#shared(target, sinceMs, () => api.find(target, ObjectSchema, this.stopping)),
    );
  }

  /** Read when a container starts, since a watch on Services would cost data all day. */
  async serviceVariables(namespace: string, links: boolean, sinceMs: number): Promise<Record<string, string>> {
    const listed = async (within: string, fieldSelector?: string): Promise<Service[]> => {
      const call = {
        method: "GET",
        path: path`/api/v1/namespaces/${within}/services`,
        query: { fieldSelector },
      } as const;
      const { items } = await this.#shared(`${call.path}?${fieldSelector}`, sinceMs, () =>
        this.outside.api.call(call, ServiceList, this.stopping),
      );
      return items.flatMap(({ metadata: { name }, spec: { clusterIP: clusterIp, ports = [] } }) =>
        clusterIp && clusterIp !== "None" ? [{ name, clusterIp, ports }] : [],
      );
    };
    const [master, own] = await Promise.all([
      links && namespace === "default" ? [] : listed("default", "metadata.name=kubernetes"),
      links ? listed(namespace) : [],
    ]);
    return serviceVariables([...master.filter(({ name }) => !own.some((each) => each.name === name)), ...own]);
  }

  async runtimeHandler(className: string, signal: AbortSignal): Promise<string> {
    const target = path`/apis/node.k8s.io/v1/runtimeclasses/${className}`;
    const found = await this.outside.api.find(target, v.object({ handler: v.string() }), signal);
    if (!found) throw new Error(`RuntimeClass "${className}" not found`);
    return found.handler;
  }

  async token(pod: PodId, request: TokenRequest, signal: AbortSignal): Promise<{ token: string; lifeMs: number }> {
    const { serviceAccount, audience, expirationSeconds } = request;
    const boundObjectRef = { apiVersion: "v1", kind: "Pod", name: pod.name, uid: pod.uid };
    const body = { spec: { audiences: audience ? [audience] : undefined, expirationSeconds, boundObjectRef } };
    const target = path`/api/v1/namespaces/${pod.namespace}/serviceaccounts/${serviceAccount}/token`;
    const { spec, status } = await this.outside.api.call({ method: "POST", path: target, body }, TokenReply, signal);
    return { token: status.token, lifeMs: 1000 * (spec.expirationSeconds ?? expirationSeconds) };
  }

  /** Pods that start together ask once. A key always stands for the same type of answer. */
  #shared<T>(key: string, sinceMs: number, ask: () => Promise<T>): Promise<T> {
    const { clock } = this.outside.system;
    const held = this.#answers.get(key);
    if (held && held.askedAtMs >= sinceMs) return held.answer as Promise<T>;
    const entry = { askedAtMs: clock.monotonicMs(), answer: ask() };
    const forget = (): void => void (this.#answers.get(key) === entry && this.#answers.delete(key));
    this.#answers.set(key, entry);
    entry.answer.then((answer) => (answer ? clock.after(SHARED_MS, forget) : forget()), forget);
    return entry.answer;
  }

  #startWatch(namespace: string, reference: Reference): Watch {
    const { api, system } = this.outside;
    const stop = new AbortController();
    const watch: Watch = { content: undefined, listeners: new Set(), settled: new Topic(), failure: undefined, stop };
    const take = (object: v.InferOutput<typeof ObjectSchema> | undefined): void => {
      const content = contentOf(reference, object);
      if (Bun.deepEquals(content, watch.content)) return;
      // Those who wait for the first list get it from `read`, and need not be told twice.
      const awaited = watch.content === undefined && !watch.failure;
      watch.content = content;
      watch.settled.publish();
      if (!awaited) for (const listener of watch.listeners) listener();
    };
    const reflection = {
      path: collection(namespace, reference),
      fieldSelector: `metadata.name=${reference.name}`,
      schema: ObjectSchema,
      notOlderThan: "",
      quiet: true,
      onList: (items: v.InferOutput<typeof ObjectSchema>[]): void => take(items[0]),
      onEvent: (type: string, object: v.InferOutput<typeof ObjectSchema>): void =>
        take(type === "DELETED" ? undefined : object),
      onHealth(error: unknown): void {
        watch.failure = error;
        watch.settled.publish();
      },
    };
    // It ends only by being stopped.
    reflect(api, system, reflection, stop.signal).catch(() => {});
    return watch;
  }
}
