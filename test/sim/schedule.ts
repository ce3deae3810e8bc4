/** A seed's life: storms of overlapping faults, each followed by a calm in which the agent must recover. */
import type { Cancel } from "../../src/system/clock.ts";
import { FAULTS, type Inflict } from "./faults.ts";
import { type Peaks, watchInvariants } from "./invariants.ts";
import { DAY, Dice, HOUR, MINUTE, SECOND } from "./world/time.ts";
import { World, type WorldOptions } from "./world/world.ts";

/** From the end of the last fault until the Node is Ready and its Lease renewed. */
const READY_WITHIN_MS = 90 * SECOND;
/** The same, until the watch is back too and the spare sockets are gone. */
export const SETTLED_WITHIN_MS = 4 * MINUTE;
/** Short enough that a credential which is replaced on time outlasts any one storm. */
const MAX_STORM_MS = 3 * MINUTE;

export interface Plan {
  seed: number;
  /** Storms go on until this much time has passed. Default: half an hour, with credentials that last as long. */
  spanMs?: number;
  faults?: Record<string, Inflict>;
  /** In place of what the seed would choose. */
  options?: WorldOptions;
  /** In place of the usual bounds, for an agent that has more to do. */
  bounds?: Peaks;
  /** How many watches the agent holds. Default: 2. */
  watches?: number;
  /** The command that repeats this run, where `npm run sim` does not. */
  replay?: string;
  /** Called before the device first boots. */
  prepare?(world: World): void;
  /** Called after each storm, once the agent has settled. */
  afterStorm?(world: World): Promise<void> | void;
}

export interface Outcome {
  digest: number;
  elapsedMs: number;
  storms: number;
  /** The faults that were begun. One of the disk, the plugin or the signer bites only if a renewal falls within it. */
  faults: Set<string>;
  slowestReadyMs: number;
  peaks: Peaks;
}

function optionsOf(seed: number, dice: Dice, long: boolean): WorldOptions {
  const credential = dice.pick(["joined", "joined", "plugin token", "plugin certificate"] as const);
  const lifeMs = long ? (credential === "joined" ? 7 * DAY : 6 * HOUR) : 30 * MINUTE;
  return {
    ...{ seed, credential, lifeMs, ageMs: dice.between(0, 10) * MINUTE },
    protocol: dice.pick(["h2", "h2", "http/1.1"] as const),
    roundTripMs: dice.pick([2, 40, 200, 600]),
    bootstrap: credential === "joined" && dice.chance(0.5),
    flags: dice.chance(0.25) ? ["--metered"] : [],
  };
}

async function storm(world: World, dice: Dice, faults: Record<string, Inflict>, outcome: Outcome): Promise<void> {
  const stormMs = dice.pick([20 * SECOND, MINUTE, MAX_STORM_MS]);
  const names = new Set(Array.from({ length: dice.between(1, 4) }, () => dice.pick(Object.keys(faults))));
  if (dice.chance(0.2)) names.add("a power cut at a write");
  for (const name of names) {
    const startMs = dice.between(0, dice.pick([SECOND, stormMs / 2]));
    const spanMs = dice.between(stormMs / 4, stormMs - startMs);
    let end: Cancel | undefined;
    world.time.after(startMs, () => {
      world.note(`FAULT for ${spanMs} ms: ${name}`);
      outcome.faults.add(name);
      end = faults[name]?.(world, dice, spanMs);
    });
    world.time.after(startMs + spanMs, () => {
      world.note(`FAULT over: ${name}`);
      end?.();
    });
  }
  await world.run(stormMs);
}

/** Resolves to how long the Node took to be Ready. */
async function recover(world: World, { watches = 2 }: Plan): Promise<number> {
  const seen = world.observe();
  seen.renewals.length = 0;
  const isReady = (): boolean => world.isReady && seen.renewals.length > 0;
  const readyMs = await world.until("Ready after the faults", isReady, READY_WITHIN_MS);
  seen.lostReady.length = 0;
  const sockets = world.options.protocol === "http/1.1" ? 1 + watches : 1;
  const isSettled = (): boolean =>
    world.isWatching() &&
    world.wire.flows.size <= sockets &&
    world.lease?.metadata.ownerReferences[0].uid === world.node?.metadata.uid &&
    (world.device.agent?.health.readiness().every(({ failure }) => !failure) ?? false);
  await world.until("settled after the faults", isSettled, SETTLED_WITHIN_MS - readyMs);
  return readyMs;
}

/** Half of the calms end just before a renewal, so that the next storm meets it. */
function calmMs(world: World, dice: Dice, longestMs: number): number {
  const renewalInMs = Date.parse(world.status.credential.nextRenewalAt ?? "") - world.time.dateMs;
  const toRenewalMs = renewalInMs - dice.between(2, 12) * SECOND;
  if (toRenewalMs > MINUTE && toRenewalMs < 4 * longestMs && dice.chance(0.5)) return toRenewalMs;
  // A renewal that a storm has put off gets time to finish.
  return renewalInMs < 0 ? 5 * MINUTE : dice.between(MINUTE, longestMs);
}

/** Throws, with the end of the transcript and the command that replays it, if an invariant breaks. */
export async function runSchedule(plan: Plan): Promise<Outcome> {
  const { seed, spanMs = 30 * MINUTE, faults = FAULTS } = plan;
  const long = spanMs >= DAY;
  const dice = new Dice(`${seed} schedule`);
  const world = new World({ ...optionsOf(seed, dice, long), ...plan.options });
  const peaks = watchInvariants(world, plan.bounds);
  const outcome: Outcome = { digest: 0, elapsedMs: 0, storms: 0, faults: new Set(), slowestReadyMs: 0, peaks };
  world.note(JSON.stringify(world.options));
  plan.prepare?.(world);
  world.device.boot();
  try {
    await recover(world, plan);
    for (;;) {
      await world.run(calmMs(world, dice, long ? 4 * HOUR : 4 * MINUTE));
      if (world.seen.lostReady.length > 0) throw world.fail("the Node lost Ready with no fault");
      const isTrue = (code: string): boolean => code.startsWith("clock-") && world.device.clock.skewMs !== 0;
      await world.until("free of problems", () => world.problems.every(isTrue), 5 * MINUTE);
      if (world.time.elapsedMs >= spanMs) break;
      await storm(world, dice, faults, outcome);
      outcome.storms++;
      outcome.slowestReadyMs = Math.max(outcome.slowestReadyMs, await recover(world, plan));
      await plan.afterStorm?.(world);
    }
  } catch (error) {
    const days = long ? ` --days ${spanMs / DAY}` : "";
    const { replay = `npm run sim -- --seed ${seed}${days}` } = plan;
    throw new Error(`seed ${seed}: ${(error as Error).message}\nReplay it: ${replay}`);
  } finally {
    world.device.cutPower();
  }
  return { ...outcome, digest: world.digest, elapsedMs: world.time.elapsedMs };
}
