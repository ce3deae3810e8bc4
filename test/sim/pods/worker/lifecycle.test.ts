/** How pods start and end when the agent is killed and the runtime misbehaves. */
import { expect, test } from "bun:test";
import { seal } from "../../../../src/pods/checkpoint/envelope.ts";
import type { Json } from "../../../support/api.ts";
import { systemError } from "../../world/disk.ts";
import { DAY, MINUTE, SECOND } from "../../world/time.ts";
import { NAME, ROOT } from "../../world/world.ts";
import { PODS, PodWorld } from "../pod-world.ts";

const NEVER = { restartPolicy: "Never" };
const BRIEF = ["exit", "0", "100"];
const box = (name: string, fields: Json = {}): Json => ({ name, image: "app:1", ...fields });

/** Restarts the agent, or the whole device, this long into the next call of StartContainer. */
function cutStart(podWorld: PodWorld, afterMs: number, how: "kill" | "power" = "kill"): void {
  const { world, runtime } = podWorld;
  const unsubscribe = runtime.called.subscribe((method) => {
    if (method !== "StartContainer") return;
    unsubscribe();
    world.time.after(afterMs, () => {
      if (how === "kill") podWorld.killAgent();
      else world.device.cutPower();
      world.device.boot();
    });
  });
}

async function untilOver(podWorld: PodWorld, name: string): Promise<Json> {
  await podWorld.world.until("over", () => /Succeeded|Failed/.test(podWorld.pod(name).status.phase), 2 * MINUTE);
  return podWorld.pod(name).status;
}

test.each([
  ["before the runtime has made its task", 50, "Succeeded", 1],
  ["after its program has begun, and before the runtime has recorded that", 140, "Failed", 1],
  ["after its start", 160, "Succeeded", 1],
])("a container that may not restart runs once though the agent is killed %s", async (_, afterMs, phase, runs) => {
  const podWorld = await PodWorld.ready();
  cutStart(podWorld, afterMs);
  podWorld.create("once", NEVER, BRIEF);
  expect([(await untilOver(podWorld, "once")).phase, podWorld.starts.get("once")?.length]).toEqual([phase, runs]);
});

test("a container that may not restart does not run again after a power cut that left the runtime with no record of its start", async () => {
  const podWorld = await PodWorld.ready();
  cutStart(podWorld, 140, "power");
  podWorld.create("once", NEVER, BRIEF);
  expect([(await untilOver(podWorld, "once")).phase, podWorld.starts.get("once")?.length]).toEqual(["Failed", 1]);
});

test("a program that is missing is a failure, and is not taken for a start that was cut short", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const containers = [box("a", { command: ["missing"] }), box("main")];
  podWorld.create("half", { ...NEVER, containers });
  await world.run(MINUTE);
  const ids = [...runtime.containers.keys()];
  podWorld.killAgent();
  world.wire.partition();
  world.device.boot();
  await world.run(MINUTE);
  expect(podWorld.pod("half").status.containerStatuses[0].state.terminated.reason).toBe("StartError");
  expect([...runtime.containers.keys()]).toEqual(ids);
});

test.each(["Never", "Always"])(
  "under %s, a cut start that cannot be removed is followed by the next attempt",
  async (restartPolicy) => {
    const podWorld = await PodWorld.ready();
    const { world, runtime } = podWorld;
    runtime.fault = (method) => method === "RemoveContainer" && "cannot delete the task";
    cutStart(podWorld, 50);
    await podWorld.run("app", { restartPolicy });
    expect(podWorld.starts.get("app")).toHaveLength(1);
    await world.until("shown", () => world.problems.includes("pod-cleanup-failing"), SECOND);
    runtime.fault = () => false;
    runtime.stuck.clear();
    await world.until("cleared", () => runtime.containers.size === 1 && world.problems.length === 0, 2 * MINUTE);
  },
);

test("a pod whose network cannot be given back is deleted all the same, and what is left shows until it can go", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app");
  for (const id of runtime.sandboxes.keys()) runtime.stuck.add(id);
  podWorld.delete("app");
  await world.until("deleted", () => !podWorld.pod("app"), 10 * SECOND);
  podWorld.killAgent();
  world.device.boot();
  await world.run(MINUTE);
  expect(world.status.problems).toMatchObject([
    { code: "pod-cleanup-failing", message: expect.stringContaining("default/app") },
  ]);
  expect(world.status.pods).toEqual([]);
  runtime.stuck.clear();
  await world.until("cleared", () => podWorld.isClean && world.problems.length === 0, 2 * MINUTE);
});

test("a network plugin that hangs holds a deletion back for 30 s, and is shown meanwhile", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app");
  runtime.slowMs.StopPodSandbox = 100 * SECOND;
  podWorld.delete("app");
  await world.until("deleted", () => !podWorld.pod("app"), 35 * SECOND);
  expect(world.problems).toEqual(["pod-cleanup-failing"]);
  await world.until("cleared", () => podWorld.isClean && world.problems.length === 0, 2 * MINUTE);
});

test("a sandbox that is never finished is a problem, also once its pod is being deleted", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  runtime.slowMs.RunPodSandbox = 200 * SECOND;
  podWorld.create("app");
  await world.until("shown", () => world.problems.includes("pod-not-starting"), 35 * SECOND);
  podWorld.delete("app");
  await world.run(MINUTE);
  expect(world.problems).toEqual(["pod-not-starting"]);
  await world.until("cleared", () => !podWorld.pod("app") && world.problems.length === 0, 3 * MINUTE);
});

test.each([
  ["refuses", { status: 403 }],
  ["does not answer for", { delayMs: 60 * MINUTE }],
])("a static pod whose mirror the API server %s is a problem, until it is taken", async (_, fault) => {
  const { world } = await PodWorld.ready({ flags: ["--pod-manifest-path=/manifests"] });
  const heal = world.server.inject(({ method, path }) => method === "POST" && path.startsWith(PODS) && fault);
  const manifest = { apiVersion: "v1", kind: "Pod", metadata: { name: "a" }, spec: { containers: [box("main")] } };
  world.disk.put("/manifests/a.json", JSON.stringify(manifest));
  await world.run("status" in fault ? MINUTE : 3 * MINUTE);
  expect(world.status.problems).toMatchObject([
    { code: "mirror-pod-refused", message: expect.stringContaining(`default/a-${NAME}`) },
  ]);
  heal();
  await world.until("mirrored", () => world.server.objects.get(`${PODS}/a-${NAME}`), 5 * MINUTE);
  await world.until("cleared", () => world.problems.length === 0, 10 * SECOND);
});

test("a pod that cannot start is a problem, until it does", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  podWorld.create("early", { containers: [box("main", { envFrom: [{ secretRef: { name: "s" } }] })] });
  await world.run(10 * SECOND);
  expect(world.status.problems).toMatchObject([
    { code: "pod-not-starting", message: expect.stringContaining('secret "s" not found') },
  ]);
  world.server.objects.put("/api/v1/namespaces/default/secrets/s", { metadata: { name: "s" } });
  await world.until("Ready", () => podWorld.isReady("early") && world.problems.length === 0, MINUTE);
});

test("a pod whose status the API server refuses is a problem", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const heal = world.server.inject(({ path }) => path.endsWith("/pods/app/status") && { status: 422 });
  podWorld.create("app");
  await world.until("shown", () => world.problems.includes("request-refused"), MINUTE);
  heal();
  await world.until("Ready", () => podWorld.isReady("app") && world.problems.length === 0, 2 * MINUTE);
});

test("a worker that keeps failing is a problem and an Event", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  runtime.fault = (method) => method === "PodSandboxStatus" && "its store is damaged";
  podWorld.create("app");
  await world.run(20 * SECOND);
  expect(world.problems).toEqual(["pod-sync-failing"]);
  expect(world.server.objects.under("/api/v1/namespaces/default/events").map(({ reason }) => reason)).toContain(
    "FailedSync",
  );
  runtime.fault = () => false;
  await world.until("Ready", () => podWorld.isReady("app") && world.problems.length === 0, MINUTE);
});

test("a sidecar's preStop hook starts at once, and it stops after a container that ignores SIGTERM", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const side = box("side", { restartPolicy: "Always", lifecycle: { preStop: { exec: { command: ["bye"] } } } });
  await podWorld.run("app", { initContainers: [side], containers: [box("main", { command: ["deaf"] })] });
  podWorld.delete("app");
  await world.run(29 * SECOND);
  expect([runtime.execs, runtime.running().length]).toEqual([["side bye"], 2]);
  await world.until("deleted", () => !podWorld.pod("app"), 5 * SECOND);
  expect(runtime.execs).toHaveLength(1);
});

test("a static pod keeps its mirror while it stops, and comes back though its last sandbox cannot be removed", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--pod-manifest-path=/manifests"] });
  const { world, runtime } = podWorld;
  const spec = { terminationGracePeriodSeconds: 20, containers: [box("main", { command: ["deaf"] })] };
  const manifest = JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata: { name: "a" }, spec });
  const mirror = (): Json => world.server.objects.get(`${PODS}/a-${NAME}`);
  world.disk.put("/manifests/README", "Manifests go here.");
  world.disk.put("/manifests/a.json", manifest);
  await world.until("mirrored", () => mirror() && runtime.running().length === 1, MINUTE);
  for (const id of runtime.sandboxes.keys()) runtime.stuck.add(id);
  world.disk.put("/manifests/a.json", undefined);
  await world.until("without its mirror", () => !mirror(), MINUTE);
  expect(runtime.running()).toEqual([]);
  await world.run(MINUTE);
  world.disk.put("/manifests/a.json", manifest);
  await world.until("back", () => runtime.running().length === 1, MINUTE);
});

test("a cgroup that no pod owns is removed, unless something runs in it", async () => {
  const podWorld = PodWorld.off();
  podWorld.runtime.cgroups.add("left-behind").add("busy");
  podWorld.host.processes.set("busy", 1);
  podWorld.world.device.boot();
  const { metadata } = await podWorld.run("app");
  await podWorld.world.run(2 * MINUTE);
  expect([...podWorld.runtime.cgroups]).toEqual(["busy", metadata.uid]);
});

test("a stored pod with a kind of volume that this version lacks is refused by name", async () => {
  const podWorld = PodWorld.off();
  const { world, runtime } = podWorld;
  const containers = [box("main", { volumeMounts: [{ name: "v", mountPath: "/v" }] })];
  const pod = podWorld.create("future", { volumes: [{ name: "v", csi: { driver: "d" } }], containers });
  world.disk.put(`${ROOT}/checkpoint/${pod.metadata.uid}.json`, seal({ pod }));
  const heal = world.wire.partition();
  world.device.boot();
  await world.run(MINUTE);
  heal();
  expect((await untilOver(podWorld, "future")).message).toEndWith("spec.volumes[0].csi (the driver d)");
  expect(runtime.sandboxes.size).toBe(0);
});

test("a crash is acted on at once where the runtime tells of exits, and an idle runtime is then rarely asked", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app");
  for (const up of [false, true]) {
    runtime.up = up;
    await world.run(15 * SECOND);
  }
  const before = runtime.calls;
  await world.run(MINUTE);
  expect(runtime.calls - before).toBeLessThan(25);
  runtime.exit(runtime.running()[0], 1);
  await world.until("restarted", () => runtime.running().length === 1, 300);
});

test("a clock that is years ahead at an offline boot puts no pod past its deadline", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app", { activeDeadlineSeconds: 3600 });
  await world.run(MINUTE);
  world.wire.partition();
  world.device.cutPower();
  world.device.boot(1000 * DAY);
  await world.run(10 * MINUTE);
  expect(runtime.running()).toHaveLength(1);
});

test("a static pod that first starts in 1970 gets its start time, and its whole deadline, once the date is known", async () => {
  const podWorld = PodWorld.off({ flags: ["--pod-manifest-path=/manifests"] });
  const { world, runtime } = podWorld;
  const spec = { activeDeadlineSeconds: 900, containers: [box("main")] };
  world.disk.put("/manifests/a.json", JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata: { name: "a" }, spec }));
  const heal = world.wire.partition();
  const bootedMs = world.time.dateMs;
  world.device.boot(-bootedMs);
  await world.run(5 * MINUTE);
  heal();
  await world.run(9 * MINUTE);
  expect(runtime.running()).toHaveLength(1);
  expect(Date.parse(podWorld.pod(`a-${NAME}`).status.startTime)).toBeWithin(bootedMs - 5000, bootedMs + 5000);
  await world.until("stopped", () => runtime.running().length === 0, 2 * MINUTE);
});

test("a container that may not restart waits until its start can be stored", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const mend = world.disk.writing.subscribe(() => {
    throw systemError("EIO");
  });
  podWorld.create("once", NEVER, BRIEF);
  await world.run(3 * MINUTE);
  expect([podWorld.starts.get("once"), [...new Set(world.problems)]]).toEqual([
    undefined,
    ["state-unwritable", "pod-not-starting", "checkpoint-unwritable"],
  ]);
  mend();
  expect((await untilOver(podWorld, "once")).phase).toBe("Succeeded");
});

test("a postStart hook that holds its pod back for minutes is a problem until it returns", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const lifecycle = { postStart: { sleep: { seconds: 300 } } };
  podWorld.create("held", { terminationGracePeriodSeconds: 600, containers: [box("main", { lifecycle })] });
  await world.run(MINUTE);
  expect(world.problems).toEqual([]);
  await world.run(2 * MINUTE);
  expect([podWorld.isReady("held"), world.problems]).toEqual([false, ["pod-not-starting"]]);
  await world.run(3 * MINUTE);
  expect([podWorld.isReady("held"), world.problems]).toEqual([true, []]);
});

test("a start that fails counts as a run though the runtime deletes its container, as CRI-O does", async () => {
  const podWorld = await PodWorld.ready();
  podWorld.runtime.deletesFailedStarts = true;
  podWorld.excused.add(podWorld.create("once", NEVER, ["missing"]).metadata.uid);
  podWorld.create("always", {}, ["missing"]);
  await podWorld.world.run(2 * MINUTE);
  const [once, always] = ["once", "always"].map((name) => podWorld.pod(name).status);
  expect(once).toMatchObject({
    phase: "Failed",
    containerStatuses: [{ restartCount: 0, state: { terminated: { reason: "StartError" } } }],
  });
  expect(always.containerStatuses).toMatchObject([
    { restartCount: 4, state: { waiting: { reason: "CrashLoopBackOff" } } },
  ]);
});

test("once the grace period is over, sidecars that ignore SIGTERM get it together, and 2 s", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const initContainers = [..."abcd"].map((name) => box(name, { restartPolicy: "Always", command: ["deaf"] }));
  await podWorld.run("app", { initContainers, containers: [box("main", { command: ["deaf"] })] });
  const deletionTimestamp = new Date(world.time.dateMs).toISOString();
  world.server.objects.patch(`${PODS}/app`, { metadata: { deletionTimestamp, deletionGracePeriodSeconds: 3 } });
  await world.run(4900);
  expect(runtime.running().map(({ metadata }) => metadata.name)).toEqual([..."abcd"]);
  await world.run(600);
  expect(runtime.running()).toEqual([]);
});

test("reading the status, however often, changes nothing that the agent does", async () => {
  const digestOf = async (reads: boolean): Promise<number> => {
    const podWorld = await PodWorld.ready();
    const { world } = podWorld;
    world.time.checks.push(() => void (reads && podWorld.workloads.summaries() && podWorld.workloads.podList()));
    podWorld.create("job", NEVER, BRIEF);
    podWorld.create("crashing", {}, ["exit", "1", "1500"]);
    await world.run(MINUTE);
    return Bun.hash.crc32(JSON.stringify(world.server.objects.under(PODS).map(({ status }) => status)), world.digest);
  };
  expect(await digestOf(true)).toBe(await digestOf(false));
});
