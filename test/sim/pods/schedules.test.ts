/** Seeded storms, with pods coming and going. PodWorld fails a run in which a wanted container is stopped or doubled. */
import { expect, test } from "bun:test";
import { refuse, wholeNumber } from "../../support/flags.ts";
import { FAULTS, type Inflict } from "../faults.ts";
import { runSchedule } from "../schedule.ts";
import { type Dice, MINUTE, SECOND } from "../world/time.ts";
import { PODS, PodWorld } from "./pod-world.ts";

const MAX_PODS = 4;
const CHANGING = /^(Run|Create|Start|Stop|Remove)(PodSandbox|Container)$/;
/** Longer than a restart's back-off and a retry's together. */
const SETTLED_WITHIN_MS = 12 * MINUTE;

function podFaults(podWorld: PodWorld): Record<string, Inflict> {
  let made = 0;
  const app = (name: string, more = {}): object => ({ name, image: "app:1", ...more });
  function churn(dice: Dice): void {
    const pods = podWorld.world.server.objects.under(PODS);
    if (pods.length >= MAX_PODS || (pods.length > 1 && dice.chance(0.3))) {
      const { name } = dice.pick(pods).metadata;
      if (dice.chance(0.5)) podWorld.delete(name);
      else podWorld.world.server.objects.delete(`${PODS}/${name}`);
      return;
    }
    const brief = ["exit", "0", String(dice.between(1, 20_000))];
    const initContainers = [app("init", { command: ["exit", "0", "500"] }), app("side", { restartPolicy: "Always" })];
    const kinds: [object, string[]?][] = [
      [{ nodeSelector: { site: "quay" } }],
      [{ initContainers, containers: [app("main"), app("other")] }],
      [{ restartPolicy: "Never" }, brief],
      [{ restartPolicy: "Never", initContainers: initContainers.slice(0, 1) }, brief],
      [{ restartPolicy: "OnFailure" }, brief],
    ];
    podWorld.create(`pod${made++}`, ...dice.pick(kinds));
  }
  /** Any fault comes with pods being made and deleted. */
  const churning =
    (inflict: Inflict): Inflict =>
    (world, dice, spanMs) => {
      for (let count = 0; count < 2; count++) world.time.after(dice.between(0, spanMs - 1), () => churn(dice));
      return inflict(world, dice, spanMs);
    };
  const own: Record<string, Inflict> = {
    "a crash": (_, dice) => {
      const victim = dice.pick(podWorld.runtime.running());
      return victim && void podWorld.runtime.exit(victim, 1);
    },
    "a runtime that is down": () => {
      podWorld.runtime.up = false;
      return () => void Object.assign(podWorld.runtime, { up: true });
    },
    "an agent that is killed as pods start": ({ device, time }, dice) => {
      const restart = (): void => {
        if (!device.on) return;
        podWorld.killAgent();
        device.boot();
      };
      return time.every(dice.between(20, 40) * SECOND, () => {
        churn(dice);
        time.after(dice.between(0, 900), restart);
      });
    },
    "an agent that is killed inside a runtime call": ({ device, time }, dice) => {
      let armed = false;
      let cancelKill = (): void => {};
      const stopChurning = time.every(dice.between(15, 30) * SECOND, () => {
        armed = true;
        churn(dice);
      });
      const unsubscribe = podWorld.runtime.called.subscribe((method) => {
        if (!armed || !CHANGING.test(method) || !dice.chance(method === "StartContainer" ? 0.7 : 0.2)) return;
        armed = false;
        cancelKill = time.after(dice.between(0, 170), () => {
          if (!device.on) return;
          if (dice.chance(0.1)) device.cutPower();
          else podWorld.killAgent();
          device.boot();
        });
      });
      return () => {
        for (const cancel of [stopChurning, unsubscribe, cancelKill]) cancel();
      };
    },
    "a runtime that fails half-way": (_, dice) => {
      const { runtime } = podWorld;
      runtime.lateFault = (method) => CHANGING.test(method) && dice.chance(0.4) && "the reply is lost";
      return () => void Object.assign(runtime, { lateFault: () => false });
    },
    // This lasts until the pods have settled.
    "a runtime that refuses to clean up": (_, dice) => {
      const { sandboxes, containers, stuck } = podWorld.runtime;
      for (const id of [...sandboxes.keys(), ...containers.keys()]) if (dice.chance(0.4)) stuck.add(id);
      return undefined;
    },
    "stale lists": ({ server }, dice) => {
      const stale = { json: { metadata: { resourceVersion: String(server.objects.version) }, items: [] } };
      server.stop()();
      const heal = server.inject(({ path }) => /^\/api\/v1\/pods\?(?!watch)/.test(path) && dice.chance(0.8) && stale);
      // Only another list can bring back what a false one left out.
      return () => {
        heal();
        server.stop()();
      };
    },
  };
  // These are picked about as often as all the others together.
  const often = [1, 2, 3, 4].flatMap((copy) =>
    Object.entries(own).map(([name, it]) => [`${name} ${copy}`, it] as const),
  );
  return Object.fromEntries([...Object.entries(FAULTS), ...often].map(([name, inflict]) => [name, churning(inflict)]));
}

/** From LIMPET_POD_SEEDS: one seed such as `17`, or a range such as `1-500`. */
function seeds(range = process.env.LIMPET_POD_SEEDS ?? "1-12"): number[] {
  const [first = 1, last = first, ...rest] = range.split("-").map((end) => wholeNumber("LIMPET_POD_SEEDS", end));
  if (last < first || rest.length > 0) refuse(`LIMPET_POD_SEEDS: "${range}" is not a range such as 1-500`);
  return Array.from({ length: last - first + 1 }, (_, at) => first + at);
}

test.each(seeds())(
  "seed %d: no wanted container is stopped or doubled, and all pods settle after each storm",
  async (seed) => {
    const podWorld = new PodWorld();
    const { storms } = await runSchedule({
      seed,
      replay: `LIMPET_POD_SEEDS=${seed} npm test -- test/sim/pods/schedules`,
      options: { ...podWorld.options(), protocol: "h2", credential: "joined" },
      // The loops that pods need have timers of their own, and so has each pod.
      bounds: { timers: 70 },
      faults: podFaults(podWorld),
      prepare(world) {
        podWorld.attach(world);
        podWorld.runtime.tellsOfExits = seed % 4 !== 0;
        podWorld.create("first");
      },
      async afterStorm(world) {
        await world.until("pods settled", () => podWorld.isSettled, SETTLED_WITHIN_MS);
        const isShown = (): boolean => podWorld.orphans.length === 0 || world.problems.includes("pod-cleanup-failing");
        await world.until("showing what is stuck", isShown, SETTLED_WITHIN_MS);
        podWorld.runtime.stuck.clear();
        await world.until("cleaned up", () => podWorld.isClean, SETTLED_WITHIN_MS);
      },
    });
    expect(storms).toBeGreaterThan(0);
    expect(podWorld.starts.size).toBeGreaterThan(0);
  },
);
