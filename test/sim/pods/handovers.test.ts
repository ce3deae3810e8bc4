/** The old version runs until the new one is there. PodWorld fails a run in which both run at once. */
import { describe, expect, spyOn, test } from "bun:test";
import { PodImages } from "../../../src/pods/images/pod-images.ts";
import { parseQuantity } from "../../../src/values/quantity.ts";
import { FAULTS, type Inflict } from "../faults.ts";
import { runSchedule } from "../schedule.ts";
import { MINUTE, SECOND } from "../world/time.ts";
import { NAME } from "../world/world.ts";
import { ModelDaemonSet } from "./daemon-set.ts";
import { EXCLUSIVE, PODS, PodWorld } from "./pod-world.ts";

const imagesRunning = ({ runtime }: PodWorld): string[] =>
  runtime.running().map(({ annotations }) => annotations["limpet/image"]);

/** Gives the longest time for which nothing has run since. */
function watchDowntime(podWorld: PodWorld): () => number {
  let [downMs, longestMs] = [0, 0];
  podWorld.world.time.every(100, () => {
    downMs = podWorld.runtime.running().length === 0 ? downMs + 100 : 0;
    longestMs = Math.max(longestMs, downMs);
  });
  return () => longestMs;
}

function failPulls({ runtime }: PodWorld, image: string): () => void {
  runtime.absentImages.add(image);
  runtime.fault = (method, request) => method === "PullImage" && request.image.image === image && "not found";
  return () => void Object.assign(runtime, { fault: () => false });
}

async function reboot({ world }: PodWorld): Promise<void> {
  world.device.cutPower();
  world.device.boot();
  await world.run(20 * SECOND);
}

describe("a DaemonSet's pod that asks for a handover", () => {
  async function running(flags: string[] = [], spec = {}) {
    const podWorld = await PodWorld.ready({ flags });
    const daemon = new ModelDaemonSet(podWorld);
    daemon.spec = spec;
    await podWorld.world.until("Ready", () => daemon.isRolledOut, MINUTE);
    await podWorld.world.run(10 * SECOND);
    podWorld.runtime.slowMs.PullImage = 3 * MINUTE;
    return { podWorld, daemon, world: podWorld.world, runtime: podWorld.runtime };
  }

  test.each([
    ["IfNotPresent", []],
    ["Always", ["--metered"]],
  ])("runs through its successor's one pull, under %s and %p", async (imagePullPolicy, flags) => {
    const { podWorld, daemon, world, runtime } = await running(flags, { imagePullPolicy });
    const downtimeMs = watchDowntime(podWorld);
    daemon.rollOut("app:2");
    await world.run(2 * MINUTE);
    expect(daemon.running).toEqual(["app:1"]);
    expect(daemon.pod.status.containerStatuses[0].state.waiting.message).toBe(
      'The previous pod daemon-1 still runs app:1, and stops once this one can start. Pulling image "app:2"',
    );
    expect(world.status.pods).toMatchObject([
      { name: "daemon-1", phase: "Running", message: expect.stringContaining("until its successor daemon-2") },
      { name: "daemon-2", phase: "Pending" },
    ]);
    await world.until("rolled out and clean", () => daemon.isRolledOut && podWorld.isClean, 2 * MINUTE);
    expect(downtimeMs()).toBeLessThan(2 * SECOND);
    expect(runtime.pulls.filter((image) => image === "app:2")).toHaveLength(1);
    expect(daemon.pod.status.message).toBeUndefined();
    expect(world.problems).toEqual([]);
  });

  test("returns after an offline reboot, and hands over once the link does", async () => {
    const { podWorld, daemon, world } = await running();
    const mend = failPulls(podWorld, "app:2");
    daemon.rollOut("app:2");
    await world.run(20 * SECOND);
    const heal = world.wire.partition();
    await reboot(podWorld);
    await world.run(30 * MINUTE);
    expect(daemon.running).toEqual(["app:1"]);
    heal();
    mend();
    await world.until("rolled out", () => daemon.isRolledOut, 15 * MINUTE);
  });

  test("outlasts a bad tag, says so, and hands over to the rollout after it", async () => {
    const { podWorld, daemon, world, runtime } = await running();
    const downtimeMs = watchDowntime(podWorld);
    runtime.slowMs.PullImage = SECOND;
    failPulls(podWorld, "app:typo");
    daemon.rollOut("app:typo");
    await world.run(10 * MINUTE);
    expect(daemon.pod.status.containerStatuses[0].state.waiting).toMatchObject({
      reason: "ImagePullBackOff",
      message: expect.stringMatching(/still runs app:1.*not found/),
    });
    expect(world.problems).toEqual(["pod-not-starting"]);
    runtime.slowMs.PullImage = 3 * MINUTE;
    daemon.rollOut("app:3");
    await world.until("rolled out", () => daemon.isRolledOut, 5 * MINUTE);
    expect(downtimeMs()).toBeLessThan(2 * SECOND);
  });

  test("stops 30 s after its deletion if no successor comes", async () => {
    const { podWorld, daemon, world } = await running();
    daemon.image = undefined;
    await world.run(28 * SECOND);
    expect([daemon.pod, daemon.running]).toEqual([undefined, ["app:1"]]);
    await world.until("gone", () => podWorld.isClean, 10 * SECOND);
  });

  test("does not count the time in which a dead link hides its successor", async () => {
    const { daemon, world } = await running(["--metered"]);
    daemon.image = undefined;
    await world.until("deleted", () => !daemon.pod, MINUTE);
    await world.run(SECOND);
    const heal = world.wire.partition();
    daemon.rollOut("app:2");
    await world.run(20 * MINUTE);
    expect(daemon.running).toEqual(["app:1"]);
    heal();
    await world.until("rolled out", () => daemon.isRolledOut, 15 * MINUTE);
  });

  test("hands over though it was deleted by force during an outage", async () => {
    const { podWorld, daemon, world } = await running();
    const downtimeMs = watchDowntime(podWorld);
    const heal = world.wire.partition();
    world.server.objects.delete(`${PODS}/daemon-1`);
    daemon.rollOut("app:2");
    await world.run(2 * MINUTE);
    world.server.objects.compact();
    heal();
    await world.until("rolled out", () => daemon.isRolledOut, 10 * MINUTE);
    expect(downtimeMs()).toBeLessThan(2 * SECOND);
  });

  test("has its whole grace period, and its successor waits for that", async () => {
    const { podWorld, daemon, world } = await running([], { command: ["deaf"] });
    daemon.rollOut("app:2");
    await world.run(3 * MINUTE + 25 * SECOND);
    expect(daemon.running).toEqual(["app:1"]);
    await world.until("rolled out", () => daemon.isRolledOut && podWorld.isClean, 15 * SECOND);
  });

  test("would be seen to run beside a successor that did not wait", async () => {
    const { daemon, world } = await running([], { command: ["deaf"] });
    using _ = spyOn(PodImages.prototype, "setHandover").mockImplementation(() => {});
    daemon.image = "app:2";
    await expect(world.run(MINUTE)).rejects.toThrow("daemon-2 starts while another version of it runs");
  });

  test.each((process.env.LIMPET_HANDOVER_SEEDS ?? "1 2 3 4").split(/\s+/).map(Number))(
    "never runs beside its successor, and every rollout ends, in the storms of seed %d",
    async (seed) => {
      const podWorld = new PodWorld();
      let daemon: ModelDaemonSet;
      let version = 1;
      const rolling =
        (inflict: Inflict): Inflict =>
        (world, dice, spanMs) => {
          podWorld.runtime.slowMs.PullImage = dice.pick([100, 5 * SECOND, MINUTE]);
          world.time.after(dice.between(0, spanMs - 1), () => daemon.rollOut(`app:${++version}`));
          return inflict(world, dice, spanMs);
        };
      const killedInHandover: Inflict = ({ device, time }, dice) => {
        let cancel = (): void => {};
        const unsubscribe = podWorld.runtime.stopped.subscribe(() => {
          cancel();
          cancel = time.after(dice.between(0, 1200), () => {
            if (!device.on) return;
            if (dice.chance(0.5)) device.cutPower();
            else podWorld.killAgent();
            device.boot();
          });
        });
        return () => [unsubscribe(), cancel()];
      };
      const often = Array.from(
        { length: 20 },
        (_, copy) => [`a kill in a handover ${copy}`, killedInHandover] as const,
      );
      await runSchedule({
        seed,
        replay: `LIMPET_HANDOVER_SEEDS=${seed} npm test -- test/sim/pods/handovers -t storms`,
        options: { ...podWorld.options(), protocol: "h2", credential: "joined" },
        bounds: { timers: 70 },
        faults: Object.fromEntries([...Object.entries(FAULTS), ...often].map(([name, it]) => [name, rolling(it)])),
        prepare(world) {
          podWorld.attach(world);
          daemon = new ModelDaemonSet(podWorld);
        },
        afterStorm: (world) => world.until("rolled out", () => daemon.isRolledOut && podWorld.isClean, 12 * MINUTE),
      });
      expect(version).toBeGreaterThan(1);
    },
  );
});

describe("a live pod whose image changes", () => {
  async function changed(image: string) {
    const podWorld = await PodWorld.ready();
    const { metadata } = await podWorld.run("app");
    podWorld.excused.add(metadata.uid);
    const setImage = (next: string): void => {
      podWorld.runtime.absentImages.add(next);
      podWorld.world.server.objects.patch(`${PODS}/app`, { spec: { containers: [{ name: "main", image: next }] } });
    };
    setImage(image);
    return { podWorld, world: podWorld.world, setImage };
  }

  test("keeps its container until the new image is there", async () => {
    const { podWorld, world } = await changed("app:2");
    const downtimeMs = watchDowntime(podWorld);
    podWorld.runtime.slowMs.PullImage = 3 * MINUTE;
    await world.run(2 * MINUTE);
    expect(podWorld.isReady("app")).toBe(true);
    expect(podWorld.pod("app").status.message).toMatch(/still runs app:1.*Pulling image "app:2"/);
    await world.until("swapped", () => imagesRunning(podWorld)[0] === "app:2", 2 * MINUTE);
    expect(downtimeMs()).toBeLessThan(SECOND);
  });

  test("runs the old image through a bad tag, a crash and a reboot, and says so", async () => {
    const { podWorld, world, setImage } = await changed("app:typo");
    failPulls(podWorld, "app:typo");
    await world.run(2 * MINUTE);
    expect(world.status.problems).toMatchObject([
      { code: "pod-update-failing", message: expect.stringMatching(/images.*app:typo.*not found/) },
    ]);
    podWorld.runtime.exit(podWorld.runtime.running()[0], 1);
    await world.run(5 * SECOND);
    expect(imagesRunning(podWorld)).toEqual(["app:1"]);
    await reboot(podWorld);
    expect(imagesRunning(podWorld)).toEqual(["app:1"]);
    await world.run(10 * MINUTE);
    setImage("app:2");
    await world.until(
      "mended",
      () => imagesRunning(podWorld)[0] === "app:2" && world.problems.length === 0,
      10 * SECOND,
    );
  });
});

describe("a static pod whose manifest changes", () => {
  async function running(fields = {}) {
    const podWorld = await PodWorld.ready({ flags: ["--pod-manifest-path=/manifests"] });
    const write = (image: string): void => {
      const metadata = { name: "a", labels: { [EXCLUSIVE]: "a" } };
      const spec = { containers: [{ name: "main", image, ...fields }] };
      podWorld.world.disk.put("/manifests/a.json", JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata, spec }));
    };
    write("app:1");
    await podWorld.world.until("Ready", () => podWorld.pod(`a-${NAME}`)?.status?.phase === "Running", MINUTE);
    return { podWorld, world: podWorld.world, write };
  }

  test("runs its old version until the new image is there", async () => {
    const { podWorld, world, write } = await running();
    const downtimeMs = watchDowntime(podWorld);
    podWorld.runtime.absentImages.add("app:2");
    podWorld.runtime.slowMs.PullImage = 3 * MINUTE;
    write("app:2");
    await world.run(2 * MINUTE);
    expect(imagesRunning(podWorld)).toEqual(["app:1"]);
    await world.until("mirrored", () => podWorld.pod(`a-${NAME}`)?.spec.containers[0].image === "app:2", 3 * MINUTE);
    await world.run(5 * SECOND);
    expect(imagesRunning(podWorld)).toEqual(["app:2"]);
    expect(downtimeMs()).toBeLessThan(2 * SECOND);
  });

  test("takes up room for one version while the other waits", async () => {
    const resources = { requests: { memory: "60Mi" } };
    const { podWorld, world, write } = await running({ resources });
    failPulls(podWorld, "app:typo");
    write("app:typo");
    await world.run(MINUTE);
    const memory = String(parseQuantity(world.node.status.allocatable.memory) - (70 << 20));
    await podWorld.run("other", {
      containers: [{ name: "main", image: "app:1", resources: { requests: { memory } } }],
    });
    expect(imagesRunning(podWorld)).toHaveLength(2);
  });

  test("runs its old version through a bad tag and a reboot, and is not restarted when that is undone", async () => {
    const { podWorld, world, write } = await running();
    failPulls(podWorld, "app:typo");
    write("app:typo");
    await world.run(2 * MINUTE);
    expect(world.problems).toEqual(["pod-not-starting"]);
    expect(podWorld.pod(`a-${NAME}`).status.message).toMatch(/until its new manifest can start.*not found/);
    await reboot(podWorld);
    expect(imagesRunning(podWorld)).toEqual(["app:1"]);
    const before = podWorld.runtime.running();
    write("app:1");
    await world.run(MINUTE);
    expect(podWorld.runtime.running()).toEqual(before);
    expect(world.problems).toEqual([]);
  });
});
