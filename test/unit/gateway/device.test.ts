import { expect, test } from "bun:test";
import { once } from "node:events";
import { connect } from "node:net";
import { duplexPair, Readable } from "node:stream";
import { ApiServers } from "../../../src/gateway/cluster/api-servers.ts";
import { Device } from "../../../src/gateway/cluster/device.ts";
import { LIMITS } from "../../../src/gateway/cluster/limits.ts";
import { Counts } from "../../../src/gateway/cluster/metrics.ts";
import { InboundConnection } from "../../../src/http/listener.ts";
import { freePort } from "../../support/ports.ts";
import { until } from "../../support/wait.ts";
import { skippingClock } from "../server/rig.ts";

const HELLO = "\x16hello";

/** A device's port, with a stream that records what the device is told. Callers from 127.0.0.1 are the API server. */
async function start() {
  const [clock, counts, port] = [skippingClock(), new Counts(), await freePort()];
  const apiServers = new ApiServers();
  apiServers.noteStream("edge", "127.0.0.1");
  const device = new Device({ clock, counts, apiServers }, "edge", port);
  await device.listen();
  const told = [];
  const attach = (wasLost = false) =>
    device.attach({ send: (it) => told.push(it), end() {}, signal: new AbortController().signal }, "key", wasLost);
  attach();
  function call(text = HELLO, localAddress = "127.0.0.1") {
    const socket = connect({ host: "127.0.0.1", port, localAddress }).on("error", () => {});
    socket.write(text);
    return socket.resume();
  }
  async function tunnel() {
    const before = told.length;
    const caller = call();
    const { wake: ticket } = await until("a wake-up", () => told[before], { intervalMs: 5 });
    const [far, socket] = duplexPair();
    const open = { caller, far, ticket, received: 0 };
    far.on("data", (chunk) => {
      open.received += chunk.length;
    });
    device.join(ticket, { socket, connection: new InboundConnection(socket, "", clock) });
    far.write("reply");
    await once(caller, "data");
    return open;
  }
  return { clock, counts, apiServers, device, told, attach, call, tunnel, [Symbol.dispose]: () => device.close() };
}

const untilClosed = (socket) => until("the caller to be closed", () => socket.destroyed, { intervalMs: 5 });

async function send(open, text: string) {
  const total = open.received + text.length;
  open.caller.write(text);
  await until("the device to get it", () => open.received === total, { intervalMs: 5 });
}

test("a caller that does not start like TLS wakes nobody", async () => {
  using rig = await start();
  await untilClosed(rig.call("GET / HTTP/1.1\r\n\r\n"));
  await untilClosed(rig.call("").end());
  expect([rig.told, rig.counts.calls.notTls]).toEqual([[], 2]);
});

test.each([
  ["one other node", ["b"], LIMITS.wakes.stranger.burst],
  ["two other nodes", ["b", "c"], LIMITS.wakes.apiServer.burst],
])("an address from which only %s opened a stream cannot spend the API server's allowance", async (_, nodes, burst) => {
  using rig = await start();
  for (const node of nodes) rig.apiServers.noteStream(node, "127.0.0.9");
  const callers = Array.from({ length: 24 }, () => rig.call(HELLO, "127.0.0.9"));
  await until("the wake-ups", () => rig.told.length === burst);
  await rig.tunnel();
  rig.clock.skip(LIMITS.wakeMs);
  await Promise.all(callers.map(untilClosed));
  expect(rig.told).toHaveLength(burst + 1);
});

test("a Node that is deleted no longer vouches for its stream's address", async () => {
  using rig = await start();
  rig.apiServers.noteStream("b", "127.0.0.1");
  expect(rig.apiServers.isOneFor("c", "127.0.0.1")).toBe(true);
  rig.device.disconnect();
  expect(["b", "c"].map((node) => rig.apiServers.isOneFor(node, "127.0.0.1"))).toEqual([true, false]);
});

test("strangers share a small allowance, which refills slowly and is not the API server's", async () => {
  using rig = await start();
  const { burst, refillMs } = LIMITS.wakes.stranger;
  const callers = Array.from({ length: 20 }, (_, at) => rig.call(HELLO, `127.0.0.${2 + at}`));
  await until("the wake-ups", () => rig.told.length === burst);
  await rig.tunnel();
  rig.clock.skip(LIMITS.wakeMs);
  await Promise.all(callers.map(untilClosed));
  expect(rig.told).toHaveLength(burst + 1);
  rig.clock.skip(refillMs);
  for (let at = 0; at < 3; at++) rig.call(HELLO, "127.0.0.2");
  await Bun.sleep(100);
  expect(rig.told.slice(burst + 1).filter(({ wake }) => wake)).toHaveLength(1);
});

test("authorized calls cost no allowance, up to the limit on a device's tunnels", async () => {
  using rig = await start();
  const open = [];
  while (open.length < LIMITS.tunnelsPerDevice) {
    open.push(await rig.tunnel());
    rig.device.answer(open.at(-1).ticket);
  }
  rig.call();
  await Bun.sleep(100);
  expect(rig.told).toHaveLength(LIMITS.tunnelsPerDevice);
  open[0].caller.destroy();
  await until("the waiting caller's turn", () => rig.told.length === LIMITS.tunnelsPerDevice + 1);
});

test("the API server's allowance, and the gateway's limits on tunnels and strangers, each turn a caller away", async () => {
  using rig = await start();
  for (const [count, from] of [
    ["tunnels", "127.0.0.1"],
    ["strangers", "127.0.0.2"],
  ]) {
    rig.counts[count] = LIMITS[count];
    await untilClosed(rig.call(HELLO, from));
    rig.counts[count] = 0;
  }
  for (let at = 0; at < LIMITS.wakes.apiServer.burst; at++) (await rig.tunnel()).caller.destroy();
  await untilClosed(rig.call());
  expect([rig.counts.calls.limited, rig.told.length]).toEqual([3, LIMITS.wakes.apiServer.burst]);
});

test("a port that is full drops a stranger's oldest connection for the API server's", async () => {
  using rig = await start();
  const idle = [];
  while (idle.length < LIMITS.callers) {
    idle.push(rig.call("", "127.0.0.2"));
    await until("it to be accepted", () => rig.counts.strangers === idle.length, { intervalMs: 1 });
  }
  await rig.tunnel();
  await untilClosed(idle[0]);
  expect(rig.counts.strangers).toBe(LIMITS.callers - 1);
});

test("a caller that does not read stops the device's writes, and then gets them all", async () => {
  using rig = await start();
  const { caller, far } = await rig.tunnel();
  const [chunk, total] = [Buffer.alloc(64 << 10), 128 << 20];
  caller.pause();
  Readable.from(Array(total / chunk.length).fill(chunk)).pipe(far);
  await Bun.sleep(500);
  // The kernel's windows are a few MiB.
  expect(rig.counts.bytes.fromDevice).toBeLessThan(total / 4);
  let received = 0;
  caller.on("data", ({ length }) => (received += length)).resume();
  await until("the rest", () => received === total);
});

test("a ticket opens one tunnel, and only so much passes before the caller is authorized", async () => {
  using rig = await start();
  const open = await rig.tunnel();
  expect([rig.device.claim(open.ticket), rig.device.claim("made-up")]).toEqual([false, false]);
  open.caller.write(Buffer.alloc(1_000_000));
  await until("the allowance to be used", () => open.received >= LIMITS.unauthorizedBytes);
  await Bun.sleep(100);
  expect(open.received).toBe(LIMITS.unauthorizedBytes);
  rig.device.answer(open.ticket);
  await until("the rest", () => open.received === 1_000_000 + HELLO.length);
});

test("a device that misses a wake-up counts as offline", async () => {
  using rig = await start();
  const first = rig.call();
  await until("a wake-up", () => rig.told.length === 1);
  rig.clock.skip(LIMITS.wakeMs);
  await untilClosed(first);
  await untilClosed(rig.call());
  expect(rig.counts.calls).toMatchObject({ timedOut: 1, offline: 1 });
  expect([rig.device.isWaiting, rig.counts.tunnels]).toEqual([false, 0]);
});

test("a device that comes for a caller who has left stays online, and a made-up ticket does not keep it so", async () => {
  using rig = await start();
  for (const isOwn of [true, false]) {
    const before = rig.told.length;
    const caller = rig.call();
    const { wake } = await until("a wake-up", () => rig.told[before]);
    caller.resetAndDestroy();
    await until("the call to end", () => rig.counts.tunnels === 0);
    expect(rig.device.claim(isOwn ? wake : "made-up")).toBe(false);
    rig.clock.skip(LIMITS.wakeMs);
    expect(rig.device.isWaiting).toBe(isOwn);
  }
});

test("an unanswered request fails once a ping is unanswered too, and a session outlasts that", async () => {
  using rig = await start();
  const [request, session] = [await rig.tunnel(), await rig.tunnel()];
  await send(session, "ping");
  await send(request, "GET");
  rig.clock.skip(LIMITS.replyMs - 1000);
  await send(session, "ping");
  rig.clock.skip(1000);
  expect(rig.told.at(-1)).toHaveProperty("ping");
  rig.clock.skip(LIMITS.pingMs);
  await untilClosed(request.caller);
  await send(session, "still here");
});

test("a slow reply is waited for while the device answers the ping", async () => {
  using rig = await start();
  const request = await rig.tunnel();
  await send(request, "GET");
  rig.clock.skip(LIMITS.replyMs);
  rig.device.answer(rig.told.at(-1).ping);
  rig.clock.skip(LIMITS.pingMs);
  await send(request, "still here");
  expect(rig.device.isWaiting).toBe(true);
});

test("only after a lost connection are tunnels closed, and only silent ones", async () => {
  using rig = await start();
  const [silent, busy] = [await rig.tunnel(), await rig.tunnel()];
  rig.attach(false);
  rig.clock.skip(LIMITS.silenceMs);
  busy.far.write("more");
  await once(busy.caller, "data");
  expect(silent.caller.destroyed).toBe(false);
  rig.attach(true);
  busy.far.write("more");
  await once(busy.caller, "data");
  rig.clock.skip(LIMITS.silenceMs);
  await untilClosed(silent.caller);
  await send(busy, "still here");
});
