/** A JSON client for the API server, independent of limpet's own. */
import { until } from "./wait.ts";

// biome-ignore lint/suspicious/noExplicitAny: tests reach freely into whatever the API server returns.
export type Json = any;

export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export const nodePath = (name: string): string => `/api/v1/nodes/${name}`;
export const LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
export const leasePath = (name: string): string => `${LEASES}/${name}`;
export const CSRS = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

const PATCH_TYPES = {
  merge: "application/merge-patch+json",
  strategic: "application/strategic-merge-patch+json",
  json: "application/json-patch+json",
};

/** Paths are the API's own, such as "/api/v1/namespaces/default/pods". Failures throw an ApiError. */
export class Api {
  constructor(
    private readonly server: string,
    private readonly ca: string,
    private readonly token: string,
  ) {}

  private async send(
    method: string,
    path: string,
    body?: Json,
    type = "application/json",
    signal?: AbortSignal,
  ): Promise<Response> {
    const response = await fetch(this.server + path, {
      method,
      headers: { authorization: `Bearer ${this.token}`, "content-type": type },
      body: body === undefined ? undefined : JSON.stringify(body),
      tls: { ca: this.ca },
      signal: signal ?? AbortSignal.timeout(30_000),
    });
    if (response.ok) return response;
    throw new ApiError(response.status, `${method} ${path}: ${response.status} ${await response.text()}`);
  }

  async text(path: string): Promise<string> {
    return (await this.send("GET", path)).text();
  }

  async get(path: string): Promise<Json> {
    return (await this.send("GET", path)).json();
  }

  /** Like `get`, but undefined if there is no such object. */
  find(path: string): Promise<Json> {
    return this.get(path).catch(ignoreNotFound);
  }

  async list(path: string): Promise<Json[]> {
    return (await this.get(path)).items;
  }

  async create(collection: string, object: Json): Promise<Json> {
    return (await this.send("POST", collection, object)).json();
  }

  async replace(path: string, object: Json): Promise<Json> {
    return (await this.send("PUT", path, object)).json();
  }

  async patch(path: string, patch: Json, type: keyof typeof PATCH_TYPES = "merge"): Promise<Json> {
    return (await this.send("PATCH", path, patch, PATCH_TYPES[type])).json();
  }

  /** Succeeds if the object is already gone. */
  delete(path: string, options?: Json): Promise<Json> {
    return this.send("DELETE", path, options).then((response) => response.json(), ignoreNotFound);
  }

  /** The events of one watch request. `path` is a collection, with or without a query. */
  async *watch(path: string, signal: AbortSignal): AsyncGenerator<{ type: string; object: Json }> {
    const response = await this.send(
      "GET",
      `${path}${path.includes("?") ? "&" : "?"}watch=1`,
      undefined,
      undefined,
      signal,
    );
    let partial = "";
    for await (const text of response.body?.pipeThrough(new TextDecoderStream()) ?? []) {
      const lines = (partial + text).split("\n");
      partial = lines.pop() ?? "";
      for (const line of lines) yield JSON.parse(line);
    }
  }

  async isReady(node: string): Promise<boolean> {
    return condition(await this.find(nodePath(node)), "Ready")?.status === "True";
  }

  /** Waits until the Node is Ready and has a Lease, and returns it. */
  async untilReady(node: string, explain?: () => string | Promise<string>): Promise<Json> {
    const ready = async (): Promise<Json> => (await this.isReady(node)) && this.find(leasePath(node));
    await until(`the Node ${node} to be Ready, with a Lease`, ready, { explain });
    return this.get(nodePath(node));
  }

  /** The Events about the object of that name, in any namespace. */
  events(name: string): Promise<Json[]> {
    return this.list(`/api/v1/events?fieldSelector=involvedObject.name=${name}`);
  }
}

/** One of a Node's or a Pod's conditions. */
export function condition(object: Json, type: string): Json {
  return object?.status?.conditions?.find((each: Json) => each.type === type);
}

function ignoreNotFound(error: unknown): undefined {
  if (error instanceof ApiError && error.status === 404) return undefined;
  throw error;
}
