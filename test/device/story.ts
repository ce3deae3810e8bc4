/** What a story on a device is given. */
import { join } from "node:path";
import { compile, REPOSITORY } from "../../build/compile.ts";
import { platformNamed } from "../../build/platforms.ts";
import { binary } from "../support/agent.ts";
import { Cluster, type ClusterOptions } from "../support/cluster.ts";
import { Network } from "../support/network.ts";
import { earlierBinary, nextBinary } from "../support/releases.ts";
import { Device } from "./device.ts";
import { type BootOptions, Guest } from "./guest.ts";
import type { Architecture } from "./image.ts";

const OWN_ARCHITECTURE = process.arch === "x64" ? "amd64" : "arm64";

/** The file that `npm run release` makes. For this machine's own architecture, that is the usual build. */
async function releaseFile(architecture: Architecture): Promise<string> {
  if (architecture === OWN_ARCHITECTURE) return binary();
  const name = architecture === "amd64" ? "linux-x64" : "linux-arm64";
  return compile({ outfile: join(REPOSITORY, `dist/release/limpet-${name}`), platform: await platformNamed(name) });
}

const BINARIES = {
  next: nextBinary,
  earlier: earlierBinary,
  bun: async (): Promise<string> => process.execPath,
};

export interface DeviceOptions extends BootOptions {
  /** Default: this machine's, though it is emulated too. */
  architecture?: Architecture;
  /** What /media has besides `limpet`. */
  binaries?: (keyof typeof BINARIES)[];
  cluster?: ClusterOptions;
}

export class Story implements AsyncDisposable {
  readonly #stack = new AsyncDisposableStack();
  #guest: Guest | undefined;

  constructor(
    /** From 0 to 1, by the run's seed. */
    readonly random: () => number,
    /** How many power cuts each kind of work gets. */
    readonly cuts: number,
  ) {}

  /** A device that is on, and has limpet in /media but not installed, with a control plane of its own. */
  async device(options: DeviceOptions = {}): Promise<Device> {
    const { architecture = OWN_ARCHITECTURE, binaries = [] } = options;
    const media: Record<string, string> = { limpet: await releaseFile(architecture) };
    for (const name of binaries) media[name] = await BINARIES[name]();
    const network = this.#stack.use(await Network.create());
    const cluster = this.#stack.use(await Cluster.start({ network, ...options.cluster }));
    this.#guest = this.#stack.use(await Guest.start(network, { architecture, media }, options));
    return new Device(this.#guest, cluster);
  }

  /** Runs one named part, and prints it with its time and with the note that it returns, if any. */
  async step(name: string, body: () => Promise<unknown>): Promise<void> {
    const startedMs = performance.now();
    const line = (verdict: string): string =>
      `  ${verdict} ${((performance.now() - startedMs) / 1000).toFixed(0).padStart(4)} s  ${name}`;
    try {
      const note = await body();
      console.log(line("ok  ") + (typeof note === "string" ? `: ${note}` : ""));
    } catch (error) {
      console.log(line("FAIL"));
      throw error;
    }
  }

  async logs(): Promise<string> {
    return (await this.#guest?.logs()) ?? "";
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#stack.disposeAsync();
  }
}
