/** The outside of each stored file: a format number, and a checksum of the JSON inside. */

import { createHash } from "node:crypto";
import * as v from "valibot";
import { parseJson } from "../../values/json.ts";

/** Format 1 has the same envelope. migrate.ts reads what differs inside. */
const FORMAT = 2;
export const MAX_SEALED_BYTES = 32 << 20;
const Envelope = v.object({ format: v.number(), sha256: v.string(), record: v.unknown() });

function digest(json: string): string {
  return createHash("sha256").update(json).digest("hex");
}

export function seal(record: unknown): string {
  const json = JSON.stringify(record);
  if (Buffer.byteLength(json) > MAX_SEALED_BYTES - 1024) throw new Error(`it is over ${MAX_SEALED_BYTES >> 20} MiB`);
  return `{"format":${FORMAT},"sha256":"${digest(json)}","record":${json}}\n`;
}

/** Throws unless the text is whole. An error never repeats the text, which may hold a Secret. */
export function unseal<T>(stored: string, schema: v.GenericSchema<unknown, T>): T {
  const envelope = v.safeParse(Envelope, parseJson(stored));
  if (!envelope.success) throw new Error("it is not a checkpoint entry");
  const { format, sha256, record } = envelope.output;
  if (format !== 1 && format !== FORMAT)
    throw new Error(`it has format ${format}, and this limpet reads up to ${FORMAT}`);
  if (digest(JSON.stringify(record ?? null)) !== sha256) throw new Error("its checksum does not match");
  const parsed = v.safeParse(schema, record);
  if (!parsed.success) throw new Error(`${v.getDotPath(parsed.issues[0])} is not valid`);
  return parsed.output;
}
