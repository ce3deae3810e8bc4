/** A model of kube-apiserver. test/e2e/contract.test.ts holds it and the real one to the same behaviour. */
import { Topic } from "../../../src/system/async.ts";
import type { Cancel } from "../../../src/system/clock.ts";
import type { ConnectionConfig } from "../../../src/transport/access.ts";
import type { Request } from "../../../src/transport/channel.ts";
import { CSRS, type Json, LEASES } from "../../support/api.ts";
import type { Authority } from "./authority.ts";
import { type Encoding, encodingFor } from "./encodings.ts";
import { type Change, Objects, patched } from "./objects.ts";
import { MINUTE, SECOND, type Time } from "./time.ts";

/** Where a reply goes. */
export interface Sink {
  head(status: number, headers: Record<string, string>): void;
  data(data: string | Buffer): void;
  end(): void;
  /** Resets the connection. */
  cut(): void;
}

/** `cut` carries the request out, and resets the connection half-way through the reply. */
export type Fault =
  | { status: number; retryAfterSeconds?: number; fromBalancer?: boolean }
  | { json: Json }
  | { delayMs: number }
  | { trickleEveryMs: number }
  | "cut"
  | "empty";

export interface Arrival extends Request {
  atMs: number;
  user: string | undefined;
}

export const NODES = "/api/v1/nodes";
const ROUTE = /^(\/api\/v1|\/apis\/[^/]+\/[^/]+)(\/namespaces\/[^/]+)?\/([^/]+)(?:\/([^/]+))?(?:\/([^/]+))?$/;
const MICRO_TIME = /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$/;

type Reply = [status: number, body: Json];

export function refusal(code: number, message: string, details?: Json): Reply {
  return [code, { kind: "Status", status: "Failure", code, message, details }];
}

function selector(collection: string, query: URLSearchParams): (path: string, object: Json) => boolean {
  const terms = (query.get("fieldSelector")?.split(",") ?? []).map((term) => term.split("="));
  return (path, object) =>
    (path.startsWith(`${collection}/`) || path.replace(/\/namespaces\/[^/]+/, "").startsWith(`${collection}/`)) &&
    terms.every(([field = "", value]) => field.split(".").reduce((inner, key) => inner?.[key], object) === value);
}

export class ApiServer {
  version = "v1.34.3";
  readonly objects = new Objects();
  readonly arrived = new Topic<Arrival>();
  /** Published when the server stops, which resets every connection. */
  readonly stopped = new Topic();
  /** The first of these to return a fault decides what becomes of a request. */
  readonly #faults = new Set<(request: Arrival) => Fault | undefined | false>();
  /** Subresources that are not plain storage, such as `token`. */
  readonly subresources = new Map<string, (path: string, body: Json) => Reply>();
  up = true;

  constructor(
    private readonly time: Time,
    private readonly authority: Authority,
  ) {}

  inject(fault: (request: Arrival) => Fault | undefined | false): Cancel {
    this.#faults.add(fault);
    return (): void => void this.#faults.delete(fault);
  }

  /** Returns what starts it again. */
  stop(): Cancel {
    this.up = false;
    this.stopped.publish();
    return (): void => {
      this.up = true;
      this.objects.compact();
    };
  }

  /** Returns what to call if the client goes away. */
  serve(access: Pick<ConnectionConfig, "pair" | "headers">, request: Request, sink: Sink): Cancel {
    const grant = this.authority.grantOf(access);
    const user = grant && this.authority.accepts(grant) ? grant.user : undefined;
    const arrival = { ...request, atMs: this.time.elapsedMs, user };
    this.arrived.publish(arrival);
    const fault = [...this.#faults].map((each) => each(arrival)).find(Boolean) || undefined;
    const head = (status: number, more = {}): void =>
      sink.head(status, { date: new Date(this.time.dateMs).toUTCString(), ...more });
    const reply = ([status, body]: Reply, more = {}): Cancel => {
      const data = typeof body === "string" || Buffer.isBuffer(body) ? body : JSON.stringify(body);
      head(status, more);
      sink.data(fault === "cut" ? data.slice(0, data.length >> 1) : data);
      if (fault === "cut") sink.cut();
      else sink.end();
      return (): void => {};
    };
    const proceed = (): Cancel => {
      const [path = "", search] = request.path.split("?");
      const query = new URLSearchParams(search);
      if (path === "/livez") return reply([200, "ok"]);
      if (!user) return reply(refusal(401, "Unauthorized"));
      if (!this.#allows(user, request, path, query)) return reply(refusal(403, `${user} is forbidden`));
      if (path === "/version") return reply([200, { gitVersion: this.version }]);
      const encoding = encodingFor(request, path);
      if (!query.has("watch")) {
        const [status, body] = this.#call(user, request, path, query);
        return reply([status, status < 300 ? encoding.reply(body) : body]);
      }
      head(200);
      if (fault !== "cut") return this.#watch(path, query, encoding, sink);
      sink.data('{"type":"DELETED","object":{"metadata":');
      sink.cut();
      return (): void => {};
    };
    if (fault === "empty") return reply([200, ""]);
    if (typeof fault !== "object") return proceed();
    if ("json" in fault) return reply([200, `${JSON.stringify(fault.json)}\n`]);
    if ("trickleEveryMs" in fault) {
      head(200);
      return this.time.every(fault.trickleEveryMs, () => sink.data(" "));
    }
    if ("status" in fault) {
      const headers = fault.retryAfterSeconds ? { "retry-after": String(fault.retryAfterSeconds) } : {};
      return reply(fault.fromBalancer ? [fault.status, "<html>no</html>"] : refusal(fault.status, "injected"), headers);
    }
    let cancel = this.time.after(fault.delayMs, () => {
      cancel = proceed();
    });
    return (): void => cancel();
  }

  #allows(user: string, request: Request, path: string, query: URLSearchParams): boolean {
    if (user === "admin") return true;
    if (path.startsWith(CSRS)) return request.method === "GET" || request.method === "POST";
    if (path.endsWith("/selfsubjectreviews")) return true;
    if (!user.startsWith("system:node:")) return false;
    const collection = [NODES, LEASES].find((each) => path.startsWith(each));
    if (!collection) return true;
    if (collection === NODES && request.method === "DELETE") return false;
    const listed = collection === NODES ? query.get("fieldSelector")?.replace("metadata.name=", "") : undefined;
    const name =
      path.slice(collection.length).split("/")[1] ?? listed ?? JSON.parse(request.body ?? "{}").metadata?.name;
    return user === `system:node:${name}`;
  }

  #call(user: string, request: Request, path: string, query: URLSearchParams): Reply {
    const [, group, namespace = "", resource, name, subresource] = ROUTE.exec(path) ?? [];
    const collection = `${group}${namespace}/${resource}`;
    const body = JSON.parse(request.body ?? "{}");
    const special = this.subresources.get(subresource ?? "");
    if (special) return special(path, body);
    if (resource === "selfsubjectreviews") return [201, { status: { userInfo: { username: user } } }];
    if (collection === LEASES && body.spec?.renewTime && !MICRO_TIME.test(body.spec.renewTime)) {
      return refusal(request.method === "PATCH" ? 422 : 400, "cannot parse renewTime");
    }
    if (request.method === "GET" && !name) return this.#list(collection, query);
    const at = `${collection}/${name ?? body.metadata?.name}`;
    const old = this.objects.get(at);
    if (request.method === "POST") {
      if (old) return refusal(409, "already exists");
      return [
        201,
        this.objects.put(at, collection === CSRS ? { ...body, spec: { ...body.spec, username: user } } : body),
      ];
    }
    if (!old) return refusal(404, "not found");
    if (request.method === "GET") return [200, old];
    const expected = (request.method === "DELETE" ? body.preconditions : body.metadata) ?? {};
    if (["uid", "resourceVersion"].some((key) => expected[key] && expected[key] !== old.metadata[key])) {
      return refusal(409, "the object has been modified");
    }
    if (request.method === "DELETE") return [200, this.objects.delete(at)];
    const strategic = request.headers["content-type"]?.includes("strategic") ?? false;
    const next = request.method === "PUT" ? body : patched(old, body, strategic);
    const merged = subresource === "status" ? { ...old, status: next.status } : { ...next, status: old.status };
    return [200, this.objects.put(at, merged)];
  }

  #list(collection: string, query: URLSearchParams): Reply {
    const { version, byPath } = this.objects;
    if (Number(query.get("resourceVersion")) > version) {
      return refusal(504, "Too large resource version", { causes: [{ reason: "ResourceVersionTooLarge" }] });
    }
    const selects = selector(collection, query);
    const items = [...byPath].filter(([path, object]) => selects(path, object)).map(([, object]) => object);
    return [200, { metadata: { resourceVersion: String(version) }, items }];
  }

  #watch(collection: string, query: URLSearchParams, encoding: Encoding, sink: Sink): Cancel {
    const { objects, time } = this;
    const from = Number(query.get("resourceVersion"));
    const send = (type: string, object: Json): void => sink.data(encoding.event(type, object));
    if (from > 0 && from < objects.oldestVersion) {
      send("ERROR", refusal(410, "too old resource version")[1]);
      sink.end();
      return (): void => {};
    }
    const selects = selector(collection, query);
    const tell = ({ type, path, object }: Change): unknown =>
      Number(object.metadata.resourceVersion) > from && selects(path, object) && send(type, object);
    if (from > 0) objects.since(from).forEach(tell);
    else for (const [path, object] of objects.byPath) tell({ type: "ADDED", path, object });
    const bookmark = (): unknown =>
      query.has("allowWatchBookmarks") &&
      objects.version >= from &&
      send("BOOKMARK", { metadata: { resourceVersion: String(objects.version) } });
    const undo = [
      objects.changed.subscribe(tell),
      time.every(MINUTE, bookmark),
      time.after(Number(query.get("timeoutSeconds") ?? 1800) * SECOND, () => {
        stop();
        sink.end();
      }),
    ];
    function stop(): void {
      for (const step of undo) step();
    }
    return stop;
  }
}
