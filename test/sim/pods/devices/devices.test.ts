/** Devices over minutes and hours, and plugins that misbehave. */
import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { TestPlugin } from "../../../support/device-plugin.ts";
import { systemError } from "../../world/disk.ts";
import { HOUR, MINUTE, SECOND } from "../../world/time.ts";
import { NAME, ROOT } from "../../world/world.ts";
import { PODS, PodWorld } from "../pod-world.ts";

const RADIO = "example.com/radio";

function box(count: number, fields: Json = {}, resource = RADIO): Json {
  return { name: "main", image: "app:1", resources: { limits: { [resource]: String(count) } }, ...fields };
}
const asking = (count = 1, resource = RADIO): Json => ({ containers: [box(count, {}, resource)] });

function counts({ world }: PodWorld, resource = RADIO): string {
  return `${world.node.status.capacity[resource]}/${world.node.status.allocatable[resource]}`;
}

/** What each running container was given, by "POD/CONTAINER". */
function given({ runtime }: PodWorld): Record<string, string> {
  const entry = ({ labels, metadata, envs }: Json): string[] => [
    `${labels["io.kubernetes.pod.name"]}/${metadata.name}`,
    envs.find(({ key }: Json) => key === "GIVEN")?.value,
  ];
  return Object.fromEntries(runtime.running().map(entry));
}

async function withPlugin(ids = "ab", options = {}): Promise<{ podWorld: PodWorld; plugin: TestPlugin }> {
  const podWorld = await PodWorld.ready();
  const plugin = new TestPlugin(RADIO, [...ids], options);
  await start(podWorld, plugin);
  return { podWorld, plugin };
}

/** Gives why it was refused, if it was. */
async function start({ hardware, world }: PodWorld, plugin: TestPlugin, fields?: Json): Promise<string | undefined> {
  const outcome: (string | undefined)[] = [];
  hardware.start(plugin, fields).then((refusal) => outcome.push(refusal));
  await world.until("an answer", () => outcome.length > 0, MINUTE);
  await world.run(SECOND);
  return outcome[0];
}

async function restartAgent(podWorld: PodWorld): Promise<void> {
  podWorld.killAgent();
  podWorld.world.device.boot();
  await podWorld.world.run(10 * SECOND);
}

async function* hang(): AsyncGenerator<Uint8Array> {
  yield await new Promise<Uint8Array>(() => {});
}

test("a lost plugin's devices turn unhealthy, are dropped after five minutes, and then free the name", async () => {
  const { podWorld, plugin } = await withPlugin();
  const { world } = podWorld;
  podWorld.hardware.stop(plugin);
  await world.run(4 * MINUTE);
  expect(counts(podWorld)).toBe("2/0");
  await world.run(2 * MINUTE);
  expect(counts(podWorld)).toBe("0/0");
  world.server.objects.patch(`/api/v1/nodes/${NAME}`, { status: { capacity: { [RADIO]: "7" } } });
  await world.run(MINUTE);
  expect(counts(podWorld)).toBe("7/7");
});

test("after the agent's restart the counts stand for a while, and a new pod does not start without its device", async () => {
  const { podWorld, plugin } = await withPlugin();
  await restartAgent(podWorld);
  expect(counts(podWorld)).toBe("2/2");
  podWorld.create("new", asking());
  await podWorld.world.run(MINUTE);
  expect([counts(podWorld), podWorld.world.problems]).toEqual(["2/0", ["pod-not-starting"]]);
  await podWorld.world.run(HOUR);
  expect(podWorld.starts.size).toBe(0);
  await start(podWorld, plugin);
  expect([given(podWorld), podWorld.world.problems]).toEqual([{ "new/main": "a" }, []]);
});

test("a device goes to the next pod only once its holder has stopped, and then at once", async () => {
  const { podWorld } = await withPlugin("a");
  const { world, runtime } = podWorld;
  await podWorld.run("old", { terminationGracePeriodSeconds: 100, containers: [box(1, { command: ["deaf"] })] });
  world.time.checks.push(() => runtime.running().length > 1 && world.fail("two pods share the device"));
  world.server.objects.delete(`${PODS}/old`);
  podWorld.create("new", asking());
  await world.until("the old pod to stop", () => !given(podWorld)["old/main"], 3 * MINUTE);
  await world.run(3 * SECOND);
  expect(given(podWorld)).toEqual({ "new/main": "a" });
});

test("later containers use an init container's devices again, but not a sidecar's", async () => {
  const { podWorld } = await withPlugin("abc");
  const initContainers = [
    box(2, { name: "init", command: ["exit", "0", "100"] }),
    box(1, { name: "side", restartPolicy: "Always" }),
  ];
  await podWorld.run("app", { initContainers, containers: [box(1)] });
  await podWorld.run("other", asking());
  expect(given(podWorld)).toEqual({ "app/side": "a", "app/main": "b", "other/main": "c" });
});

test("a pod whose checkpoint could not be written keeps its device all the same", async () => {
  const { podWorld, plugin } = await withPlugin("ab", { hasPreferredAllocation: true });
  const { world } = podWorld;
  world.disk.writing.subscribe((step) => {
    if (step.includes(`${ROOT}/checkpoint`)) throw systemError("ENOSPC");
  });
  await podWorld.run("first", asking());
  podWorld.create("second", asking());
  await restartAgent(podWorld);
  await start(podWorld, plugin);
  await world.run(MINUTE);
  expect(given(podWorld)).toEqual({ "first/main": "b", "second/main": "a" });
});

test("a container restarts while its plugin is away, but waits while no healthy device is free", async () => {
  const { podWorld, plugin } = await withPlugin("a");
  const { world, runtime } = podWorld;
  await podWorld.run("app", asking());
  const crash = async (): Promise<Json> => {
    runtime.exit(runtime.running()[0], 1);
    await world.run(MINUTE);
    return given(podWorld);
  };
  podWorld.hardware.stop(plugin);
  expect(await crash()).toEqual({ "app/main": "a" });
  plugin.setHealth("a", false);
  await start(podWorld, plugin);
  expect(await crash()).toEqual({});
  plugin.setHealth("a", true);
  await world.run(SECOND);
  expect(given(podWorld)).toEqual({ "app/main": "a" });
});

test("a pod with an administrator's resource returns after an offline reboot", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  world.server.objects.patch(`/api/v1/nodes/${NAME}`, { status: { capacity: { [RADIO]: "1" } } });
  await podWorld.run("app", asking());
  podWorld.create("lacking", asking(1, "example.com/none"));
  await world.run(MINUTE);
  expect(podWorld.pod("lacking").status.reason).toBe("OutOfexample.com/none");
  world.wire.partition();
  world.device.cutPower();
  world.device.boot();
  await world.until("it to run", () => runtime.running().length === 1, MINUTE);
});

test.each(["ListAndWatch", "GetPreferredAllocation", "Allocate", "PreStartContainer"])(
  "a plugin that hangs in %s holds back only its own pod, which can still be deleted",
  async (method) => {
    const { podWorld } = await withPlugin();
    const { world } = podWorld;
    const stuck = new TestPlugin("example.com/stuck", ["x"], { preStartRequired: true, hasPreferredAllocation: true });
    stuck.faults[method] = hang;
    await start(podWorld, stuck);
    podWorld.create("stuck", asking(1, stuck.resource));
    await podWorld.run("app", asking());
    await world.run(2 * MINUTE);
    expect([Object.keys(given(podWorld)), world.isReady]).toEqual([["app/main"], true]);
    expect(world.problems).toContain("pod-not-starting");
    expect(world.problems.includes("device-plugin-failing")).toBe(method === "ListAndWatch");
    podWorld.delete("stuck");
    await world.until("it to go", () => !podWorld.pod("stuck"), 10 * SECOND);
  },
);

test("a device that flaps costs a write of the Node a minute, and its last state is shown", async () => {
  const { podWorld, plugin } = await withPlugin();
  const { world } = podWorld;
  let writes = 0;
  world.server.objects.changed.subscribe(({ path }) => path.startsWith("/api/v1/nodes/") && writes++);
  for (let second = 0; second <= 1800; second += 2) {
    plugin.setHealth("a", second % 4 !== 0);
    await world.run(2 * SECOND);
  }
  await world.run(2 * MINUTE);
  expect([counts(podWorld), writes <= 20 + 35]).toEqual(["2/1", true]);
});

test("a plugin that was cut off for its list is taken back once that is sound", async () => {
  const { podWorld, plugin } = await withPlugin();
  for (let id = 0; id < 65_534; id++) plugin.devices.set(String(id), true);
  plugin.setHealth("one too many", true);
  await podWorld.world.run(MINUTE);
  expect([counts(podWorld), podWorld.world.problems]).toEqual(["2/0", ["device-plugin-failing"]]);
  plugin.devices.delete("one too many");
  await podWorld.world.run(MINUTE);
  expect([counts(podWorld), podWorld.world.problems]).toEqual(["65536/65536", []]);
});

test("faults that are hours apart never add up to a plugin being dropped", async () => {
  const { podWorld, plugin } = await withPlugin();
  for (let fault = 0; fault < 6; fault++) {
    await podWorld.world.run(HOUR);
    plugin.setHealth("", true);
    await podWorld.world.run(SECOND);
    plugin.devices.delete("");
    await podWorld.world.run(MINUTE);
    expect(counts(podWorld)).toBe("2/2");
  }
});

test("a plugin that registers without end, under new socket names, is slowed and keeps no other out", async () => {
  const podWorld = await PodWorld.ready();
  const { world, hardware } = podWorld;
  const flooder = new TestPlugin("example.com/flood", []);
  let tries = 0;
  for (let loop = 0; loop < 100; loop++) {
    void (async () => {
      while (tries < 2000) await hardware.start(flooder, { endpoint: `absent-${tries++}.sock` });
    })();
  }
  await world.run(3 * SECOND);
  expect(await start(podWorld, new TestPlugin(RADIO, ["a"]))).toBeUndefined();
  expect(tries).toBeLessThan(1000);
});

test("a pod is not promised to survive an offline reboot if its device comes from a plugin", async () => {
  const podWorld = PodWorld.off({ flags: ["--config=/etc/devices.yaml"] });
  const { world, hardware } = podWorld;
  world.disk.put("/etc/devices.yaml", "devices: {example.com/serial: [/dev/tty*]}");
  hardware.files.set("/dev/ttyS0", "/dev/ttyS0");
  world.device.boot();
  await world.run(MINUTE);
  await start(podWorld, new TestPlugin(RADIO, ["a"]));
  await podWorld.run("radio", asking());
  await podWorld.run("serial", { ...asking(1, "example.com/serial"), dnsPolicy: "Default" });
  await world.run(MINUTE);
  expect(world.status.pods.map(({ offline }: Json) => offline)).toEqual([
    { starts: true, survives: false, reason: expect.stringContaining(`plugin of ${RADIO}`) },
    { starts: true, survives: true },
  ]);
});

test("a registration that breaks a rule is refused with the reason, and changes nothing", async () => {
  const podWorld = PodWorld.off({ flags: ["--config=/etc/devices.yaml"] });
  podWorld.world.disk.put("/etc/devices.yaml", "devices: {example.com/serial: [/dev/tty*]}");
  podWorld.hardware.files.set("/dev/ttyS0", "/dev/ttyS0");
  podWorld.world.device.boot();
  await podWorld.world.run(MINUTE);
  const sound = new TestPlugin(RADIO, ["a"]);
  await start(podWorld, sound);
  const other = new TestPlugin("example.com/other", ["a"]);
  const cases: [Json, string][] = [
    [{ version: "v1alpha" }, "Use v1beta1"],
    [{ endpoint: "../other.sock" }, "is not the name of a socket"],
    [{ endpoint: "absent.sock" }, "no such socket"],
    [{ endpoint: sound.endpoint }, `already serves ${RADIO}`],
    [{ resourceName: "memory" }, "is not a resource name"],
    [{ resourceName: "kubernetes.io/x" }, "is not a resource name"],
    [{ resourceName: "example.com/a b" }, "is not a valid key"],
    [{ resourceName: "example.com/serial" }, 'setting "devices" offers'],
  ];
  for (const [fields, why] of cases) expect(await start(podWorld, other, fields)).toContain(why);
  expect([RADIO, "example.com/serial", other.resource].map((name) => counts(podWorld, name))).toEqual([
    "1/1",
    "1/1",
    "undefined/undefined",
  ]);
  const refusals = [];
  for (let round = 0; round < 15; round++) refusals.push(await start(podWorld, other));
  expect(refusals.join()).toContain("registers too often");
  for (let at = 0; at < 510; at++)
    expect(await start(podWorld, new TestPlugin(`example.com/n${at}`, []))).toBeUndefined();
  expect(await start(podWorld, new TestPlugin("example.com/last", []))).toContain("at most 512 resources");
});

test("a pod whose device has another id after a reboot runs again with it, and takes no other pod's", async () => {
  const { podWorld } = await withPlugin();
  const { world } = podWorld;
  const init = box(1, { name: "init", command: ["exit", "0", "100"] });
  await podWorld.run("moved", { ...asking(), initContainers: [init] });
  await podWorld.run("steady", asking());
  world.device.cutPower();
  world.device.boot();
  await world.run(10 * SECOND);
  await start(podWorld, new TestPlugin(RADIO, ["b", "c"]));
  await world.run(90 * SECOND);
  expect([given(podWorld), world.problems]).toEqual([{ "moved/main": "c", "steady/main": "b" }, []]);
  await restartAgent(podWorld);
  await start(podWorld, new TestPlugin(RADIO, ["b", "c", "d"]));
  await podWorld.run("third", asking());
  expect(given(podWorld)["third/main"]).toBe("d");
});

test("a container whose device is back within seconds keeps it, though another is free", async () => {
  const { podWorld, plugin } = await withPlugin();
  const { world, runtime } = podWorld;
  await podWorld.run("app", asking());
  plugin.setHealth("a", false);
  runtime.exit(runtime.running()[0], 1);
  await world.run(5 * SECOND);
  plugin.setHealth("a", true);
  await world.run(5 * SECOND);
  expect(given(podWorld)).toEqual({ "app/main": "a" });
});

test("a plugin that is refused is a problem, until it is taken", async () => {
  const podWorld = await PodWorld.ready();
  const plugin = new TestPlugin(RADIO, ["a"]);
  await start(podWorld, plugin, { version: "v1alpha" });
  expect(podWorld.world.problems).toEqual(["device-plugin-failing"]);
  await start(podWorld, plugin);
  expect(podWorld.world.problems).toEqual([]);
});
