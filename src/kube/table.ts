/** Asks what exists, and at which version, without the objects themselves: even their metadata can be large. */
import * as v from "valibot";
import type { Api, Call } from "./api.ts";
import type { Query } from "./paths.ts";

export const Table = v.object({
  metadata: v.object({ resourceVersion: v.string() }),
  rows: v.nullish(v.array(v.object({ cells: v.tuple([v.string()]) })), []),
});

/** About what the two reads cost that tell whether an object has changed. */
export const TABLE_CHECK_BYTES = 4096;

/** Makes a read, list or watch give rows, as kubectl's do. Each reply or event has only a version and names. */
export function asTable(path: string, query: Query = {}): Call {
  const accept = "application/json;as=Table;g=meta.k8s.io;v=v1";
  return { method: "GET", path, query: { ...query, includeObject: "None" }, accept };
}

/** A consistent read. The version is the object's if `path` names one, and the list's if it names a collection. */
export async function readTable(
  api: Api,
  path: string,
  fieldSelector: string | undefined,
  signal: AbortSignal,
): Promise<{ version: string; names: string[] }> {
  const { metadata, rows } = await api.call(asTable(path, { fieldSelector }), Table, signal);
  return { version: metadata.resourceVersion, names: rows.map(({ cells: [name] }) => name) };
}
