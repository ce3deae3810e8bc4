/** What must hold after every step of a schedule, whatever the faults. */
import { dirname } from "node:path";
import { type Image, textIn } from "./world/disk.ts";
import { MINUTE, SECOND } from "./world/time.ts";
import { PKI, type World } from "./world/world.ts";

export const BOUNDS = {
  "HTTP/2 sockets": 5,
  "HTTP/1.1 sockets": 12,
  timers: 30,
  "plugins at once": 1,
  "requests a minute": 200,
  "dials a minute": 70,
  "plugin runs a minute": 20,
  "log lines a minute": 40,
  "files in the store": 8,
};

export type Peaks = Partial<Record<keyof typeof BOUNDS, number>>;

/** When the longest-lived whole pair in the store runs out. */
export function storedUntilMs(world: World, image: Image): number {
  const files = [...image.keys()].filter((path) => dirname(path) === PKI && /\/kubelet-client-(\d|current)/.test(path));
  return Math.max(0, ...files.map((path) => world.authority.grantInFile(textIn(image, path))?.expiresMs ?? 0));
}

/** Fails the world as soon as an invariant breaks. The result holds the highest figures seen so far. */
export function watchInvariants(world: World, wider: Peaks = {}): Peaks {
  const bounds = { ...BOUNDS, ...wider };
  const { time, wire, disk, device, plugin, server, options } = world;
  const peaks: Peaks = {};
  const bound = (what: keyof typeof BOUNDS, count: number): void => {
    peaks[what] = Math.max(peaks[what] ?? 0, count);
    if (count > bounds[what]) world.fail(`${count} ${what}, over the bound of ${bounds[what]}`);
  };
  const rate = (what: keyof typeof BOUNDS): (() => void) => {
    const times: number[] = [];
    return (): void => {
      times.push(time.elapsedMs);
      while ((times[0] ?? time.elapsedMs) <= time.elapsedMs - MINUTE) times.shift();
      bound(what, times.length);
    };
  };
  server.arrived.subscribe(rate("requests a minute"));
  wire.dialled.subscribe(rate("dials a minute"));
  world.logged.subscribe(rate("log lines a minute"));
  plugin.started.subscribe(rate("plugin runs a minute"));
  wire.sent.subscribe((access) => {
    const expiresMs = world.authority.grantOf(access)?.expiresMs ?? Number.POSITIVE_INFINITY;
    if (expiresMs < time.dateMs) world.fail("a request was sent with an expired credential");
  });
  world.logged.subscribe((line) => line.includes("node-name-in-use") && world.fail("it took itself for a twin"));

  let safeUntilMs = 0;
  const inspectDisk = (): void => {
    bound("files in the store", [...disk.live.keys()].filter((path) => dirname(path) === PKI).length);
    safeUntilMs = Math.min(...[...disk.worstImages()].map((image) => storedUntilMs(world, image)));
  };
  inspectDisk();
  disk.written.subscribe(inspectDisk);
  const usesPlugin = options.credential?.startsWith("plugin");
  time.checks.push(() => {
    bound(options.protocol === "http/1.1" ? "HTTP/1.1 sockets" : "HTTP/2 sockets", wire.flows.size);
    bound("timers", device.clock.timers);
    bound("plugins at once", plugin.running);
    if (usesPlugin && plugin.latest && plugin.latest.expiresMs <= time.dateMs) {
      world.fail("no usable credential remains: the plugin's has run out");
    }
    if (!usesPlugin && safeUntilMs <= time.dateMs) {
      world.fail("no usable credential remains: a power cut now could leave no valid pair in the store");
    }
  });
  time.every(20 * SECOND, () => {
    const stuck = device.agent?.loops.health().find(({ failure }) => failure);
    if (stuck) world.fail(`the ${stuck.name} loop counts as stuck: ${stuck.failure}`);
  });
  return peaks;
}
