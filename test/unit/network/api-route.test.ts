import { expect, test } from "bun:test";
import { once } from "node:events";
import { createServer } from "node:net";
import { createServer as createTlsServer } from "node:tls";
import { ApiRouteFollower } from "../../../src/network/api-route.ts";
import { Topic } from "../../../src/system/async.ts";
import { realClock } from "../../../src/system/clock.ts";
import { Authority } from "../../support/pki.ts";
import { service } from "./examples.ts";

const authority = await Authority.create();
const serving = async (hosts) => createTlsServer(await authority.issue("CN=server", { hosts }));

async function follow(server, proxy) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  const current = {
    server: new URL(`https://api.example:${server.address().port}`),
    attempt: { config: { endpoint: { proxy } } },
    connection: { remoteAddress: "127.0.0.1" },
  };
  const state = { value: {}, update: async (change) => void Object.assign(state.value, change) };
  const store = { changed: new Topic(), services: new Map([["default/kubernetes", service("kubernetes")]]) };
  const system = { clock: realClock(), random: Math.random };
  const follower = new ApiRouteFollower({ system, link: { current, connected: new Topic() }, store, state });
  const stop = new AbortController();
  follower.run(stop.signal).catch(() => {});
  const { KUBERNETES_SERVICE_HOST } = await follower.variables();
  stop.abort();
  server.close();
  return [follower.address?.ip, KUBERNETES_SERVICE_HOST];
}

test("a server with a name that also answers for the Service's address is reached by the Service", async () => {
  expect(await follow(await serving(["api.example", "10.96.0.5"]))).toEqual(["127.0.0.1", undefined]);
});

test.each([
  ["a balancer that shows another certificate", () => serving(["other.example"]), undefined],
  ["a balancer that hangs up without a name", () => createServer((socket) => socket.destroy()), undefined],
  ["a proxy", () => serving(["10.96.0.5"]), new URL("http://127.0.0.1:1")],
])("behind %s pods are given the server's name", async (_, server, proxy) => {
  expect(await follow(await server(), proxy)).toEqual([undefined, "api.example"]);
});
