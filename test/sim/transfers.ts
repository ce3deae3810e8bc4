/** A seed's large objects over a slow link. Two things must hold: every transfer ends, and few bytes are wasted. */
import type { Json } from "../support/api.ts";
import { PodWorld } from "./pods/pod-world.ts";
import { Dice, MINUTE, SECOND } from "./world/time.ts";
import type { World, WorldOptions } from "./world/world.ts";

export const CONFIG_MAPS = "/api/v1/namespaces/default/configmaps";

/** Of what is needed. Headers and acknowledgements take a tenth. */
export const MAX_BYTES_MULTIPLE = 1.35;
/** Whatever a step's size: its small calls, a handshake or two, and a list that is given up for a watch. */
const ALLOWED = { bytes: 40_000, secondsOfLink: 12 };
/** Well within the 40 s of grace that a node has before Kubernetes 1.32. */
const MAX_GAP_MS = 30 * SECOND;
const IDLE_BYTES_PER_SECOND = 150;

export interface TransferOutcome {
  /** The most bytes spent for each one needed, in a step that needed over 250 kB. */
  worstMultiple: number;
  longestGapMs: number;
}

export const spentBytes = ({ wire }: World): number => wire.bytes.up + wire.bytes.down;

export function putConfigMap({ world }: PodWorld, name: string, text: string): void {
  world.server.objects.put(`${CONFIG_MAPS}/${name}`, {
    metadata: { name, namespace: "default" },
    data: { file: text },
  });
}

export function mounting(...names: string[]): Json {
  const volumeMounts = names.map((name) => ({ name, mountPath: `/${name}` }));
  return {
    volumes: names.map((name) => ({ name, configMap: { name } })),
    containers: [{ name: "main", image: "app:1", volumeMounts }],
  };
}

export const isMounted = ({ host }: PodWorld, text: string): boolean =>
  [...host.volumes.values()].some(({ file }) => file === text);

/** Throws, with the end of the transcript, if an invariant breaks. */
export async function runTransfers(seed: number, options: WorldOptions = {}): Promise<TransferOutcome> {
  const dice = new Dice(`${seed} transfers`);
  const pods = await PodWorld.ready({
    ...{ seed, protocol: dice.pick(["h2", "h2", "http/1.1"] as const), roundTripMs: dice.pick([40, 600, 1200]) },
    flags: dice.chance(0.3) ? ["--metered"] : [],
    ...options,
  });
  const { world } = pods;
  const { wire, time, server } = world;
  wire.bytesPerSecond = dice.pick([2000, 4000, 16_000, 64_000]);
  const outcome = { worstMultiple: 0, longestGapMs: 0 };
  const content = (): string => `${dice.random()}`.padEnd(dice.pick([50, 300, 600, 1000]) * 1000, "x");
  world.observe();

  async function step(what: string, size: number, isDone: () => boolean, copies = (): number => 1): Promise<void> {
    world.note(`STEP: ${what}, ${size} bytes at ${wire.bytesPerSecond} a second`);
    const [fromMs, before] = [time.elapsedMs, spentBytes(world)];
    // A server that asks for a new connection must not cost a transfer either.
    const goAwayMs = dice.between(1, Math.ceil(Math.max(60, size / wire.bytesPerSecond))) * SECOND;
    const cancel = time.after(goAwayMs, () => dice.chance(0.4) && world.goAway.publish());
    const withinMs = 2 * MINUTE + (2 * copies() * size * SECOND) / wire.bytesPerSecond;
    await world.until(`at the end of the transfer (${what})`, isDone, withinMs);
    cancel();
    await world.run(MINUTE);
    const neededBytes = copies() * size;
    const spent = spentBytes(world) - before - (IDLE_BYTES_PER_SECOND * (time.elapsedMs - fromMs)) / SECOND;
    const allowed =
      MAX_BYTES_MULTIPLE * neededBytes + ALLOWED.bytes + ALLOWED.secondsOfLink * Math.min(wire.bytesPerSecond, 16_000);
    if (spent > allowed)
      throw world.fail(`spent ${Math.round(spent)} bytes where ${neededBytes} were needed (${what})`);
    if (neededBytes > 250_000) outcome.worstMultiple = Math.max(outcome.worstMultiple, spent / neededBytes);
  }

  try {
    let text = content();
    putConfigMap(pods, "large", text);
    pods.create("reader", mounting("large"));
    await step("a pod with a large ConfigMap", text.length, () => pods.isReady("reader") && isMounted(pods, text));

    const restore = server.objects.snapshot();
    const first = text;
    text = content();
    putConfigMap(pods, "large", text);
    await step("a change to it", text.length, () => isMounted(pods, text));

    server.objects.compact();
    wire.resetFlows();
    await step("a reconnect, with every version too old", 0, () => world.isWatching(CONFIG_MAPS));
    outcome.longestGapMs = world.longestGapMs;
    pods.killAgent();
    world.device.boot();
    await step("a restart of the agent", 0, () => world.isWatching(CONFIG_MAPS));

    const start = server.stop();
    restore();
    time.after(5 * SECOND, start);
    await step("a restore of etcd", first.length, () => isMounted(pods, first));

    // While the agent or the server was down, only Ready is asked for.
    const { lostReady } = world.seen;
    world.observe();

    // It comes as it is made, and as the watch's word of each write of its status.
    const annotations = { large: "x".repeat(100_000) };
    const writes = (): number => world.seen.requests.filter(({ path }) => path.endsWith("/large/status")).length;
    const copies = (): number => 1 + Math.max(1, writes());
    pods.create("large", {}, undefined, { annotations });
    await step("a large pod", annotations.large.length, () => pods.isReady("large"), copies);
    if (lostReady.length + world.seen.lostReady.length > 0) throw world.fail("the Node lost Ready");
    outcome.longestGapMs = Math.max(outcome.longestGapMs, world.longestGapMs);
    if (outcome.longestGapMs > MAX_GAP_MS) throw world.fail(`${Math.round(outcome.longestGapMs)} ms between renewals`);
  } catch (error) {
    throw new Error(`seed ${seed}: ${(error as Error).message}\nReplay it: npm run sim -- --transfers --seed ${seed}`);
  } finally {
    world.device.cutPower();
  }
  return outcome;
}
