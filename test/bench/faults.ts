/** The soak's faults. Each strikes every device, lasts a while, and is over when it resolves. */
import type { Agent } from "../support/agent.ts";
import { nodePath } from "../support/api.ts";
import type { Host } from "../support/host.ts";
import { dropFlows, type Rig } from "./device.ts";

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
  const shape = (script: (device: string) => string): Promise<void> =>
    each(scene, ({ host }) => Promise.all([host.sh(script("eth0")), scene.rig.network.sh(script(host.wire.name))]));
  const bucket = (device: string, rate: string): string =>
    `tc qdisc replace dev ${device} root tbf rate ${rate} burst 1600 limit 1000000`;
  await shape((device) => bucket(device, "8bit"));
  // The bucket starts full, and would let a few heartbeats through. This empties it.
  const spend = `head -c 1400 /dev/zero >/dev/udp/${scene.rig.network.address}/9`;
  await each(scene, ({ host }) => host.must(["bash", "-c", spend]));
  await scene.last(3, 10);
  await shape((device) => bucket(device, "1gbit"));
  await Bun.sleep(2000);
  await shape((device) => `tc qdisc del dev ${device} root`);
}

/** There and back, since the wire's filters know a host by its first address. The Node must follow each time. */
function changeAddress(scene: Scene): Promise<void> {
  const { network, cluster } = scene.rig;
  return each(scene, async ({ host, agent }) => {
    for (const address of [`10.77.0.${200 + host.wire.index}`, host.wire.address]) {
      await host.sh(
        `ip -4 addr flush dev eth0; ip addr add ${address}/24 dev eth0; ip route add default via ${network.address}`,
      );
      await agent.until(`the Node to have the address ${address}`, async () =>
        JSON.stringify((await cluster.api.get(nodePath(host.name))).status.addresses).includes(`"${address}"`),
      );
    }
  });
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
