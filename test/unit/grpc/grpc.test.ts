import { afterAll, expect, test } from "bun:test";
import { once } from "node:events";
import { createServer } from "node:net";
import { join } from "node:path";
import * as fc from "fast-check";
import { RuntimeClient } from "../../../src/cri/client.ts";
import { GrpcChannel } from "../../../src/grpc/client.ts";
import { FrameReader, frame, GRPC, GrpcError, MAX_MESSAGE_BYTES } from "../../../src/grpc/protocol.ts";
import { realClock } from "../../../src/system/clock.ts";
import { tempDir } from "../../support/cleanup.ts";
import { SEEDED } from "../../support/fuzz.ts";
import { type GrpcHandler, serveGrpc } from "../../support/grpc-server.ts";
import { until } from "../../support/wait.ts";

const life = new AbortController();
const { signal } = life;
const path = join(tempDir("grpc"), "server.sock");
const endless = { sent: 0, ended: false };
const handlers = new Map<string, GrpcHandler>(
  Object.entries({
    async *"/t/Echo"(request) {
      yield request;
    },
    async *"/t/Spell"(request) {
      for (const byte of request) yield Uint8Array.of(byte);
      if (request.includes("!")) throw new GrpcError(GRPC.notFound, "no such thing: 100% ünknown");
    },
    async *"/t/Endless"() {
      try {
        for (;;) yield Buffer.alloc(10_000, ++endless.sent);
      } finally {
        endless.ended = true;
      }
    },
    async *"/runtime.v1.RuntimeService/GetContainerEvents"() {
      for (const type of [0, 1, 2, 3, 9]) yield Buffer.from([0x0a, 1, 0x30 + type, 0x10, type]);
    },
  }),
);
await Bun.write(path, "left by an earlier run");
await serveGrpc(path, handlers, signal);
const channel = new GrpcChannel({ path }, realClock());
afterAll(() => life.abort());

const call = (method: string, request: Uint8Array): Promise<Buffer> => channel.call(method, request, 60_000, signal);

test("messages come out as they went in, however the body is cut into chunks", () => {
  const property = fc.property(fc.array(fc.uint8Array()), fc.integer({ min: 1, max: 40 }), (messages, size) => {
    const body = Buffer.concat(messages.map(frame));
    const reader = new FrameReader();
    const read: Buffer[] = [];
    for (let at = 0; at < body.length; at += size) read.push(...reader.push(body.subarray(at, at + size)));
    reader.end();
    expect(read).toEqual(messages.map((it) => Buffer.from(it)));
  });
  fc.assert(property, SEEDED);
});

test("a message that comes a byte at a time keeps none of its chunks", () => {
  const reader = new FrameReader();
  const chunk = Buffer.alloc(1);
  const messages = [...frame(Buffer.from("dripping"))].flatMap((byte) => reader.push(chunk.fill(byte)));
  expect(messages.map(String)).toEqual(["dripping"]);
});

test("a server that floods with frames which carry no message is cut off at its rate", async () => {
  const flooding = join(tempDir("grpc"), "flood.sock");
  const settings = Buffer.of(0, 0, 0, 4, 0, 0, 0, 0, 0);
  const windowUpdate = Buffer.of(0, 0, 4, 8, 0, 0, 0, 0, 0, 0, 0, 0, 1);
  const server = createServer((socket) => {
    socket.on("error", () => {}).write(Buffer.concat([settings, ...Array(20_000).fill(windowUpdate)]));
  });
  await once(server.listen(flooding), "listening");
  const limits = { messageBytes: 1024, rate: { burstBytes: 100_000, bytesPerSecond: 1024 } };
  const flooded = new GrpcChannel({ path: flooding }, realClock(), limits);
  const failure = await flooded.stream("/t/Echo", Buffer.of(), () => {}, signal).catch((error) => error);
  server.close();
  expect([failure.status, failure.message]).toEqual([GRPC.internal, "it sends over 1 KiB a second"]);
});

test("a call gets its reply, whether empty or large", async () => {
  for (const request of [Buffer.alloc(0), Buffer.alloc(1 << 20, "ab")])
    expect((await call("/t/Echo", request)).equals(request)).toBe(true);
});

test("a stream gives each message, and then the status that the server ended it with", async () => {
  const heard: string[] = [];
  const spell = (text: string): Promise<void> =>
    channel.stream("/t/Spell", Buffer.from(text), (it) => heard.push(`${it}`), signal);
  await spell("ab");
  await expect(spell("c!")).rejects.toMatchObject({ status: GRPC.notFound, message: "no such thing: 100% ünknown" });
  expect(heard).toEqual(["a", "b", "c", "!"]);
});

test("a plain call takes exactly one reply", async () => {
  await expect(call("/t/Spell", Buffer.from("ab"))).rejects.toThrow("more than one message");
  await expect(call("/t/Spell", Buffer.from(""))).rejects.toThrow("no message");
});

test("the server refuses an unknown method and a request over the limit, and goes on serving", async () => {
  await expect(call("/t/Other", Buffer.alloc(1))).rejects.toMatchObject({ status: GRPC.unimplemented });
  await expect(call("/t/Echo", Buffer.alloc(MAX_MESSAGE_BYTES + 1))).rejects.toThrow("over the limit of 16 MiB");
  expect(await call("/t/Echo", Buffer.from("a"))).toEqual(Buffer.from("a"));
});

test("a handler ends when its caller leaves", async () => {
  const leave = new AbortController();
  const streaming = channel.stream("/t/Endless", new Uint8Array(), () => leave.abort(new Error("left")), leave.signal);
  await expect(streaming).rejects.toThrow("left");
  await until("the handler to end", () => endless.ended);
});

test("of CRI's events, only a stop counts as an exit", async () => {
  const ids: string[] = [];
  await new RuntimeClient(path, realClock()).watchExits("cri", (id) => ids.push(id), signal);
  expect(ids).toEqual(["2"]);
});
