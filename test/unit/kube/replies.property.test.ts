import { describe, expect, test } from "bun:test";
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import * as fc from "fast-check";
import { Api, decode } from "../../../src/kube/api.ts";
import { Informer } from "../../../src/kube/informer.ts";
import { lines, MAX_LINE_BYTES } from "../../../src/kube/lines.ts";
import { NodeSchema } from "../../../src/kube/objects.ts";
import { decodeProtobufStatus, resourceVersionOf } from "../../../src/kube/protobuf.ts";
import { ProblemError } from "../../../src/problems/problem.ts";
import { DeviceClock, Time } from "../../sim/world/time.ts";
import { damaged, expectQuickRefusal, forAll, HOSTILE, misshapen, resultOrRefusal } from "../../support/fuzz.ts";

async function* inChunks(bytes, sizes) {
  for (let at = 0, turn = 0; at < bytes.length; turn++) {
    const size = sizes[turn % sizes.length];
    yield bytes.subarray(at, at + size);
    at += size;
  }
}
const chunkSizes = fc.array(fc.integer({ min: 1, max: 80 }), { minLength: 1 });
const nodeAt = (version) => ({
  metadata: { name: "edge", uid: "u", resourceVersion: String(version), labels: { site: "läb" } },
  spec: { taints: [{ key: "a", effect: "NoSchedule" }] },
  status: { conditions: [{ type: "Ready", status: "True" }], capacity: { cpu: "4" } },
});

describe("a watch stream", () => {
  const texts = fc.array(
    fc.string({ unit: "grapheme" }).map((text) => JSON.stringify({ text })),
    { minLength: 1 },
  );

  test("gives the same events however it is split, even inside a character", () =>
    forAll(fc.tuple(texts, chunkSizes), async ([sent, sizes]) => {
      expect(await Array.fromAsync(lines(inChunks(Buffer.from(`${sent.join("\n")}\n`), sizes)))).toEqual(sent);
    }));

  test("that is cut gives only whole events, and fails unless it was cut between two", () =>
    forAll(fc.tuple(texts, chunkSizes, fc.nat()), async ([sent, sizes, cut]) => {
      const whole = Buffer.from(`${sent.join("\n")}\n`);
      const bytes = whole.subarray(0, 1 + (cut % whole.length));
      const got = [];
      const failure = await Array.fromAsync(lines(inChunks(bytes, sizes)), (line) => got.push(line)).catch((e) => e);
      expect(got).toEqual(sent.slice(0, bytes.filter((byte) => byte === 10).length));
      expect(failure instanceof ProblemError).toBe(bytes.at(-1) !== 10);
    }));

  test("whose line never ends is refused at the limit", async () => {
    let sent = 0;
    async function* endless() {
      for (const chunk = Buffer.alloc(1 << 16, "x"); ; sent += chunk.length) yield chunk;
    }
    await expect(Array.fromAsync(lines(endless()))).rejects.toThrow("over the limit of 4 MiB");
    expect(sent).toBe(MAX_LINE_BYTES);
  });

  test("that holds anything at all yields only sound objects, and is followed by another at a sane pace", () => {
    const events = [
      { type: "MODIFIED", object: nodeAt(2) },
      { type: "BOOKMARK", object: { metadata: { resourceVersion: "3" } } },
      { type: "ERROR", object: { code: 500, details: { retryAfterSeconds: 1, causes: [{ reason: "x" }] } } },
    ];
    const streamOf = (list) =>
      Buffer.from(
        `${[list]
          .flat()
          .map((event) => JSON.stringify(event))
          .join("\n")}\n`,
      );
    const list = Buffer.from(JSON.stringify({ metadata: { resourceVersion: "1" }, items: [nodeAt(1)] }));
    return forAll(fc.oneof(damaged(streamOf(events)), misshapen(events).map(streamOf)), async (stream) => {
      const time = new Time();
      const clock = new DeviceClock(time, 0);
      const stop = new AbortController();
      const seen = [];
      let watches = 0;
      const send = async ({ kind }) => {
        if (kind === "watch") watches++;
        return { status: 200, header: () => undefined, body: inChunks(kind === "watch" ? stream : list, [200]) };
      };
      const reflection = { path: "/nodes", schema: NodeSchema, onList() {}, onEvent: (_, node) => seen.push(node) };
      const ended = new Informer(new Api({ send }, clock), { clock, random: () => 0.5 }, reflection)
        .run(stop.signal)
        .catch((e) => e);
      await time.run(310_000, () => watches > 3);
      stop.abort("stopped");
      expect(await ended).toBe("stopped");
      expect(watches).toBeGreaterThan(1);
      expect(time.elapsedMs).toBeGreaterThan(1000);
      for (const { metadata, status } of seen)
        expect([metadata.name, status.conditions]).toEqual([expect.any(String), expect.any(Array)]);
    });
  });
});

describe("a JSON reply", () => {
  test("of any shape is read, or refused without its values", () =>
    forAll(misshapen(nodeAt(1)), (value) => {
      const result = resultOrRefusal(ProblemError, () => decode("GET", JSON.stringify(value), NodeSchema));
      if (result instanceof ProblemError) expect(result.message).not.toContain("läb");
      else expect(result.metadata.name).toBeString();
    }));

  test.each(["unclosed brackets", "deep lists", "deep mappings"])("of %s is refused quickly", (name) => {
    expectQuickRefusal(ProblemError, () => decode("GET", HOSTILE[name][0], NodeSchema), /64 levels|not valid JSON/);
  });
});

describe("a protobuf reply", () => {
  const message = (fields) =>
    fields
      .reduce(
        (writer, [number, value]) =>
          typeof value === "number"
            ? writer.tag(number, WireType.Varint).int64(value)
            : writer.tag(number, WireType.LengthDelimited).bytes(Buffer.from(value)),
        new BinaryWriter(),
      )
      .finish();
  const envelope = (fields) =>
    Buffer.concat([
      Buffer.from("k8s\0"),
      message([
        [1, "type"],
        [2, message(fields)],
        [3, ""],
      ]),
    ]);
  const unknown = fc.array(
    fc.tuple(fc.integer({ min: 7, max: 5000 }), fc.oneof(fc.integer(), fc.uint8Array({ maxLength: 300 }))),
  );

  test("gives its resourceVersion and Status among any other fields, as another library writes them", () =>
    forAll(fc.tuple(fc.nat(), fc.string({ unit: "grapheme" }), unknown, unknown), ([number, text, before, after]) => {
      const metadata = message([...before, [1, "edge"], [6, String(number)], ...after]);
      expect(resourceVersionOf(envelope([...after, [1, metadata]]))).toBe(String(number));
      const status = envelope([...before, [3, text], [4, "Conflict"], [6, number], ...after]);
      expect(decodeProtobufStatus(status)).toEqual({ message: text, reason: "Conflict", code: number });
    }));

  const SOUND = envelope([
    [
      1,
      message([
        [1, "edge"],
        [6, "123456"],
        [7, 1],
      ]),
    ],
  ]);

  test("that is cut short never gives a part of the version", () => {
    for (let length = 0; length <= SOUND.length; length++) {
      expect(resourceVersionOf(SOUND.subarray(0, length))).toBeOneOf([undefined, "123456"]);
    }
  });

  test("that is damaged, or is noise, never throws", () => {
    const noise = fc.uint8Array({ maxLength: 200 }).map((bytes) => Buffer.concat([Buffer.from("k8s\0"), bytes]));
    return forAll(fc.oneof(damaged(SOUND), noise), (bytes) => {
      expect(resourceVersionOf(bytes) ?? "").toBeString();
      expect(decodeProtobufStatus(bytes)?.message ?? "").toBeString();
    });
  });
});
