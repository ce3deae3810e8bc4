import { afterAll, expect, test } from "bun:test";
import { createServer } from "node:http2";
import { createServer as createHttpsServer } from "node:https";
import { type AddressInfo, createServer as createTcpServer } from "node:net";
import { frame } from "../../../../src/grpc/protocol.ts";
import { probeGrpc } from "../../../../src/pods/prober/grpc.ts";
import { probeHttp } from "../../../../src/pods/prober/http.ts";
import { probeTcp } from "../../../../src/pods/prober/tcp.ts";
import { realClock } from "../../../../src/system/clock.ts";
import { Authority } from "../../../support/pki.ts";
import { freePort, listen } from "../../../support/ports.ts";

const { signal } = new AbortController();
let heard = new Headers();

function fetch(request: Request): Response | Promise<Response> {
  heard = request.headers;
  const { pathname, searchParams } = new URL(request.url);
  if (pathname === "/hang") return new Promise(() => {});
  if (pathname === "/stall") {
    const start = (body) => body.enqueue(Buffer.alloc(Number(searchParams.get("after"))));
    return new Response(new ReadableStream({ start }));
  }
  if (pathname === "/redirect")
    return new Response("", { status: 302, headers: { location: searchParams.get("to") ?? "/redirect" } });
  return new Response("x".repeat(100_000), { status: Number(pathname.slice(1)) });
}

const plain = Bun.serve({ hostname: "127.0.0.1", port: 0, fetch });
afterAll(() => void plain.stop(true));
const get = (path: string, own = signal): Promise<number> =>
  probeHttp(new URL(path, plain.url), [], own).then(({ status }) => status);

test("an HTTP probe follows a redirect on its own host only, and not for ever", async () => {
  expect([await get("/redirect?to=/503"), await get("/redirect?to=http://localhost:1/")]).toEqual([503, 302]);
  await expect(get("/redirect")).rejects.toThrow("10 redirects");
});

test("an HTTP probe's headers replace the usual ones, and stay one line each", async () => {
  await probeHttp(
    new URL("/200", plain.url),
    [{ name: "host", value: "app.test" }, { name: "X-A", value: "1\r\nX-B: 2" }, { name: "Accept" }],
    signal,
  );
  expect(["host", "x-a", "x-b", "accept", "user-agent"].map((name) => heard.get(name))).toEqual([
    "app.test",
    "1  X-B: 2",
    null,
    null,
    "kube-probe/1.34",
  ]);
});

test("an HTTP probe waits for 10 KiB of a page, and no more", async () => {
  expect(await get("/stall?after=12000", AbortSignal.timeout(20_000))).toBe(200);
  await expect(get("/stall?after=9000", AbortSignal.timeout(200))).rejects.toMatchObject({ name: "TimeoutError" });
});

test.each([
  ["lines that end in LF alone, as from a shell script", "HTTP/1.1 200 OK\nContent-Type: text/plain\n\nok\n"],
  ["no headers", "HTTP/1.0 200 OK\r\n\r\n"],
  ["no reason", "HTTP/1.1 200\r\n\r\nok"],
  ["an informational reply first", "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"],
  ["a large header", `HTTP/1.1 200 OK\r\nX-A: ${"a".repeat(40_000)}\r\n\r\n`],
  ["more body than it declares", "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok\nand more"],
])("an HTTP probe takes a reply with %s", async (_, reply) => {
  await using server = createTcpServer((socket) => socket.on("error", () => {}).once("data", () => socket.end(reply)));
  await new Promise<void>((listening) => server.listen(0, "127.0.0.1", listening));
  expect(await get(`http://127.0.0.1:${(server.address() as AddressInfo).port}/`)).toBe(200);
});

test("an HTTP probe uses no proxy, whatever the environment says", async () => {
  const proxy = `http://127.0.0.1:${await freePort()}`;
  const script = `const { probeHttp } = await import(${JSON.stringify(import.meta.resolve("../../../../src/pods/prober/http.ts"))});
    console.log((await probeHttp(new URL("${plain.url}204"), [], new AbortController().signal)).status);`;
  const env = { HTTP_PROXY: proxy, http_proxy: proxy, NODE_USE_ENV_PROXY: "1" };
  expect(await Bun.spawn([process.execPath, "-e", script], { env }).stdout.text()).toBe("204\n");
});

test("an HTTPS probe accepts any certificate", async () => {
  const tls = await (await Authority.create()).issue("CN=elsewhere", { hosts: ["elsewhere.test"] });
  await using secure = Bun.serve({ hostname: "127.0.0.1", port: 0, fetch, tls });
  expect(await probeHttp(new URL(`https://127.0.0.1:${secure.port}/204`), [], signal)).toMatchObject({ status: 204 });
});

test("an HTTPS probe reaches a server that exchanges keys only on P-521", async () => {
  const { cert, key } = await (await Authority.create()).issue("CN=elsewhere", { hosts: ["elsewhere.test"] });
  const server = createHttpsServer({ cert, key, ecdhCurve: "P-521" }, (_, reply) => reply.writeHead(204).end());
  const url = new URL(`https://127.0.0.1:${await listen(server)}/`);
  expect(await probeHttp(url, [], signal).finally(() => server.close())).toMatchObject({ status: 204 });
});

test("a probe fails on a closed port, and ends when its time is up", async () => {
  await probeTcp("127.0.0.1", Number(plain.port), signal);
  await expect(probeTcp("127.0.0.1", await freePort(), signal)).rejects.toThrow("connection refused");
  await expect(get("/hang", AbortSignal.timeout(50))).rejects.toMatchObject({ name: "TimeoutError" });
});

test("a gRPC probe passes only for a service that is SERVING", async () => {
  const server = createServer().on("stream", (stream, headers) => {
    stream
      .on("error", () => {})
      .once("data", (request: Buffer) => {
        const serving =
          headers[":path"] === "/grpc.health.v1.Health/Check" && request.subarray(5).toString() === "\x0a\x02up";
        stream.respond({ ":status": 200 }, { waitForTrailers: true });
        stream
          .on("wantTrailers", () => stream.sendTrailers({ "grpc-status": "0" }))
          .end(frame(Uint8Array.of(8, serving ? 1 : 2)));
      });
  });
  await new Promise<void>((listening) => server.listen(0, "127.0.0.1", listening));
  const check = (service: string): Promise<void> =>
    probeGrpc("127.0.0.1", (server.address() as AddressInfo).port, service, 30_000, realClock(), signal);
  await check("up");
  await expect(check("down")).rejects.toThrow("service unhealthy");
  server.close();
});
