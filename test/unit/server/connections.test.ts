import { describe, expect, test } from "bun:test";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { duplexPair } from "node:stream";
import { connect as secure } from "node:tls";
import { MAX_HEADER_BYTES } from "../../../src/http/front-end.ts";
import { listen as openPort } from "../../../src/http/listener.ts";
import { LIMITS } from "../../../src/server/limits.ts";
import { realClock } from "../../../src/system/clock.ts";
import { ask, dial, exchange } from "../../support/callers.ts";
import { freePort, listen } from "../../support/ports.ts";
import { until } from "../../support/wait.ts";
import { admin, openFiles, startRig } from "./rig.ts";

const EXEC = "/exec/ns/web/main?command=sh&command=-c&command=a%20b&input=1&output=1&error=1&tty=1";
const UPGRADE = "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\n";
const FOLLOW = "/containerLogs/ns/web/main?follow=true";
const HOUR_MS = 3_600_000;

const untilClosed = (socket) => until("the connection to close", () => socket.resume().destroyed);

function heard(socket) {
  const ear = { text: "" };
  socket.on("data", (chunk) => {
    ear.text += chunk;
  });
  return ear;
}

describe("a session", () => {
  test("carries bytes both ways, and keeps the caller's token from the runtime and the command from the log", async () => {
    using rig = await startRig();
    const socket = await dial(rig.port);
    const ear = heard(socket);
    const versions = "X-Stream-Protocol-Version: v4\r\nX-Stream-Protocol-Version: v3\r\n";
    socket.write(
      `POST ${EXEC} HTTP/1.1\r\nHost: edge\r\nAuthorization: Bearer good\r\n${UPGRADE}${versions}\r\nearly `,
    );
    await until("the early bytes", () => ear.text.endsWith("\r\n\r\nhello early "));
    socket.write("late");
    await until("the late bytes", () => ear.text.endsWith("early late"));
    expect(rig.runtimeCalls).toEqual([
      ["Exec", { id: "c1", command: ["sh", "-c", "a b"], tty: true, stdin: true, stdout: true, stderr: false }],
    ]);
    const [{ request, socket: upstream }] = rig.upgrades;
    expect([request.headers.authorization, request.headersDistinct["x-stream-protocol-version"]]).toEqual([
      undefined,
      ["v4", "v3"],
    ]);
    expect(rig.logged.join()).toMatch(/session started kind=exec target=ns\/web\/main user=robot from=127.0.0.1\n/);
    upstream.end(" bye");
    await untilClosed(socket);
    expect(ear.text).toEndWith("late bye");
  });

  test("whose output lags keeps a ping from the runtime until it has caught up, and never keeps input", async () => {
    using rig = await startRig();
    const socket = await dial(rig.port, admin);
    await exchange(socket, EXEC, UPGRADE);
    const upstream = rig.upgrades[0].socket.unpipe();
    let arrived = "";
    upstream.resume().on("data", (chunk) => {
      arrived += chunk.toString("latin1");
    });
    socket.pause();
    upstream.write(Buffer.alloc(32 << 20));
    await until("the output to start", () => socket.readableLength > 0);
    const ping = "\x80\x03\0\x06\0\0\0\x04\0\0\0\x01";
    const sendPing = async () => {
      for (const piece of [ping.slice(0, 2), ping.slice(2)]) {
        await ask(rig.port, "/healthz", admin);
        socket.write(piece, "latin1");
      }
      await ask(rig.port, "/healthz", admin);
    };
    await sendPing();
    expect(arrived).toBe("");
    socket.write("^C");
    await until("the input", () => arrived === `${ping}^C`);
    await sendPing();
    expect(arrived).toBe(`${ping}^C`);
    socket.resume();
    await until("the second ping", () => arrived === `${ping}^C${ping}`);
  });

  test("whose input is not read pings its caller between frames, and so ends when that caller has gone", async () => {
    using rig = await startRig();
    rig.greeting = "\0\0\0\x01\0\0\0\x04ab";
    const socket = await dial(rig.port, admin);
    const ear = heard(socket.setEncoding("latin1"));
    await exchange(socket, EXEC, UPGRADE);
    const upstream = rig.upgrades[0].socket.unpipe().pause();
    socket.write(Buffer.alloc(64 << 20));
    const tick = async () => {
      rig.clock.skip(3000);
      await ask(rig.port, "/healthz", admin);
    };
    for (const piece of ["cd\0\0\0", "\x01\0\0\0\x01", "e"]) {
      for (let count = 0; count < 5; count++) await tick();
      upstream.write(piece);
    }
    await until("a ping", () => tick().then(() => ear.text.includes("\x80")));
    expect(ear.text).toContain("abcd\0\0\0\x01\0\0\0\x01e\x80\x03\0\x06\0\0\0\x04\xff\xff\xff\xfe");
    const before = openFiles();
    socket.destroy();
    await until("the agent's two sockets to close too", () => {
      rig.clock.skip(3000);
      return openFiles() <= before - 3;
    });
  });

  test("that the runtime refuses ends the connection", async () => {
    using rig = await startRig();
    rig.runtimeRefuses = true;
    const socket = await dial(rig.port, admin);
    expect(await exchange(socket, EXEC, UPGRADE)).toMatch(/^HTTP\/1.1 502 .*refused the stream with 403: no"/s);
    await untilClosed(socket);
  });

  test("lasts while it is used, and ends on both sides when it is idle", async () => {
    using rig = await startRig();
    const socket = await dial(rig.port, admin);
    await exchange(socket, EXEC, UPGRADE);
    const ear = heard(socket);
    for (const word of ["one", "two"]) {
      rig.clock.skip(3 * HOUR_MS);
      socket.write(word);
      await until("the echo", () => ear.text.endsWith(word));
    }
    rig.clock.skip(4 * HOUR_MS);
    await untilClosed(socket);
    await untilClosed(rig.upgrades[0].socket);
  });
});

describe("the node API's port", () => {
  test("lets a caller finish sending headers that it has refused, since Go reads nothing until then", async () => {
    using rig = await startRig();
    const socket = await dial(rig.port, admin);
    socket.allowHalfOpen = true;
    const ear = heard(socket);
    const send = (text) => new Promise((resolve) => socket.write(text, resolve));
    socket.on("error", () => {});
    await send(`GET /exec?command=${"x".repeat(2 * MAX_HEADER_BYTES)}`);
    await until("the refusal", () => ear.text.startsWith("HTTP/1.1 431"));
    for (let piece = 0; piece < 8; piece++) {
      await Bun.sleep(20);
      expect(await send("x".repeat(4096))).toBeFalsy();
    }
    rig.clock.skip(LIMITS.requestMs);
    await until("the reset", () => send("x"));
  });

  test("refuses large headers, bodies and pipelining", async () => {
    using rig = await startRig();
    expect((await ask(rig.port, "/pods", { ...admin, headers: { big: "x".repeat(MAX_HEADER_BYTES) } })).status).toBe(
      431,
    );
    expect(await exchange(await dial(rig.port, admin), "/pods", "Content-Length: 99999999\r\n")).toStartWith(
      "HTTP/1.1 413",
    );
    const socket = await dial(rig.port, admin);
    const ear = heard(socket);
    socket.write("GET /healthz HTTP/1.1\r\nHost: edge\r\n\r\n".repeat(100));
    await untilClosed(socket);
    expect(ear.text).toBe("");
  });

  test.each(["100-continue", "anything"])(
    "answers a stranger who expects %s with 401, and closes",
    async (expected) => {
      using rig = await startRig();
      const socket = await dial(rig.port);
      expect(await exchange(socket, "/pods", `Expect: ${expected}\r\n`)).toStartWith("HTTP/1.1 401");
      await untilClosed(socket);
    },
  );

  test("closes a connection that is slow to ask or idle, and not one that follows a quiet log", async () => {
    using rig = await startRig();
    const [slow, idle, follower] = await Promise.all([0, 1, 2].map(() => dial(rig.port, admin)));
    slow.write("GET /pods HTTP/1.1\r\n");
    await exchange(idle, "/healthz");
    await exchange(follower, FOLLOW);
    rig.clock.skip(LIMITS.requestMs);
    await untilClosed(slow);
    expect(await exchange(idle, "/healthz")).toStartWith("HTTP/1.1 200");
    await until("the idle connection to close", () => {
      rig.clock.skip(5 * HOUR_MS);
      return idle.destroyed;
    });
    const ear = heard(follower);
    await Bun.write(rig.run.logPath, "2030-01-01T00:00:00Z stdout F still here\n");
    await until("the new line", () => ear.text.includes("still here"));
  });

  test("frees the socket and the file of a reader that has stopped reading", async () => {
    using rig = await startRig();
    await Bun.write(rig.run.logPath, `2030-01-01T00:00:00Z stdout F ${"x".repeat(1000)}\n`.repeat(40_000));
    const socket = await dial(rig.port, admin);
    const before = openFiles();
    await exchange(socket, "/containerLogs/ns/web/main");
    socket.pause();
    await until("the agent's end to close", () => {
      rig.clock.skip(4 * HOUR_MS);
      return openFiles() < before;
    });
    await until("the reader to learn of it", () => socket.resume().destroyed);
    expect(socket.bytesRead).toBeLessThan(30 << 20);
  });

  test("serves only so many streams, and takes another when a client vanishes", async () => {
    using rig = await startRig();
    const sockets = [];
    while (sockets.length < LIMITS.streams) {
      const batch = await Promise.all(Array.from({ length: 16 }, () => dial(rig.port, admin)));
      await Promise.all(
        batch.map((socket, at) => (at % 2 ? exchange(socket, FOLLOW) : exchange(socket, EXEC, UPGRADE))),
      );
      sockets.push(...batch);
    }
    const statusOf = async (path) => (await ask(rig.port, path, admin)).status;
    expect([await statusOf("/containerLogs/ns/web/main"), await statusOf("/pods")]).toEqual([429, 200]);
    for (const socket of sockets) socket.destroy();
    await until("room for a stream", async () => (await statusOf("/containerLogs/ns/web/main")) === 200);
    await until("the runtime's ends to close", () => rig.upgrades.every(({ socket }) => socket.destroyed));
  });

  test("is opened as soon as whatever held it lets go", async () => {
    const squatter = createServer();
    const port = await listen(squatter);
    using rig = await startRig([`--port=${port}`]);
    expect([rig.nodeApi.port, rig.problems.list()[0]?.code]).toEqual([undefined, "node-api-unavailable"]);
    await new Promise((closed) => squatter.close(closed));
    rig.clock.skip(5000);
    await until("the port to open", () => rig.nodeApi.port === port);
    expect([(await ask(port, "/healthz", admin)).text, rig.problems.list()]).toEqual(["ok", []]);
  });
});

describe("a stream that is no socket", () => {
  async function through(rig, caller = {}) {
    const [near, far] = duplexPair();
    near.once("close", () => far.destroy());
    far.once("close", () => near.destroy());
    rig.nodeApi.serve(far, "a-tunnel");
    const socket = secure({ socket: near, ...caller, rejectUnauthorized: false }).on("error", () => {});
    await once(socket, "secureConnect");
    return socket;
  }

  test("is served like the port, to each caller by its own certificate", async () => {
    using rig = await startRig();
    await Bun.write(rig.run.logPath, "2030-01-01T00:00:00Z stdout F ours\n");
    const [reader, stranger, session] = await Promise.all([admin, {}, admin].map((who) => through(rig, who)));
    expect(await exchange(stranger, "/pods")).toStartWith("HTTP/1.1 401");
    const log = heard(reader);
    await exchange(reader, FOLLOW);
    await until("the log", () => log.text.includes("ours\n"));
    const echo = heard(session);
    await exchange(session, EXEC, UPGRADE);
    session.write("there");
    await until("the echo", () => echo.text.endsWith("hello there"));
    expect(rig.logged.join()).toContain("user=admin from=a-tunnel");
    session.destroy();
    await untilClosed(rig.upgrades[0].socket);
  });

  test("stays open when an authorized caller asks for what is not there, since a new one is dear", async () => {
    using rig = await startRig();
    const scraper = await through(rig, admin);
    expect(await exchange(scraper, "/metrics/unknown")).toStartWith("HTTP/1.1 404");
    // This stream has no delay at all, so a request in the same tick would count as pipelined.
    await Bun.sleep(20);
    expect(await exchange(scraper, "/healthz")).toContain("HTTP/1.1 200");
  });

  test("is written no faster than it is read", async () => {
    using rig = await startRig();
    const line = "x".repeat(999);
    await Bun.write(rig.run.logPath, `2030-01-01T00:00:00Z stdout F ${line}\n`.repeat(8000));
    const [near, far] = duplexPair();
    rig.nodeApi.serve(far, "a-tunnel");
    const socket = secure({ socket: near, ...admin, rejectUnauthorized: false }).on("error", () => {});
    await once(socket, "secureConnect");
    let received = 0;
    socket.on("data", (chunk) => {
      received += chunk.length;
    });
    far.cork();
    socket.write(`GET ${FOLLOW} HTTP/1.1\r\nHost: node\r\n\r\n`);
    await until("the log to wait", () => far.writableNeedDrain);
    await Bun.sleep(300);
    const queued = far.writableLength;
    far.uncork();
    await until("the whole log", () => received > 8_000_000);
    expect(queued).toBeLessThan(500_000);
  });

  test("is closed if it asks nothing, and when the agent stops", async () => {
    using rig = await startRig();
    const [silent, follower] = [await through(rig), await through(rig, admin)];
    await exchange(follower, FOLLOW);
    rig.clock.skip(LIMITS.requestMs);
    await untilClosed(silent);
    expect(follower.destroyed).toBe(false);
    rig[Symbol.dispose]();
    await untilClosed(follower);
  });
});

describe("a listener", () => {
  async function start(clock, maxConnections) {
    const [stop, port, connections] = [new AbortController(), await freePort(), []];
    const options = { host: "127.0.0.1", port, maxConnections, firstDeadlineMs: HOUR_MS };
    await openPort(options, clock, (connection) => connections.push(connection), stop.signal);
    const call = (localAddress = "127.0.0.1") =>
      connect({ host: "127.0.0.1", port, localAddress }).on("error", () => {});
    return { connections, call, [Symbol.dispose]: () => stop.abort() };
  }

  test("that is full drops the oldest stranger of the busiest address, and never a trusted caller", async () => {
    using port = await start(realClock(), 4);
    for (const [at, from] of ["127.0.0.2", "127.0.0.1", "127.0.0.1", "127.0.0.1", "127.0.0.1"].entries()) {
      port.call(from);
      await until("the connection", () => port.connections[at], { intervalMs: 5 });
      if (at === 1) port.connections[at].trusted = true;
    }
    expect(port.connections.map(({ signal }) => signal.aborted)).toEqual([false, false, true, false, false]);
    for (const connection of port.connections) connection.trusted = true;
    await untilClosed(port.call());
    expect(port.connections).toHaveLength(5);
  });

  test("closes its port for a moment when many accepts keep the timers from firing, and not for a few slow ones", async () => {
    const timers = [];
    let nowMs = 0;
    const after = (delayMs, action) => {
      if (delayMs < HOUR_MS) timers.push(action);
      return () => {};
    };
    using port = await start({ monotonicMs: () => nowMs, after }, 100);
    for (let count = 1; count <= 32; count++) {
      port.call();
      await until("the connection", () => port.connections.length === count, { intervalMs: 5 });
      nowMs += 1000;
    }
    expect((await once(port.call(), "error"))[0].code).toBe("ECONNREFUSED");
    for (const fire of timers.splice(0)) fire();
    await until("the port to open again", () => port.call() && port.connections.length > 32);
    expect(port.connections[0].signal.aborted).toBe(false);
  });
});
