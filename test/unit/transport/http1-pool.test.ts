import { expect, test } from "bun:test";
import { IdleSockets } from "../../../src/transport/http1-pool.ts";

const [heartbeat, call, watch] = ["heartbeat", "call", "watch"].map((kind) => ({ kind }));

function afterFirstHeartbeat() {
  const closed = [];
  const idle = new IdleSockets("first", (socket) => closed.push(socket) && idle.forget(socket));
  const beat = () => idle.put(heartbeat, idle.take(heartbeat));
  beat();
  return { idle, closed, beat };
}

test("the heartbeat's socket is lent to no other request", () => {
  const { idle } = afterFirstHeartbeat();
  expect([call, watch, heartbeat].map((request) => idle.take(request))).toEqual([undefined, undefined, "first"]);
});

test("calls share one spare socket", () => {
  const { idle, closed } = afterFirstHeartbeat();
  for (const socket of ["second", "third"]) idle.put(call, socket);
  expect([idle.take(call), closed]).toEqual(["second", ["third"]]);
});

test("the spare is closed once it has been idle from one heartbeat to the next", () => {
  const { idle, closed, beat } = afterFirstHeartbeat();
  idle.put(call, "second");
  beat();
  expect(closed).toEqual([]);
  beat();
  expect([closed, idle.take(call)]).toEqual([["second"], undefined]);
});
