import { afterAll, expect, test } from "bun:test";
import { once } from "node:events";
import { connect } from "node:net";
import { join } from "node:path";
import * as fc from "fast-check";
import { GrpcChannel } from "../../../src/grpc/client.ts";
import { frame } from "../../../src/grpc/protocol.ts";
import { RequestPaths } from "../../../src/grpc/request-paths.ts";
import { serveUnary } from "../../../src/grpc/server.ts";
import { realClock } from "../../../src/system/clock.ts";
import { tempDir } from "../../support/cleanup.ts";
import { SEEDED } from "../../support/fuzz.ts";
import { until } from "../../support/wait.ts";

const life = new AbortController();
const path = join(tempDir("grpc"), "unary.sock");
const echo = async (request, method) => {
  if (request.includes("?")) return Buffer.from(method);
  if (request.includes("*")) return Buffer.alloc(300_000, "x");
  if (request.includes("!")) throw new Error(request.toString());
  return request;
};
await serveUnary(path, echo, life.signal);
afterAll(() => life.abort());

const PREFACE = Buffer.from("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
const dial = () => connect(path).on("error", () => {});
const onStream1 = (type, flags, payload) => Buffer.from([0, 0, payload.length, type, flags, 0, 0, 0, 1, ...payload]);

function call(text) {
  const channel = new GrpcChannel({ path }, realClock());
  return channel
    .call("/t/Echo", Buffer.from(text), 60_000, life.signal)
    .then(String)
    .finally(() => channel.close());
}

test.each([1, 124, 125, 252, 253, 400])("an error of %d characters reaches the caller whole", async (length) => {
  const text = `${"x".repeat(length - 1)}! `;
  expect((await call(text).catch((error) => error)).message.trim()).toBe(text.trim());
});

test("a padded call whose authority is the socket's path is answered, though it comes a byte at a time", async () => {
  const authority = Buffer.from("/var/lib/kubelet/device-plugins/kubelet.sock");
  const headers = onStream1(1, 4, [0x83, 0x86, 0x84, 1, authority.length, ...authority]);
  const data = onStream1(0, 9, [2, ...frame(Buffer.from("hello")), 0, 0]);
  const received = [];
  const socket = dial().on("data", (chunk) => received.push(chunk));
  for (const byte of Buffer.concat([PREFACE, headers, data]))
    await new Promise((done) => socket.write(Buffer.of(byte), done));
  await until("the reply", () => Buffer.concat(received).includes(onStream1(0, 0, frame(Buffer.from("hello")))));
  socket.destroy();
});

test("a connection may make one call after another, but not many at once", async () => {
  const channel = new GrpcChannel({ path }, realClock());
  for (let count = 0; count < 10; count++) await channel.call("/t/Echo", Buffer.of(1), 60_000, life.signal);
  channel.close();
  const flooder = dial().resume();
  flooder.write(Buffer.concat([PREFACE, ...Array(5).fill(onStream1(0, 1, frame(Buffer.of(1))))]));
  await until("it to be closed", () => flooder.destroyed);
});

test("nonsense, too much and idle connections keep no caller out", async () => {
  const frames = fc.array(fc.tuple(fc.nat(9), fc.nat(255), fc.uint8Array({ maxLength: 30 })));
  const sockets = (await Array.fromAsync(await fc.sample(frames, { ...SEEDED, numRuns: 100 }))).map((each) => [
    dial(),
    Buffer.concat([PREFACE, ...each.map((it) => onStream1(...it))]),
  ]);
  for (const [socket, bytes] of sockets) socket.resume().write(bytes);
  const idle = [];
  for (let count = 0; count < 520; count++) {
    idle.push(dial().resume());
    await once(idle[count], "connect");
  }
  await until("the oldest to be closed", () => idle.filter((socket) => !socket.destroyed).length <= 512);
  const flooder = dial().resume();
  flooder.write(Buffer.alloc(17 << 10));
  await once(flooder, "close").catch(() => {});
  expect(await call("still here")).toBe("still here");
});

test("each call's method is known, on a connection that is used without end", async () => {
  const channel = new GrpcChannel({ path }, realClock());
  const methods = ["/v1.PodResourcesLister/List", "/v1.PodResourcesLister/GetAllocatableResources", "/v1alpha1.A/Get"];
  for (let count = 0; count < 600; count++) {
    const method = methods[count % 3];
    expect(String(await channel.call(method, Buffer.from("?"), 60_000, life.signal))).toBe(method);
  }
  channel.close();
});

test("a reply that is larger than the caller's window arrives whole", async () => {
  expect(await call("*")).toBe("x".repeat(300_000));
});

test("paths are read from the blocks of RFC 7541, C.4, and from the dynamic table", () => {
  const paths = new RequestPaths();
  const read = (hex) => paths.read(Buffer.from(hex, "hex"));
  expect(read("828684418cf1e3c2e5f23a6ba0ab90f4ff")).toBe("/");
  // That example's "www.example.com", as a path that enters the table.
  expect(read("448cf1e3c2e5f23a6ba0ab90f4ff5886a8eb10649cbf")).toBe("www.example.com");
  expect(read("c0bfbe")).toBe("www.example.com");
  expect(read("c0be")).toBe("");
});
