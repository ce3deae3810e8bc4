/** The soak's faults. Each strikes every device, lasts a while, and is over when it resolves. */
import { randomBytes } from "node:crypto";
import type { Agent } from "../support/agent.ts";
import { nodePath } from "../support/api.ts";
import type { Host } from "../support/host.ts";
import { mobileLink, slowDown } from "../support/slow-wire.ts";
import { dropFlows, type Rig } from "./device.ts";

/** One pod of each device mounts it. */
export const SOAK_CONFIG_MAP = "/api/v1/namespaces/default/configmaps/soak";

export interface Victim {
  host: Host;
  agent: Agent;
}

export interface Scene {
  rig: Rig;
  victims: Victim[];
  /** The only one whose agent is killed, since a restart would hide a leak in the other. */
  mortal: Victim;
  /** Waits for a seeded random time between these bounds. */
  last(minSeconds: number, maxSeconds: number): Promise<void>;
}

const each = async ({ victims }: Scene, act: (victim: Victim) => Promise<unknown>): Promise<void> =>
  void (await Promise.all(victims.map(act)));

/** A connection may be missing for a moment, as during a rotation. */
const dropAllFlows = (scene: Scene): Promise<void> =>
  each(scene, ({ host, agent }) =>
    agent.until("a connection to drop", () => dropFlows(scene.rig, host).then(() => true)),
  );

async function filter(scene: Scene, statement: string, minSeconds: number, maxSeconds: number): Promise<void> {
  await each(scene, ({ host }) => host.wire.filter(statement));
  await scene.last(minSeconds, maxSeconds);
  await each(scene, ({ host }) => host.wire.heal());
}

/** Packets queue in both directions, and all arrive once the queues are opened. */
async function stall(scene: Scene): Promise<void> {
  const { network } = scene.rig;
  // The datagram empties a bucket that starts full, and wakes a queue that would sleep on at its old rate.
  const script = (device: string, rate: string, peer: string): string => `
    tc qdisc replace dev ${device} root tbf rate ${rate} burst 1600 limit 1000000
    bash -c 'head -c 1400 /dev/zero >/dev/udp/${peer}/9'`;
  const shape = (rate: string): Promise<void> =>
    each(scene, ({ host }) =>
      Promise.all([
        host.sh(script("eth0", rate, network.address)),
        network.sh(script(host.wire.name, rate, host.wire.address)),
      ]),
    );
  await shape("8bit");
  await scene.last(3, 10);
  // The open queues stay in place, since removing one would drop what it holds.
  await shape("1gbit");
}

/**
 * There and back, since the wire's filters know a host by its first address. The Node must show each address before
 * the next move. Nothing is awaited after the last, or the recovery would pass as a part of the fault.
 */
async function changeAddress(scene: Scene): Promise<void> {
  const { network, cluster } = scene.rig;
  const home = ({ wire }: Host): string => wire.address;
  const away = ({ wire }: Host): string => `10.77.0.${200 + wire.index}`;
  const untilShown = (addressOf: typeof home): Promise<void> =>
    each(scene, ({ host, agent }) =>
      agent.until(`the Node to have the address ${addressOf(host)}`, async () =>
        JSON.stringify((await cluster.api.get(nodePath(host.name))).status.addresses).includes(`"${addressOf(host)}"`),
      ),
    );
  const moveTo = (addressOf: typeof home): Promise<void> =>
    each(scene, ({ host }) =>
      host.sh(
        `ip -4 addr flush dev eth0; ip addr add ${addressOf(host)}/24 dev eth0; ip route add default via ${network.address}`,
      ),
    );
  await untilShown(home);
  await moveTo(away);
  await untilShown(away);
  await moveTo(home);
}

export const FAULTS: Record<string, (scene: Scene) => Promise<void>> = {
  // These stay dropped while the agent recovers.
  "dropped flows": dropAllFlows,
  "20% loss": (scene) => filter(scene, "numgen random mod 100 < 20 drop", 15, 30),
  "a radio stall": stall,
  "a changed address": changeAddress,
  // Heartbeats are small, so it takes a new handshake to meet the fault.
  "large packets dropped": async (scene) => {
    await dropAllFlows(scene);
    await filter(scene, "meta length > 1000 drop", 10, 25);
  },
  // A download is under way for most of it.
  "a slow link": async (scene) => {
    const { network, cluster } = scene.rig;
    await using slow = new AsyncDisposableStack();
    for (const { host } of scene.victims) slow.use(await slowDown(network, host.wire, mobileLink(64)));
    await cluster.api.patch(SOAK_CONFIG_MAP, { data: { file: randomBytes(100_000).toString("base64") } });
    await scene.last(20, 60);
  },
  "an outage": (scene) => filter(scene, "drop", 10, 70),
  "an API server restart": async (scene) => {
    await scene.rig.cluster.stopApiServer();
    await scene.last(0, 5);
    await scene.rig.cluster.startApiServer();
  },
  SIGKILL: async ({ mortal, last }) => {
    await last(0, 3);
    await mortal.agent.stop("SIGKILL");
    await last(0, 3);
    await mortal.agent.start();
  },
};
