/** ConfigMaps and Secrets in protobuf, which has no base64 and no escapes, and begins with its length. */
import { BinaryReader } from "@bufbuild/protobuf/wire";
import { bytes, message, repeated, string } from "../../cri/codec.ts";
import { MAX_REPLY_BYTES } from "../../kube/api.ts";
import { MAGIC, unwrap } from "../../kube/protobuf.ts";
import type { Content } from "../spec/environment.ts";
import type { Reference } from "../spec/traits.ts";

export const PROTOBUF = "application/vnd.kubernetes.protobuf";

const Metadata = message({ uid: [5, string], version: [6, string] });
const Entries = repeated(message({ key: [1, string], value: [2, bytes] }));
const ConfigMap = message({ metadata: [1, Metadata], data: [2, Entries], binaryData: [3, Entries] });
const Secret = message({ metadata: [1, Metadata], data: [2, Entries], type: [3, string] });
const List = message({ metadata: [1, message({ version: [2, string] })], items: [2, repeated(bytes)] });
const WatchEvent = message({ type: [1, string], object: [2, message({ raw: [1, bytes] })] });

const view = (data: Uint8Array): Buffer => Buffer.from(data.buffer, data.byteOffset, data.length);

function objectIn(envelope: Uint8Array): Buffer {
  const object = unwrap(view(envelope));
  if (!object) throw new Error("it is not protobuf");
  return object;
}

function contentOf(kind: Reference["kind"], object: Uint8Array): Content {
  const record = (entries: { key: string; value: Uint8Array }[], encoding: "utf8" | "base64"): Record<string, string> =>
    Object.fromEntries(entries.map(({ key, value }) => [key, view(value).toString(encoding)]));
  if (kind === "Secret") {
    const { metadata, data, type } = Secret.decode(object);
    return {
      text: {},
      binary: record(data, "base64"),
      version: metadata.version,
      ...(type && { type }),
      ...(metadata.uid && { uid: metadata.uid }),
    };
  }
  const { metadata, data, binaryData } = ConfigMap.decode(object);
  return { text: record(data, "utf8"), binary: record(binaryData, "base64"), version: metadata.version };
}

/** A list of at most one object. The content is null if it is empty. */
export function decodeList(kind: Reference["kind"], reply: Buffer): { content: Content | null; version: string } {
  const { metadata, items } = List.decode(objectIn(reply));
  if (!metadata.version) throw new Error("it has no version");
  return { content: items[0] ? contentOf(kind, items[0]) : null, version: metadata.version };
}

export function decodeEvent(kind: Reference["kind"], frame: Buffer): Content {
  const { type, object } = WatchEvent.decode(frame);
  if (type !== "ADDED" && type !== "MODIFIED") throw new Error("it is not the object");
  return contentOf(kind, objectIn(object.raw));
}

/** Splits a watch into its events, each of which begins with its length. */
export async function* frames(body: AsyncIterable<Uint8Array>): AsyncGenerator<Buffer> {
  let chunks: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of body) {
    chunks.push(chunk);
    size += chunk.length;
    while (size >= 4) {
      const end = 4 + Buffer.concat(chunks.slice(0, 4), 4).readUInt32BE();
      if (end > MAX_REPLY_BYTES) return;
      if (size < end) break;
      const whole = Buffer.concat(chunks);
      [chunks, size] = [[whole.subarray(end)], size - end];
      yield whole.subarray(4, end);
    }
  }
}

/** Going by a reply's beginning: the object's size, and the size that the whole reply will have on the wire. */
export async function expectedSize(
  beginning: Buffer,
  isGzipped: boolean,
): Promise<{ plainBytes: number; wireBytes: number }> {
  const { gunzipSync, constants } = await import("node:zlib");
  const options = { finishFlush: constants.Z_SYNC_FLUSH, maxOutputLength: MAX_REPLY_BYTES };
  const plain = isGzipped ? gunzipSync(beginning, options) : beginning;
  const reader = new BinaryReader(plain.subarray(MAGIC.length));
  // The envelope has the object's type, and then the object.
  reader.skip(reader.tag()[1]);
  reader.tag();
  const plainBytes = reader.uint32();
  return { plainBytes, wireBytes: (plainBytes * beginning.length) / plain.length };
}
