/** Makes a host's wire as slow as a mobile link. It works in user space, since many kernels lack netem. Needs root. */
import { join } from "node:path";
import type { Network, Wire } from "./network.ts";
import { Child, plainEnv } from "./process.ts";
import { until } from "./wait.ts";

export interface LinkSpeed {
  /** Each way. */
  kilobitsPerSecond: number;
  roundTripMs: number;
  /** A packet that would wait longer than this is dropped. */
  queueMs: number;
}

export const mobileLink = (kilobitsPerSecond: number): LinkSpeed => ({
  kilobitsPerSecond,
  roundTripMs: 600,
  queueMs: 2000,
});

/** The wire stays slow until the result is disposed of. Open connections survive both changes. */
export async function slowDown(network: Network, wire: Wire, speed: LinkSpeed): Promise<AsyncDisposable> {
  const [bridge, near, far] = ["br", "near", "far"].map((part) => `${wire.name}-${part}`);
  await network.sh(`
    ip link add name ${bridge} up type bridge mcast_snooping 0
    ip tuntap add ${near} mode tap; ip link set ${near} master ${bridge} up
    ip tuntap add ${far} mode tap; ip link set ${far} master br0 up
    bridge link set dev ${far} flood off`);
  const program = [process.execPath, join(import.meta.dir, "slow-wire-relay.ts"), near, far, JSON.stringify(speed)];
  const relay = new Child(network.wrap(program), { env: plainEnv() });
  await until("the slow wire", () => relay.output.includes("ready"), { explain: () => relay.output });
  const mac = `02:00:00:77:01:${wire.index.toString(16).padStart(2, "0")}`;
  await network.sh(`ip link set ${wire.name} master ${bridge}; bridge fdb replace ${mac} dev ${far} master static`);
  return {
    async [Symbol.asyncDispose](): Promise<void> {
      await relay.stop("SIGKILL");
      // The host may be off by now, and its end of the wire gone.
      await network.sh(`
        ip link del ${bridge}; ip link del ${near}; ip link del ${far}
        ip link set ${wire.name} master br0 || exit 0
        bridge link set dev ${wire.name} flood off
        bridge fdb replace ${mac} dev ${wire.name} master static`);
    },
  };
}
