/** What a poweroff does to pods. `npm run device` has the same under systemd. */
import { expect, test } from "bun:test";
import { shutDownIfGoingDown } from "../../../src/agent/shutdown.ts";
import { sleep } from "../../../src/system/async.ts";
import { condition, type Json } from "../../support/api.ts";
import { MINUTE, SECOND } from "../world/time.ts";
import { PodWorld } from "./pod-world.ts";

const HOOK = { lifecycle: { preStop: { exec: { command: ["bye"] } } } };
const running = (fields: Json): Json => ({ containers: [{ name: "main", image: "app:1", ...fields }] });
const DEAF = { terminationGracePeriodSeconds: 300, ...running({ command: ["deaf"] }) };
const POLICIES = Object.fromEntries(["Always", "OnFailure", "Never"].map((name) => [name, { restartPolicy: name }]));

async function withPods(specs: Record<string, Json>, flags: string[] = []): Promise<PodWorld> {
  const podWorld = await PodWorld.ready({ flags });
  for (const [name, spec] of Object.entries(specs)) podWorld.excused.add((await podWorld.run(name, spec)).metadata.uid);
  await podWorld.world.run(10 * SECOND);
  return podWorld;
}

/** Gives after how many seconds each pod had stopped, and all was `over`. */
async function shutDown({ world, runtime, workloads }: PodWorld): Promise<Record<string, number>> {
  const startMs = world.time.elapsedMs;
  const seconds: Record<string, number> = {};
  const note = (name: string): void => {
    seconds[name] ??= Math.floor((world.time.elapsedMs - startMs) / SECOND);
  };
  const containers = runtime.running();
  world.time.checks.push(() => {
    for (const { state, labels } of containers) if (state === "exited") note(labels["io.kubernetes.pod.name"]);
  });
  workloads.shutDown().then(() => note("over"));
  await world.until("the shutdown to end", () => "over" in seconds, 5 * MINUTE);
  return seconds;
}

function reboot({ world }: PodWorld): void {
  world.device.cutPower();
  world.device.boot();
}

test("ordinary pods have 20 s or their own grace period, and critical ones then have 10 s", async () => {
  const podWorld = await withPods({
    critical: { ...DEAF, priority: 2_000_001_000 },
    deaf: DEAF,
    brief: { ...DEAF, terminationGracePeriodSeconds: 5 },
    hooked: running(HOOK),
  });
  expect(await shutDown(podWorld)).toEqual({ hooked: 0, brief: 5, deaf: 20, critical: 30, over: 30 });
  expect(podWorld.runtime.execs).toEqual(["main bye"]);
  expect(condition(podWorld.world.node, "Ready")).toMatchObject({ status: "False", message: "node is shutting down" });
});

test.each(["online", "offline"])("a shutdown that comes as the agent starts %s still runs the hooks", async (how) => {
  const podWorld = await withPods({ hooked: running(HOOK) });
  const { world, workloads: before } = podWorld;
  if (how === "offline") world.wire.partition();
  const mount = world.disk.mount.bind(world.disk);
  world.disk.mount = (clock, off) => {
    const disk = mount(clock, off);
    return { ...disk, read: (...args) => sleep(clock, 50, off).then(() => disk.read(...args)) };
  };
  podWorld.killAgent();
  world.device.boot();
  while (podWorld.workloads === before) await world.run(1);
  expect(await shutDown(podWorld)).toMatchObject({ hooked: 0 });
  expect(podWorld.runtime.execs).toEqual(["main bye"]);
});

test("a busy systemd is waited for, and asked again if its SIGTERM has ended the question", async () => {
  const { world, runtime } = await withPods({ hooked: running(HOOK) });
  const { clock, agent } = world.device;
  const killed = [{ exit: "SIGTERM", stdout: "" }];
  const answer = { exit: 0, stdout: "7 shutdown.target start" };
  const run = async (_, signal) => killed.pop() ?? sleep(clock, 12 * SECOND, signal).then(() => answer);
  const opened = { agent, settings: { shutdownGracePeriod: 30 * SECOND }, log: { info() {}, warn() {} } };
  const told: string[] = [];
  const notify = (assignments: string[]): void => void told.push(...assignments);
  void shutDownIfGoingDown(opened, { clock, run, env: {} }, notify, new AbortController().signal);
  await world.run(SECOND);
  expect(told).toEqual(["EXTEND_TIMEOUT_USEC=25000000"]);
  await world.run(15 * SECOND);
  expect(runtime.execs).toEqual(["main bye"]);
});

test("a shorter grace period leaves critical pods a third, and also hurries a pod that is being deleted", async () => {
  const podWorld = await withPods({ leaving: DEAF, critical: { ...DEAF, priority: 2e9 } }, [
    "--shutdown-grace-period=9s",
  ]);
  podWorld.delete("leaving");
  await podWorld.world.run(SECOND);
  expect(await shutDown(podWorld)).toEqual({ leaving: 6, critical: 9, over: 9 });
});

test.each(["online", "offline", "on a full disk"])(
  "pods that exit with 0 %s return after the boot, and one that may not restart fails",
  async (how) => {
    const podWorld = await withPods(POLICIES);
    const { world, runtime } = podWorld;
    const heal = how === "offline" ? world.wire.partition() : undefined;
    world.disk.full = how === "on a full disk";
    const shownExits = new Set<number>();
    world.server.objects.changed.subscribe(({ object }) => {
      if (object.metadata.name === "OnFailure")
        shownExits.add(object.status.containerStatuses[0].state.terminated?.exitCode);
    });
    expect((await shutDown(podWorld)).over).toBeLessThan(2);
    await world.run(5 * SECOND);
    world.disk.full = false;
    reboot(podWorld);
    await world.until("two to run", () => runtime.running().length === 2, MINUTE);
    heal?.();
    await world.run(2 * MINUTE);
    expect(Object.keys(POLICIES).map((name) => podWorld.pod(name).status.phase)).toEqual([
      "Running",
      "Running",
      "Failed",
    ]);
    // After an exit with 0, the API server would refuse any later status that shows it running.
    expect([world.isReady, shownExits.has(0)]).toEqual([true, false]);
  },
);

/** Deletes the pod, and gives the last phase that the cluster saw. */
async function finalPhase(podWorld: PodWorld, name: string): Promise<string | undefined> {
  let phase: string | undefined;
  podWorld.world.server.objects.changed.subscribe(({ object }) => {
    if (object.metadata.name === name) phase = object.status.phase;
  });
  podWorld.delete(name);
  await podWorld.world.until("it to go", () => !podWorld.pod(name), MINUTE);
  return phase;
}

test.each([
  ["OnFailure", "during the shutdown"],
  ["OnFailure", "while the device is off"],
  ["Always", "during the shutdown"],
  ["Always", "while the device is off"],
])("a pod that restarts %s and is deleted %s fails, though it exited with 0", async (policy, when) => {
  const podWorld = await withPods({ app: POLICIES[policy] });
  await shutDown(podWorld);
  if (when === "while the device is off") reboot(podWorld);
  expect(await finalPhase(podWorld, "app")).toBe("Failed");
});

test("a pod that always restarts fails if it is deleted while the device is off, though a full disk stored nothing", async () => {
  const podWorld = await withPods({ app: POLICIES.Always });
  podWorld.world.disk.full = true;
  await shutDown(podWorld);
  reboot(podWorld);
  expect(await finalPhase(podWorld, "app")).toBe("Failed");
});

test("a pod that has returned after the boot succeeds when it is deleted and exits with 0", async () => {
  const podWorld = await withPods({ app: POLICIES.Always });
  await shutDown(podWorld);
  reboot(podWorld);
  await podWorld.world.run(MINUTE);
  expect(await finalPhase(podWorld, "app")).toBe("Succeeded");
});

test("a pod that always restarts keeps its hook on a full disk", async () => {
  const podWorld = await withPods({ hooked: running(HOOK) });
  podWorld.world.disk.full = true;
  await shutDown(podWorld);
  expect(podWorld.runtime.execs).toEqual(["main bye"]);
});

test("a power cut at any moment of a shutdown makes no success of an exit that it caused", async () => {
  for (let afterMs = 0; afterMs <= 400; afterMs += 40) {
    const podWorld = await withPods(POLICIES);
    const { world } = podWorld;
    podWorld.workloads.shutDown().catch(() => {});
    await world.run(afterMs);
    reboot(podWorld);
    await world.run(MINUTE);
    expect([podWorld.isReady("OnFailure"), podWorld.pod("Never").status.phase]).toEqual([true, "Failed"]);
  }
});

test("a pod that had not started, or that comes during the shutdown, runs after the boot though it may not restart", async () => {
  const podWorld = await withPods({ deaf: DEAF });
  const { world } = podWorld;
  podWorld.host.missingPaths.add("/late");
  const volumes = [{ name: "v", hostPath: { path: "/late", type: "Directory" } }];
  podWorld.create("waiting", {
    ...POLICIES.Never,
    volumes,
    ...running({ volumeMounts: [{ name: "v", mountPath: "/v" }] }),
  });
  await world.run(5 * SECOND);
  world.time.after(SECOND, () => podWorld.create("late", POLICIES.Never));
  await shutDown(podWorld);
  expect([...podWorld.starts.keys()]).toEqual(["deaf"]);
  podWorld.host.missingPaths.clear();
  reboot(podWorld);
  await world.until("both to be Ready", () => podWorld.isReady("waiting") && podWorld.isReady("late"), MINUTE);
});

test("neither a network plugin that fails nor a runtime that is down holds a shutdown up", async () => {
  const failing = await withPods({ app: {} });
  failing.runtime.fault = (method) => method === "StopPodSandbox" && "the network plugin cannot reach its server";
  expect((await shutDown(failing)).over).toBeLessThan(3);
  const down = await withPods({ app: {} });
  down.runtime.up = false;
  await down.world.run(15 * SECOND);
  expect((await shutDown(down)).over).toBeLessThan(2);
});
