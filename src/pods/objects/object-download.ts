/**
 * Downloads one ConfigMap or Secret, in protobuf, which has no base64 and no escapes and begins with its length.
 * A list is gzipped, but the API server cuts it after a minute. A watch is not gzipped, and may take any time.
 */
import { BinaryReader } from "@bufbuild/protobuf/wire";
import { bytes, message, repeated, string } from "../../cri/codec.ts";
import { type Api, MAX_REPLY_BYTES, readDecoded } from "../../kube/api.ts";
import { LONG_REPLY_MS } from "../../kube/informer.ts";
import { FROM_START } from "../../kube/list-watch.ts";
import { ProblemError } from "../../problems/problem.ts";
import type { Clock } from "../../system/clock.ts";
import type { Response } from "../../transport/channel.ts";
import { lastBurstBytes, REPLY_LIMIT_MS } from "../../transport/receive-window.ts";
import type { Content } from "../spec/environment.ts";
import type { Reference } from "../spec/traits.ts";
import type { LongDownloads, LongList } from "./long-downloads.ts";

export interface ObjectId extends Pick<Reference, "kind" | "name"> {
  /** The path of its collection. */
  collection: string;
}

const PROTOBUF = "application/vnd.kubernetes.protobuf";
const MAGIC = "k8s\0";
const Entries = repeated(message({ key: [1, string], value: [2, bytes] }));
const Stored = message({
  metadata: [1, message({ version: [6, string] })],
  data: [2, Entries],
  binaryData: [3, Entries],
});
const SecretStored = message({ metadata: [1, message({ version: [6, string] })], data: [2, Entries] });
const List = message({ metadata: [1, message({ version: [2, string] })], items: [2, repeated(bytes)] });
const Envelope = message({ raw: [2, bytes] });
const WatchEvent = message({ type: [1, string], object: [2, message({ raw: [1, bytes] })] });

/** A list's pace is measured from when it has got going, and judged once, so that little is lost by giving it up. */
const PACE = { fromMs: 3000, untilMs: 8000 };
/** A list is long if this much of it is left when it has got going. */
const LONG_BYTES = 32 << 10;
/** The rest is framing and heartbeats. */
const PAYLOAD_SHARE = 0.93;

/** The list would be cut before its end, or was. */
export class TooSlowForList extends Error {}
/** The list will take long, and so does another download. Side by side, one might be cut. */
export class NotItsTurn extends Error {}

const view = (data: Uint8Array): Buffer => Buffer.from(data.buffer, data.byteOffset, data.length);

function unwrap(data: Uint8Array): Uint8Array {
  if (view(data).toString("latin1", 0, MAGIC.length) !== MAGIC) throw new Error("it is not protobuf");
  return Envelope.decode(data.subarray(MAGIC.length)).raw;
}

function contentOf({ kind }: ObjectId, object: Uint8Array): Content {
  const record = (entries: { key: string; value: Uint8Array }[], encoding: "utf8" | "base64"): Record<string, string> =>
    Object.fromEntries(entries.map(({ key, value }) => [key, view(value).toString(encoding)]));
  if (kind === "Secret") {
    const { metadata, data } = SecretStored.decode(object);
    return { text: {}, binary: record(data, "base64"), version: metadata.version };
  }
  const { metadata, data, binaryData } = Stored.decode(object);
  return { text: record(data, "utf8"), binary: record(binaryData, "base64"), version: metadata.version };
}

/** The cause is left out, since it may quote a Secret. */
function readable<T>({ collection, name }: ObjectId, decode: () => T): T {
  try {
    return decode();
  } catch {
    throw new ProblemError("server-error", `GET ${collection}/${name}: cannot read the API server's reply`);
  }
}

/** The size that a whole reply will have on the wire, going by its beginning. */
async function expectedBytes(beginning: Buffer, isGzipped: boolean): Promise<number> {
  const { gunzipSync, constants } = await import("node:zlib");
  const options = { finishFlush: constants.Z_SYNC_FLUSH, maxOutputLength: MAX_REPLY_BYTES };
  const plain = isGzipped ? gunzipSync(beginning, options) : beginning;
  const reader = new BinaryReader(plain.subarray(MAGIC.length));
  // The envelope has the object's type, and then the object.
  reader.skip(reader.tag()[1]);
  reader.tag();
  return (reader.uint32() * beginning.length) / plain.length;
}

async function* ifInTime(
  response: Response,
  clock: Clock,
  askedMs: number,
  claimTurn: (list: LongList, linkBytesPerMs: number) => boolean,
): AsyncGenerator<Uint8Array> {
  const begunMs = clock.monotonicMs();
  const linkBytesBefore = response.link?.().receivedBytes ?? 0;
  let chunks: Uint8Array[] | undefined = [];
  let size = 0;
  let mark: { atMs: number; size: number; linkBytes: number; list: LongList } | undefined;
  const isGzipped = response.header("content-encoding") === "gzip";
  const leftBytes = async (soFar: Uint8Array[]): Promise<number> =>
    (await expectedBytes(Buffer.concat(soFar), isGzipped).catch(() => 0)) - size;
  for await (const chunk of response.body) {
    const nowMs = clock.monotonicMs();
    chunks?.push(chunk);
    size += chunk.length;
    const { receivedBytes: linkBytes = 0, transfers = 1 } = response.link?.() ?? {};
    if (chunks && mark && nowMs - mark.atMs >= PACE.untilMs - PACE.fromMs) {
      // A pod's other calls slow the list at first. Unless another download goes on, it will have the link to itself.
      const alone = transfers === 1 ? PAYLOAD_SHARE * (linkBytes - mark.linkBytes) : 0;
      const bytesPerMs = Math.max(size - mark.size, alone) / (nowMs - mark.atMs);
      const stillInTime = bytesPerMs * (mark.list.cutMs - nowMs) + lastBurstBytes(bytesPerMs);
      if (!mark.list.hasTime && (await leftBytes(chunks)) > stillInTime) throw new TooSlowForList();
      chunks = undefined;
    }
    if (chunks && !mark && nowMs - begunMs >= PACE.fromMs) {
      const wholeBytes = size + (await leftBytes(chunks));
      const list = { leftBytes: (): number => wholeBytes - size, cutMs: askedMs + REPLY_LIMIT_MS, hasTime: false };
      const linkBytesPerMs = (linkBytes - linkBytesBefore) / (nowMs - begunMs);
      if (list.leftBytes() > LONG_BYTES && !claimTurn(list, linkBytesPerMs)) throw new NotItsTurn();
      mark = { atMs: nowMs, size, linkBytes, list };
    }
    yield chunk;
  }
}

/** A consistent read. The content is null if there is no such object. */
export async function downloadByList(
  api: Api,
  clock: Clock,
  id: ObjectId,
  long: LongDownloads,
  signal: AbortSignal,
): Promise<{ content: Content | null; listVersion: string }> {
  const query = { fieldSelector: `metadata.name=${id.name}` };
  const askedMs = clock.monotonicMs();
  let hasBegun = false;
  const read = (response: Response): Promise<Buffer> => {
    hasBegun = true;
    const body = ifInTime(response, clock, askedMs, (list, bytesPerMs) => long.claim(id, list, bytesPerMs));
    return readDecoded({ ...response, body });
  };
  const reply = await api
    .transfer({ method: "GET", path: id.collection, query, accept: PROTOBUF }, read, signal)
    .catch((error: unknown) => {
      throw hasBegun && !(error instanceof NotItsTurn) && clock.monotonicMs() - askedMs >= LONG_REPLY_MS
        ? new TooSlowForList()
        : error;
    });
  return readable(id, () => {
    const { metadata, items } = List.decode(unwrap(reply));
    if (!metadata.version) throw new Error("it has no version");
    return { content: items[0] ? contentOf(id, items[0]) : null, listVersion: metadata.version };
  });
}

/** Takes the first event of a watch. It comes from the server's cache, and never if there is no such object. */
export async function downloadByWatch(api: Api, id: ObjectId, signal: AbortSignal): Promise<Content> {
  const query = { watch: "1", fieldSelector: `metadata.name=${id.name}`, resourceVersion: FROM_START };
  async function firstFrame({ body }: Response): Promise<Buffer> {
    const chunks: Uint8Array[] = [];
    let size = 0;
    let end = Number.POSITIVE_INFINITY;
    for await (const chunk of body) {
      chunks.push(chunk);
      size += chunk.length;
      if (size >= 4) end = 4 + Buffer.concat(chunks.slice(0, 4), 4).readUInt32BE();
      if (size >= end || size > MAX_REPLY_BYTES) break;
    }
    return Buffer.concat(chunks).subarray(4, end);
  }
  const frame = await api.transfer({ method: "GET", path: id.collection, query, accept: PROTOBUF }, firstFrame, signal);
  return readable(id, () => {
    const { type, object } = WatchEvent.decode(frame);
    if (type !== "ADDED") throw new Error("it is not the object");
    return contentOf(id, unwrap(object.raw));
  });
}
