import { join } from "node:path";
import type { Settings } from "../config/settings.ts";
import type { Runtime } from "../cri/runtime.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import { sleep, Topic } from "../system/async.ts";
import { Backoff, retry } from "../system/backoff.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import { reasonOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { CNI_FILE, CNI_NETWORK, cniConfig, runtimeCni, USUAL_MTU } from "./cni-config.ts";
import { uplinkMtu } from "./device-links.ts";
import type { NetworkState } from "./network-state.ts";

interface KeeperParts {
  settings: Pick<Settings, "podCIDR" | "cniConfDir">;
  system: Pick<System, "clock" | "random" | "disk">;
  problems: ProblemBoard;
  state: NetworkState;
}

const CHECK_MS = 15_000;
/** The runtime notices a new file within moments. These many looks later, it is using another. */
const LOOKS_UNTIL_PROBLEM = 6;

/** Keeps the CNI config in the runtime's folder. */
export class CniKeeper {
  readonly changed = new Topic();
  /** The runtime has loaded the config. A sandbox made earlier would be on another network. */
  isInUse = false;

  constructor(private readonly parts: KeeperParts) {}

  async run(runtime: Runtime, signal: AbortSignal): Promise<never> {
    const { settings, system, problems } = this.parts;
    const { clock, random } = system;
    // A runtime that is down has a problem of its own.
    const ask = (): ReturnType<typeof runtimeCni> =>
      retry(
        clock,
        new Backoff(random, 100, 1000),
        signal,
        () => runtimeCni(runtime, signal),
        () => {},
      );
    const path = join(settings.cniConfDir ?? (await ask()).confDir, CNI_FILE);
    for (const looks = new Backoff(random, 100, 5000); ; ) {
      let trouble = await this.#write(path).then(
        () => undefined,
        (error) => `cannot write ${path}: ${reasonOf(error)}`,
      );
      if (!this.isInUse) {
        const { networks, confDir } = await ask();
        this.isInUse = networks ? networks.includes(CNI_NETWORK.name) : !trouble;
        if (this.isInUse) this.changed.publish();
        else if (looks.failures >= LOOKS_UNTIL_PROBLEM)
          trouble ??= `the runtime does not use ${path}: it takes the first file in ${confDir}`;
      }
      const remedy =
        "Set cniConfDir to the runtime's CNI folder. That must be writable, with no file that sorts earlier.";
      problems.report("CNI config", trouble ? problem("pod-network-not-ready", trouble, remedy) : undefined);
      await sleep(clock, this.isInUse ? CHECK_MS : looks.nextMs(), signal);
    }
  }

  async #write(path: string): Promise<void> {
    const { settings, system, state } = this.parts;
    const { cniConfigFile: earlier, mtu: lastMtu = USUAL_MTU } = state.value;
    if (earlier && earlier !== path) await removeDurably(system.disk, earlier);
    const mtu = (await uplinkMtu()) ?? lastMtu;
    await state.update({ cniConfigFile: path, mtu });
    await writeDurably(system.disk, path, cniConfig(settings.podCIDR, mtu), 0o644);
  }
}
