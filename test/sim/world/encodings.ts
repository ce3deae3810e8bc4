/** The forms in which the API server gives objects: JSON, a table of names, and protobuf for ConfigMaps and Secrets. */
import { bytes, message, repeated, string } from "../../../src/cri/codec.ts";
import type { Request } from "../../../src/transport/channel.ts";
import type { Json } from "../../support/api.ts";

export interface Encoding {
  reply(objectOrList: Json): Json;
  event(type: string, object: Json): string | Buffer;
}

const line = (type: string, object: Json): string => `${JSON.stringify({ type, object })}\n`;

const json: Encoding = { reply: (body) => body, event: line };

const table: Encoding = {
  reply: ({ metadata, items = [{ metadata }] }) => ({
    metadata: { resourceVersion: metadata.resourceVersion },
    rows: items.map((item: Json) => ({ cells: [item.metadata.name ?? ""], object: null })),
  }),
  event: (type, object) => line(type, type === "ERROR" ? object : table.reply(object)),
};

const Entries = repeated(message({ key: [1, string], value: [2, bytes] }));
const Stored = message({
  metadata: [1, message({ resourceVersion: [6, string] })],
  data: [2, Entries],
  binaryData: [3, Entries],
});
const List = message({ metadata: [1, message({ resourceVersion: [2, string] })], items: [2, repeated(bytes)] });
const Envelope = message({ type: [1, message({ apiVersion: [1, string] })], raw: [2, bytes] });
const WatchEvent = message({ type: [1, string], object: [2, message({ raw: [1, bytes] })] });

function protobuf(dataIs: "utf8" | "base64"): Encoding {
  const entries = (record: Record<string, string> = {}, encoding: BufferEncoding = "base64") =>
    Object.entries(record).map(([key, value]) => ({ key, value: Buffer.from(value, encoding) }));
  const stored = ({ metadata, data, binaryData }: Json): Uint8Array =>
    Stored.encode({ metadata, data: entries(data, dataIs), binaryData: entries(binaryData) });
  const wrap = (raw: Uint8Array): Buffer =>
    Buffer.concat([Buffer.from("k8s\0"), Envelope.encode({ type: { apiVersion: "v1" }, raw })]);
  return {
    reply: ({ metadata, items }) => wrap(List.encode({ metadata, items: items.map(stored) })),
    event(type, object): Buffer {
      const frame = Buffer.concat([
        Buffer.alloc(4),
        WatchEvent.encode({ type, object: { raw: wrap(stored(object)) } }),
      ]);
      frame.writeUInt32BE(frame.length - 4);
      return frame;
    },
  };
}

export function encodingFor({ headers: { accept = "" } }: Request, path: string): Encoding {
  if (accept.includes("as=Table")) return table;
  if (accept !== "application/vnd.kubernetes.protobuf") return json;
  return protobuf(path.endsWith("/secrets") ? "base64" : "utf8");
}
