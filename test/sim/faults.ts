/** Everything that a schedule can do to a world. A fault that lasts returns what ends it. */
import type { Cancel } from "../../src/system/clock.ts";
import { leasePath, nodePath } from "../support/api.ts";
import type { Fault } from "./world/api-server.ts";
import { systemError } from "./world/disk.ts";
import { PLUGIN_FAULTS } from "./world/plugin.ts";
import { DAY, type Dice, HOUR, SECOND } from "./world/time.ts";
import { NAME, type World } from "./world/world.ts";

export type Inflict = (world: World, dice: Dice, spanMs: number) => Cancel | undefined;

const once =
  (action: (world: World, dice: Dice, spanMs: number) => unknown): Inflict =>
  (...args) =>
    void action(...args);

/** Hits some or all requests. */
const answering =
  (fault: (dice: Dice) => Fault): Inflict =>
  ({ server }, dice) => {
    const share = dice.pick([0.2, 0.6, 1]);
    return server.inject(() => dice.chance(share) && fault(dice));
  };

/** One in three is a SIGKILL, which loses nothing yet. */
function reboot(world: World, dice: Dice): Cancel {
  const how = dice.pick(["cutPower", "cutPower", "kill"] as const);
  world.note(`FAULT: ${how}`);
  world.device[how]();
  const cancel = world.time.after(dice.between(1, 20) * SECOND, () => world.device.boot());
  return (): void => {
    cancel();
    world.device.boot();
  };
}

const clockSetTo =
  (skewMs: (world: World, dice: Dice) => number): Inflict =>
  (world, dice) => {
    world.device.clock.skewMs = skewMs(world, dice);
    return (): void => {
      world.device.clock.skewMs = 0;
    };
  };

export const FAULTS: Record<string, Inflict> = {
  "dead flows": once(({ wire }) => wire.killFlows()),
  "one dead flow": once(({ wire }, dice) => Object.assign(dice.pick([...wire.flows]) ?? {}, { dead: true })),
  "flows that keep dying": ({ wire, time }, dice) => time.every(dice.between(3, 30) * SECOND, () => wire.killFlows()),
  "flows that keep being reset": ({ wire, time }, dice) => time.every(dice.between(200, 9000), () => wire.resetFlows()),
  "a wedged server": once(({ wire }) => wire.wedgeFlows()),
  "a partition": ({ wire }) => wire.partition(),
  "a radio stall": once(({ wire }, dice, spanMs) => wire.stall(Math.min(spanMs, dice.between(1, 12) * SECOND))),
  "a slow link": ({ wire }, dice) => {
    const { roundTripMs, bytesPerSecond } = wire;
    Object.assign(wire, { roundTripMs: dice.between(500, 3000), bytesPerSecond: dice.pick([2000, 20_000]) });
    return (): void => void Object.assign(wire, { roundTripMs, bytesPerSecond });
  },
  "a server restart": ({ server }) => server.stop(),
  GOAWAY: ({ goAway, time }, dice) => time.every(dice.between(2, 40) * SECOND, () => goAway.publish()),
  "cut replies": answering(() => "cut"),
  "empty replies": answering(() => "empty"),
  "slow replies": answering((dice) => ({ delayMs: dice.between(1, 15) * SECOND })),
  "401": answering(() => ({ status: 401 })),
  "403": answering(() => ({ status: 403 })),
  "409": answering(() => ({ status: 409 })),
  "410": answering(() => ({ status: 410 })),
  "429": answering((dice) => ({ status: 429, retryAfterSeconds: dice.between(0, 20) })),
  "5xx": answering((dice) => ({ status: dice.pick([500, 503, 504]) })),
  "a balancer's error pages": answering((dice) => ({ status: dice.pick([404, 502, 503]), fromBalancer: true })),
  "a deleted Node": once(({ server }) => [nodePath(NAME), leasePath(NAME)].map((path) => server.objects.delete(path))),
  "a deleted Lease": once(({ server }) => server.objects.delete(leasePath(NAME))),
  "a clock step": once(({ device }, dice) => {
    device.clock.skewMs = dice.pick([-1, 1]) * dice.pick([3 * SECOND, 90 * SECOND, HOUR, 3 * DAY]);
  }),
  "a clock in 1970": clockSetTo(({ time }) => -time.dateMs),
  "a clock years ahead": clockSetTo(() => 3000 * DAY),
  "a suspend": once(({ device, wire }, dice, spanMs) => {
    device.suspend(spanMs);
    if (dice.chance(0.5)) wire.killFlows();
  }),
  "a broken plugin": ({ plugin }, dice) => {
    plugin.fault = dice.pick(PLUGIN_FAULTS);
    return (): void => {
      plugin.fault = undefined;
    };
  },
  "a signer that does not sign": ({ signer }, dice) => {
    signer.policy = dice.pick(["ignore", "deny", "fail", "delete"]);
    return (): void => signer.approveAll();
  },
  "a full disk": ({ disk }) => {
    disk.full = true;
    return (): void => {
      disk.full = false;
    };
  },
  "disk errors": ({ disk }, dice) =>
    disk.writing.subscribe(() => {
      if (dice.chance(0.15)) throw systemError("EIO");
    }),
  "a power cut": reboot,
  "a power cut at a write": (world, dice) => {
    let left = dice.between(1, 22);
    let restore: Cancel | undefined;
    const disarm = world.disk.writing.subscribe(() => {
      if (--left === 0) restore = reboot(world, dice);
    });
    return (): void => {
      disarm();
      restore?.();
    };
  },
};
