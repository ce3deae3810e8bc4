/** What etcd and the watch cache do: versioned objects of any kind, and their recent history. */
import { Topic } from "../../../src/system/async.ts";
import { isRecord } from "../../../src/values/json.ts";
import type { Json } from "../../support/api.ts";

export interface Change {
  type: "ADDED" | "MODIFIED" | "DELETED";
  path: string;
  object: Json;
}

/** The lists that a strategic merge patch merges, and by which key. Any other list is replaced. */
const MERGE_KEYS: Record<string, string> = { conditions: "type", addresses: "type", podIPs: "ip", hostIPs: "ip" };
const HISTORY = 200;

export function patched(old: Json, patch: Json, strategic: boolean, field = ""): Json {
  const key = strategic ? MERGE_KEYS[field] : undefined;
  if (key && Array.isArray(patch)) {
    const items = patch.filter((item) => !item.$patch);
    const replaces = patch.some((item) => item.$patch === "replace");
    if (replaces || !Array.isArray(old)) return items.map((item) => patched({}, item, true));
    const twin = (list: Json[], item: Json): Json => list.find((each) => each[key] === item[key]);
    const kept = old
      .filter((item) => twin(patch, item)?.$patch !== "delete")
      .map((item) => patched(item, twin(items, item) ?? {}, true));
    return [...kept, ...items.filter((item) => !twin(old, item)).map((item) => patched({}, item, true))];
  }
  if (!isRecord(patch)) return patch;
  const result = isRecord(old) ? { ...old } : {};
  for (const [name, value] of Object.entries(patch)) {
    if (value === null) delete result[name];
    else result[name] = patched(result[name], value, strategic, name);
  }
  return result;
}

/** Stored objects are never changed in place. Paths are the API's own. */
export class Objects {
  readonly changed = new Topic<Change>();
  readonly byPath = new Map<string, Json>();
  version = 100;
  /** A watch can start from this version, or a later one. */
  oldestVersion = 0;
  #history: Change[] = [];

  get(path: string): Json {
    return this.byPath.get(path);
  }

  under(collection: string): Json[] {
    return [...this.byPath].filter(([path]) => path.startsWith(`${collection}/`)).map(([, object]) => object);
  }

  /** A write that changes nothing keeps its version. */
  put(path: string, object: Json): Json {
    const old = this.get(path);
    if (Bun.deepEquals(old, object)) return old;
    const uid = old?.metadata.uid ?? `uid-${this.version}`;
    return this.#commit(old ? "MODIFIED" : "ADDED", path, { ...object, metadata: { ...object.metadata, uid } });
  }

  patch(path: string, patch: Json): Json {
    return this.get(path) && this.put(path, patched(this.get(path), patch, true));
  }

  delete(path: string): Json {
    return this.get(path) && this.#commit("DELETED", path, this.get(path));
  }

  since(version: number): Change[] {
    return this.#history.filter(({ object }) => Number(object.metadata.resourceVersion) > version);
  }

  /** Forgets the history, as a restarted API server does. */
  compact(): void {
    this.#history = [];
    this.oldestVersion = ++this.version;
  }

  /** Returns what puts every object and the version back to how they are now, as a restore of etcd does. */
  snapshot(): () => void {
    const [byPath, version] = [new Map(this.byPath), this.version];
    return (): void => {
      this.byPath.clear();
      for (const [path, object] of byPath) this.byPath.set(path, object);
      this.version = version;
      this.compact();
    };
  }

  #commit(type: Change["type"], path: string, content: Json): Json {
    const object = { ...content, metadata: { ...content.metadata, resourceVersion: String(++this.version) } };
    if (type === "DELETED") this.byPath.delete(path);
    else this.byPath.set(path, object);
    // Each kind has a history of its own, and nobody watches Leases.
    if (!path.includes("/leases/")) this.#history.push({ type, path, object });
    if (this.#history.length > HISTORY)
      this.oldestVersion = Number(this.#history.shift()?.object.metadata.resourceVersion);
    this.changed.publish({ type, path, object });
    return object;
  }
}
