/**
 * The two things limpet reads from a protobuf reply: a resourceVersion, and a Status.
 * The library behind cri/codec.ts would cost a node without a runtime 0.15 MiB of private memory for these few fields.
 */
import { isRecord, parseJson } from "../values/json.ts";
import type { Status } from "./status-error.ts";

type Message = Map<number, Buffer | number>;

export const MAGIC = "k8s\0";

/** The varint and length-delimited fields of one message, up to the first that is malformed. */
function fields(bytes: Buffer | number | undefined): Message {
  const message: Message = new Map();
  if (!Buffer.isBuffer(bytes)) return message;
  let at = 0;
  const varint = (): number => {
    let value = 0;
    for (let scale = 1, size = 0; at < bytes.length && size < 10; scale *= 128, size++) {
      const byte = bytes[at++] ?? 0;
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
    return Number.NaN;
  };
  while (at < bytes.length) {
    const tag = varint();
    const value = varint();
    if (tag % 8 === 0 && value >= 0) message.set(tag >>> 3, value);
    else if (tag % 8 === 2 && at + value <= bytes.length) {
      message.set(tag >>> 3, bytes.subarray(at, at + value));
      at += value;
    } else break;
  }
  return message;
}

/** The object inside Kubernetes's envelope: the magic, then a runtime.Unknown whose field 2 is the object. */
export function unwrap(bytes: Buffer): Buffer | undefined {
  const object = bytes.toString("latin1", 0, 4) === MAGIC ? fields(bytes.subarray(4)).get(2) : undefined;
  return Buffer.isBuffer(object) ? object : undefined;
}

/** The resourceVersion in the reply to `Api.write`, whether that came as protobuf or as JSON. */
export function resourceVersionOf(reply: Buffer): string | undefined {
  const object = unwrap(reply);
  if (object) return fields(fields(object).get(1)).get(6)?.toString();
  try {
    const json = parseJson(reply.toString());
    const version = isRecord(json) && isRecord(json.metadata) ? json.metadata.resourceVersion : undefined;
    return typeof version === "string" ? version : undefined;
  } catch {
    return undefined;
  }
}

export function decodeProtobufStatus(bytes: Buffer): Status | undefined {
  const object = unwrap(bytes);
  const status = object && fields(object);
  return (
    status && { message: status.get(3)?.toString(), reason: status.get(4)?.toString(), code: Number(status.get(6)) }
  );
}
