/** Describes protobuf messages as tables of field numbers, from which their TypeScript types follow. */
import { BinaryReader, BinaryWriter, WireType } from "@bufbuild/protobuf/wire";

/** `Out` is a decoded value, with every field present. `In` is one to encode, with any left out. */
export interface Codec<Out, In = Out> {
  readonly wire: WireType;
  /** What an absent field means. */
  zero(): Out;
  /** `held` is the value so far, to which a repeated field adds. */
  read(reader: BinaryReader, held: Out): Out;
  write(writer: BinaryWriter, field: number, value: In): void;
}

export interface Message<Out, In> extends Codec<Out, In> {
  encode(value: In): Uint8Array;
  /** Throws on bytes that are cut short or malformed. Fields that the table lacks are skipped. */
  decode(bytes: Uint8Array): Out;
}

export type Decoded<C> = C extends { zero(): infer Out } ? Out : never;
export type Encodable<C> = C extends { write(writer: BinaryWriter, field: number, value: infer In): void } ? In : never;

function scalar<T>(
  wire: WireType,
  zero: T,
  read: (reader: BinaryReader) => T,
  write: (writer: BinaryWriter, value: T) => unknown,
): Codec<T> {
  return { wire, zero: () => zero, read, write: (writer, field, value) => void write(writer.tag(field, wire), value) };
}

const { Varint, LengthDelimited } = WireType;

// biome-ignore format: one type a line reads as a table
export const { string, bytes, bool, int32, int64 } = {
  string: scalar<string>(LengthDelimited, "", (reader) => reader.string(), (writer, value) => writer.string(value)),
  bytes: scalar<Uint8Array>(LengthDelimited, new Uint8Array(), (reader) => reader.bytes(), (writer, value) => writer.bytes(value)),
  bool: scalar<boolean>(Varint, false, (reader) => reader.bool(), (writer, value) => writer.bool(value)),
  int32: scalar<number>(Varint, 0, (reader) => reader.int32(), (writer, value) => writer.int32(value)),
  /** Exact up to 2^53, which leaves a date in nanoseconds good to a microsecond. */
  int64: scalar<number>(Varint, 0, (reader) => Number(reader.int64()), (writer, value) => writer.int64(toInt64(value))),
};

function toInt64(value: number): bigint {
  return value >= 2 ** 63 ? 2n ** 63n - 1n : BigInt(Math.trunc(value));
}

/** Names in the order of their numbers. A number from a newer runtime reads as the last name. */
export function enumeration<const Names extends readonly [string, ...string[]]>(...names: Names): Codec<Names[number]> {
  return scalar<Names[number]>(
    Varint,
    names[0],
    (reader) => names[reader.int32()] ?? names.at(-1) ?? names[0],
    (writer, name) => writer.int32(names.indexOf(name)),
  );
}

/** Numbers are written unpacked, which every parser accepts. A reply has them as `packedInts`. */
export function repeated<Out, In>(item: Codec<Out, In>): Codec<Out[], readonly In[]> {
  return {
    wire: item.wire,
    zero: () => [],
    read(reader: BinaryReader, held: Out[]): Out[] {
      held.push(item.read(reader, item.zero()));
      return held;
    },
    write(writer: BinaryWriter, field: number, values: readonly In[]): void {
      for (const value of values) item.write(writer, field, value);
    },
  };
}

export const packedInts: Codec<number[]> = {
  wire: LengthDelimited,
  zero: () => [],
  read(reader: BinaryReader, held: number[]): number[] {
    for (const end = reader.uint32() + reader.pos; reader.pos < end; ) held.push(Number(reader.int64()));
    return held;
  },
  write(writer: BinaryWriter, field: number, values: number[]): void {
    writer.tag(field, LengthDelimited).fork();
    for (const value of values) writer.int64(toInt64(value));
    writer.join();
  },
};

/** A field whose absence means something other than its zero. */
export function optional<Out, In>(codec: Codec<Out, In>): Codec<Out | undefined, In> {
  return { wire: codec.wire, zero: () => undefined, read: (it) => codec.read(it, codec.zero()), write: codec.write };
}

type Table = Record<string, readonly [field: number, codec: Codec<unknown, never>]>;
type Out<T extends Table> = { [Name in keyof T]: Decoded<T[Name][1]> };
type In<T extends Table> = { [Name in keyof T]?: Encodable<T[Name][1]> | undefined };

export function message<const T extends Table>(table: T): Message<Out<T>, In<T>> {
  // The table's own type ties each name to its codec. Inside, all fields are treated alike.
  const fields = Object.entries(table) as [string, readonly [number, Codec<unknown, unknown>]][];
  const byNumber = new Map(fields.map(([name, [field, codec]]) => [field, { name, codec }]));

  function zero(): Record<string, unknown> {
    const value: Record<string, unknown> = {};
    for (const [name, [, codec]] of fields) value[name] = codec.zero();
    return value;
  }

  function readUntil(reader: BinaryReader, end: number, value: Record<string, unknown>): Out<T> {
    while (reader.pos < end) {
      const tag = reader.uint32();
      const wire: WireType = tag & 7;
      const known = byNumber.get(tag >>> 3);
      if (known?.codec.wire === wire) value[known.name] = known.codec.read(reader, value[known.name]);
      // Skipping a group recurses without bound, and CRI has none.
      else if (known || tag < 8 || wire === WireType.StartGroup) throw new Error(`field ${tag >>> 3} is malformed`);
      else reader.skip(wire);
    }
    if (reader.pos !== end) throw new Error("a field runs past the end of its message");
    return value as Out<T>;
  }

  function writeFields(writer: BinaryWriter, value: Record<string, unknown>): BinaryWriter {
    for (const [name, [field, codec]] of fields) if (value[name] !== undefined) codec.write(writer, field, value[name]);
    return writer;
  }

  return {
    wire: LengthDelimited,
    zero: () => zero() as Out<T>,
    read: (reader, held) => readUntil(reader, reader.uint32() + reader.pos, held),
    write: (writer, field, value) => void writeFields(writer.tag(field, LengthDelimited).fork(), value).join(),
    encode: (value) => writeFields(new BinaryWriter(), value).finish(),
    decode: (data) => readUntil(new BinaryReader(data), data.length, zero()),
  };
}

export const KeyValue = message({ key: [1, string], value: [2, string] });

export const stringMap: Codec<Record<string, string>> = {
  wire: LengthDelimited,
  zero: () => Object.create(null),
  read(reader: BinaryReader, held: Record<string, string>): Record<string, string> {
    const { key, value } = KeyValue.read(reader, KeyValue.zero());
    held[key] = value;
    return held;
  },
  write(writer: BinaryWriter, field: number, map: Record<string, string>): void {
    for (const [key, value] of Object.entries(map)) KeyValue.write(writer, field, { key, value });
  },
};

/** A message whose one field, number 1, stands for the whole, as CRI's Int64Value does. */
export function boxed<T>(codec: Codec<T>): Codec<T | undefined, T> {
  const box = message({ value: [1, codec] });
  return {
    wire: LengthDelimited,
    zero: () => undefined,
    read: (reader) => box.read(reader, box.zero()).value,
    write: (writer, field, value) => box.write(writer, field, { value }),
  };
}
