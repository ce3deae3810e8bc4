import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { seal, unseal } from "../../../../src/pods/checkpoint/envelope.ts";
import { EntrySchema } from "../../../../src/pods/checkpoint/migrate.ts";
import { newRecord, type PodRecord } from "../../../../src/pods/checkpoint/record.ts";
import { SEEDED } from "../../../support/fuzz.ts";
import { box, podOf } from "../examples.ts";

const decodeRecord = (stored) => unseal(stored, EntrySchema);
const text = fc.string({ unit: "binary" });
const strings = fc.dictionary(fc.oneof(text, fc.constantFrom("constructor", "__proto__", "7")), text, { maxKeys: 4 });
const records = fc.tuple(strings, strings, fc.array(text, { maxLength: 3 })).map(
  ([labels, data, args]): PodRecord => ({
    ...newRecord(podOf({ containers: [box("main", { args })] }, { labels })),
    tokens: { ...data, "v/token": "aHVudGVyMg==" },
    read: { "ConfigMap/c": true, "Secret/none": false },
  }),
);

test("an entry is read back as it was written", () => {
  const property = fc.property(records, (record) => {
    const read = decodeRecord(Buffer.from(seal(record)).toString());
    expect(JSON.stringify([read.pod, read.tokens, read.read])).toBe(
      JSON.stringify([record.pod, record.tokens, record.read]),
    );
  });
  fc.assert(property, SEEDED);
});

test("an entry that is cut or has a wrong bit is never taken for another, and its error shows none of it", () => {
  const property = fc.property(records, fc.nat(), fc.nat(8), (record, at, bit) => {
    const whole = Buffer.from(seal(record));
    const place = at % (whole.length - 1);
    const damaged =
      bit === 8 ? whole.subarray(0, place) : Buffer.from(whole).fill(whole[place] ^ (1 << bit), place, place + 1);
    let read: PodRecord;
    try {
      read = decodeRecord(damaged.toString());
    } catch (error) {
      return expect(String(error)).not.toContain("aHVudGVyMg");
    }
    // Such as \u001F for \u001f.
    expect(read).toEqual(decodeRecord(whole.toString()));
  });
  fc.assert(property, SEEDED);
});

test("an entry of format 1 stays readable, and one of a later format is named as such", () => {
  const record =
    '{"pod":{"metadata":{"name":"p","uid":"u"},"spec":{"containers":[{"name":"a","image":"b"}]}},"images":["b"]}';
  const sha256 = new Bun.CryptoHasher("sha256").update(record).digest("hex");
  const entry = (format: number): string => `{"format":${format},"sha256":"${sha256}","record":${record}}`;
  expect(decodeRecord(entry(1))).toMatchObject({ images: ["b"], pod: { spec: { restartPolicy: "Always" } } });
  expect(() => decodeRecord(entry(3))).toThrow("it has format 3");
});
