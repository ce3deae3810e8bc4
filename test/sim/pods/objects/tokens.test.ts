import { expect, test } from "bun:test";
import { textIn } from "../../world/disk.ts";
import { HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

const withToken = (fields = {}) => ({
  volumes: [{ name: "v", projected: { sources: [{ serviceAccountToken: { path: "token", ...fields } }] } }],
  containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
});
const token = (podWorld) => [...podWorld.host.volumes.values()][0]?.token;
const storedTokens = ({ world }) =>
  [...world.disk.live.keys()].flatMap((path) => textIn(world.disk.live, path)?.match(/"token-\d+"/g) ?? []);
const forecasts = ({ world }) => Object.fromEntries(world.status.pods.map(({ name, offline }) => [name, offline]));

/** Every container that starts while `isLacking` holds exits a second later. */
function crashWhile({ world, runtime }, isLacking) {
  runtime.started.subscribe((container) => {
    if (isLacking()) world.time.after(SECOND, () => runtime.exit(container, 1));
  });
}

function rebootOffline({ world }) {
  const heal = world.wire.partition();
  world.device.cutPower();
  world.device.boot();
  return heal;
}

test("a pod that mounts a token is not promised to survive, and no token is stored by default", async () => {
  const podWorld = await PodWorld.ready();
  await podWorld.run("plain", { dnsPolicy: "Default" });
  await podWorld.run("client", withToken());
  await podWorld.world.run(MINUTE);
  expect(forecasts(podWorld)).toEqual({
    plain: { starts: true, survives: true },
    client: { starts: true, survives: false, reason: expect.stringMatching(/may need its token/) },
  });
  expect(storedTokens(podWorld)).toEqual([]);
});

test("with checkpointSecrets the newest token is there after an offline reboot, and goes with its pod", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--checkpoint-secrets"] });
  const { world, runtime } = podWorld;
  await podWorld.run("client", withToken());
  await world.run(HOUR);
  expect(storedTokens(podWorld)).toEqual(['"token-2"']);
  expect(forecasts(podWorld).client).toMatchObject({ survives: false, reason: expect.stringMatching(/API server/) });
  const atStart = [];
  runtime.started.subscribe(() => atStart.push(token(podWorld)));
  const heal = rebootOffline(podWorld);
  await world.run(MINUTE);
  expect(atStart).toEqual(["token-2"]);
  heal();
  await world.until("a fresh token", () => token(podWorld) === "token-3", MINUTE);
  podWorld.delete("client");
  await world.until("no stored token", () => storedTokens(podWorld).length === 0, MINUTE);
});

test.each([20, 21, 22, 23])("after %d minutes with no token, one start follows the token at once", async (minutes) => {
  const podWorld = await PodWorld.ready();
  const { world, starts } = podWorld;
  await podWorld.run("client", withToken());
  await world.run(MINUTE);
  crashWhile(podWorld, () => !token(podWorld));
  const heal = rebootOffline(podWorld);
  await world.run(minutes * MINUTE);
  const before = starts.get("client").length;
  expect(before).toBeWithin(8, 14);
  heal();
  await world.until("the token", () => token(podWorld), MINUTE);
  await world.until("Ready", () => podWorld.isReady("client"), 3 * SECOND);
  expect(starts.get("client")).toHaveLength(before + 1);
});

test("a token that is refused for a while, with the link up, ends the back-off too", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  await podWorld.run("client", withToken());
  await world.run(MINUTE);
  crashWhile(podWorld, () => !token(podWorld));
  const allow = world.server.inject(({ path }) => path.endsWith("/token") && { status: 403 });
  world.device.cutPower();
  world.device.boot();
  await world.run(21 * MINUTE);
  allow();
  await world.until("the token", () => token(podWorld), 2 * MINUTE);
  await world.until("Ready", () => podWorld.isReady("client"), 3 * SECOND);
});

test("the link's return ends the back-off of a pod that crashed without it, and of no other", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime, starts } = podWorld;
  const { metadata } = await podWorld.run("client");
  let isCut = true;
  crashWhile(podWorld, () => isCut);
  let heal = world.wire.partition();
  runtime.exit(runtime.running(metadata.uid)[0], 1);
  await world.run(22 * MINUTE);
  isCut = false;
  heal();
  await world.until("Ready", () => podWorld.isReady("client"), 30 * SECOND);

  podWorld.create("broken", {}, ["exit", "1", "1000"]);
  await world.until("a long back-off", () => starts.get("broken")?.length === 8, HOUR);
  await world.run(10 * SECOND);
  heal = world.wire.partition();
  await world.run(2 * MINUTE);
  heal();
  await world.run(2 * MINUTE);
  expect(starts.get("broken")).toHaveLength(8);
});
