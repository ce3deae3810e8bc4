/** For `--once`: network namespaces that stand in for pods, with no image and no runtime. */
import { closeSync, openSync } from "node:fs";
import * as v from "valibot";
import { toolPath } from "../pods/host/programs.ts";
import { sleep } from "../system/async.ts";
import { familyOf, ipToBytes } from "../values/cidr.ts";
import { CNI_NETWORK } from "./cni-config.ts";
import type { Runner } from "./nftables.ts";
import type { Address } from "./service-ports.ts";
import { ADDRESS_FAMILY, syscalls } from "./syscalls.ts";

const CLONE_NEWNET = 0x4000_0000;
const SOCK_STREAM_CLOEXEC_NONBLOCK = 1 | 0o2000000 | 0o4000;
const [POLLOUT, POLL_MS] = [4, 20];
const OWN_NAMESPACE = "/proc/thread-self/ns/net";

function socketAddress({ ip, port }: Address): Buffer {
  const family = familyOf(ip);
  const bytes = Buffer.alloc(family === 4 ? 16 : 28);
  bytes.writeUInt16LE(ADDRESS_FAMILY[family]);
  bytes.writeUInt16BE(port, 2);
  ipToBytes(ip).copy(bytes, family === 4 ? 4 : 8);
  return bytes;
}

/** Runs `work` on this thread after `move`, and returns to the namespace that the thread was in. */
function away<T>(move: () => number, work: () => T): T {
  const home = openSync(OWN_NAMESPACE, "r");
  try {
    if (move() !== 0) throw new Error("cannot enter a network namespace, which takes root");
    return work();
  } finally {
    syscalls().setns(home, CLONE_NEWNET);
    closeSync(home);
  }
}

const CniResult = v.pipe(v.string(), v.parseJson(), v.object({ ips: v.array(v.object({ address: v.string() })) }));

/** It ends when it is disposed of, or with this process, and takes its links with it. */
export class Namespace implements Disposable {
  readonly #fd = away(
    () => syscalls().unshare(CLONE_NEWNET),
    () => openSync(OWN_NAMESPACE, "r"),
  );
  readonly #sockets: number[] = [];

  /** Only what `work` does before it first waits happens in the namespace: a socket that it opens, a program it starts. */
  readonly enter = <T>(work: () => T): T => away(() => syscalls().setns(this.#fd, CLONE_NEWNET), work);

  /** Runs the `ptp` plugin for this namespace, as a runtime would. After ADD, gives its addresses. */
  async runPlugin(
    system: Runner,
    call: { command: "ADD" | "DEL"; id: string; plugin: string; binDirs: string[]; config: object },
    signal: AbortSignal,
  ): Promise<string[]> {
    const env = {
      PATH: toolPath(system.env),
      CNI_COMMAND: call.command,
      CNI_CONTAINERID: call.id,
      CNI_NETNS: `/proc/${process.pid}/fd/${this.#fd}`,
      CNI_IFNAME: "eth0",
      CNI_PATH: call.binDirs.join(":"),
    };
    const input = JSON.stringify({ ...CNI_NETWORK, ...call.config });
    const { exit, stdout } = await system.run({ argv: [call.plugin], env, input, maxOutputBytes: 64 << 10 }, signal);
    if (exit !== 0) throw new Error(`${call.plugin} failed: ${stdout.slice(0, 400)}`);
    return call.command === "ADD"
      ? v.parse(CniResult, stdout).ips.map(({ address }) => address.replace(/\/.*/, ""))
      : [];
  }

  /** The kernel completes connections to it, so nothing need accept them. */
  listen(address: Address): void {
    const { bind, listen } = syscalls();
    const [fd, bytes] = [this.#socket(address), socketAddress(address)];
    if (bind(fd, bytes, bytes.length) !== 0 || listen(fd, 8) !== 0) throw new Error(`cannot listen at ${address.ip}`);
  }

  async connects(address: Address, system: Runner, timeoutMs: number, signal: AbortSignal): Promise<boolean> {
    const { connect, poll } = syscalls();
    const [fd, bytes] = [this.#socket(address), socketAddress(address)];
    connect(fd, bytes, bytes.length);
    const watched = new Int32Array([fd, POLLOUT]);
    for (let waitedMs = 0; poll(watched, 1, 0) === 0; waitedMs += POLL_MS) {
      if (waitedMs >= timeoutMs) return false;
      await sleep(system.clock, POLL_MS, signal);
    }
    // The upper half holds what happened: writable, with neither an error nor a hang-up.
    return (watched[1] ?? 0) >> 16 === POLLOUT;
  }

  [Symbol.dispose](): void {
    for (const fd of [...this.#sockets, this.#fd]) closeSync(fd);
  }

  #socket({ ip }: Address): number {
    const fd = this.enter(() => syscalls().socket(ADDRESS_FAMILY[familyOf(ip)], SOCK_STREAM_CLOEXEC_NONBLOCK, 0));
    if (fd < 0) throw new Error(`the kernel has no IPv${familyOf(ip)}`);
    this.#sockets.push(fd);
    return fd;
  }
}
