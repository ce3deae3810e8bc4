/** A node API on loopback, with real TLS and files. The API server and the runtime are stand-ins that can fail. */
import { readdirSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { parseArguments } from "../../../src/config/arguments.ts";
import { loadSettings, SETTING_FLAGS } from "../../../src/config/settings.ts";
import { ProblemBoard } from "../../../src/problems/board.ts";
import { NodeApi } from "../../../src/server/node-api.ts";
import { realClock } from "../../../src/system/clock.ts";
import { createLog } from "../../../src/system/log.ts";
import { Loops } from "../../../src/system/loops.ts";
import { realSystem } from "../../../src/system/system.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Authority } from "../../support/pki.ts";
import { freePort, listen } from "../../support/ports.ts";

export const ca = await Authority.create();
export const admin = await ca.issue("O=admins, CN=admin");
export const openFiles = () => readdirSync("/proc/self/fd").length;

/** The real clock, which can also be made to skip ahead. */
export function skippingClock() {
  const real = realClock();
  const timers = new Set<{ dueMs: number; fire(): void }>();
  let skippedMs = 0;
  const clock = {
    monotonicMs: () => real.monotonicMs() + skippedMs,
    wallMs: () => real.wallMs() + skippedMs,
    uptimeMs: () => real.monotonicMs() + skippedMs,
    isSynchronised: () => false,
    after(delayMs, action) {
      const cancel = () => {
        cancelReal();
        timers.delete(timer);
      };
      const fire = () => {
        cancel();
        action();
      };
      const timer = { dueMs: clock.monotonicMs() + delayMs, fire };
      const cancelReal = real.after(delayMs, fire);
      timers.add(timer);
      return cancel;
    },
    skip(ms) {
      skippedMs += ms;
      for (const timer of [...timers]) if (timers.has(timer) && timer.dueMs <= clock.monotonicMs()) timer.fire();
    },
  };
  return clock;
}

export async function startRig(flags: string[] = [], overrides = {}) {
  const stop = new AbortController();
  const clock = skippingClock();
  const system = { ...realSystem(), clock };
  const [folder, port] = [tempDir("serving"), await freePort()];
  await Bun.write(join(folder, "config.yaml"), "");
  const usual = [
    `--config=${folder}/config.yaml`,
    `--root-dir=${folder}`,
    "--hostname-override=edge",
    "--address=127.0.0.1",
    `--port=${port}`,
  ];
  const settings = await loadSettings(parseArguments([...usual, ...flags], SETTING_FLAGS), system);
  const log = createLog(clock, (line) => rig.logged.push(line), { format: "text", debug: true, journal: false });

  const streaming = createServer().on("upgrade", (request, socket) => {
    rig.upgrades.push({ request, socket });
    socket.on("error", () => {});
    if (rig.runtimeRefuses) return void socket.write("HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\nno");
    socket.write(`HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n${rig.greeting}`);
    socket.pipe(socket);
  });
  const streamingUrl = `http://127.0.0.1:${await listen(streaming)}/session`;
  const run = { id: "c1", state: "running", logPath: join(folder, "0.log"), startedAtMs: 1000 };
  const pod = {
    namespace: "ns",
    name: "web",
    uid: "u1",
    sandboxId: "s1",
    containers: [{ name: "main", current: run }],
  };
  const context = {
    ...{ settings, system, log, nowMs: clock.wallMs, nodeIps: () => rig.ips, clusterCa: () => ca.cert },
    hasOtherIssuer: () => false,
    isDateKnown: () => true,
    loops: new Loops(clock, log, stop.signal),
    problems: new ProblemBoard(clock, log),
    pods: {
      find: (namespace, name) => (`${namespace}/${name}` === "ns/web" ? pod : undefined),
      all: () => [pod],
      podList: () => ({ items: [] }),
      statsSources: () => ({ cgroup: "/none", pods: [] }),
    },
    api: {
      async call({ body: { spec } }) {
        rig.reviews.push(spec);
        await rig.beforeReview();
        if (!spec.token) return { status: { allowed: spec.groups.includes("admins") } };
        return {
          status: spec.token.startsWith("good")
            ? { authenticated: true, user: { username: "robot", groups: ["admins"] } }
            : { user: {} },
        };
      },
    },
    runtime: {
      async call(method, request) {
        rig.runtimeCalls.push([method, request]);
        if (method === "ListContainerStats") throw new Error("the runtime is down");
        return { url: streamingUrl };
      },
    },
    ...overrides,
  };
  const rig = {
    ...{ port, folder, clock, run, problems: context.problems, nodeApi: new NodeApi(context, stop.signal) },
    ...{ ips: ["127.0.0.1"], logged: [], reviews: [], runtimeCalls: [], upgrades: [], runtimeRefuses: false },
    greeting: "hello ",
    beforeReview: async () => {},
    [Symbol.dispose]() {
      stop.abort();
      streaming.close();
      for (const { socket } of rig.upgrades) socket.destroy();
    },
  };
  await rig.nodeApi.start();
  return rig;
}
