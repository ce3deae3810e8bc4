import { join } from "node:path";
import * as v from "valibot";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import type { Disk } from "../system/disk.ts";
import { reasonOf } from "../system/errors.ts";
import { StateFile } from "../system/state-file.ts";
import { Ip, Port } from "./service.ts";

/** While this file exists, the device may hold something of the pod network. */
export const STATE_FILE = "network.json";
export const SERVICES_FILE = "services.json";
/** For what must outlast the agent and not the boot. systemd empties /run/limpet when the service stops. */
export const RUN_FOLDER = "/run/limpet-network";

const ApiRoute = v.object({
  host: v.string(),
  port: Port,
  /** Absent behind a proxy. */
  ip: v.optional(Ip),
  /** Whether it answers a caller who names the Service's address. Absent until that has been tried. */
  takesServiceIp: v.optional(v.boolean()),
});
export type ApiRoute = v.InferOutput<typeof ApiRoute>;

const Schema = v.object({
  version: v.literal(1),
  cniConfigFile: v.optional(v.string()),
  /** That of the uplink, when there last was one. */
  mtu: v.optional(v.number()),
  /** How the agent last reached the API server. */
  api: v.optional(ApiRoute),
});
type Stored = v.InferOutput<typeof Schema>;

export function stateFile(disk: Disk, rootDir: string): StateFile<Stored> {
  return new StateFile(disk, join(rootDir, STATE_FILE), Schema);
}

/** What the pod network has learnt, and needs again at a boot with no network. */
export class NetworkState {
  #isStored = false;

  private constructor(
    private readonly file: StateFile<Stored>,
    private readonly problems: ProblemBoard,
    public value: Stored,
  ) {}

  /** All that a damaged file held is learnt again. */
  static async load(disk: Disk, rootDir: string, problems: ProblemBoard): Promise<NetworkState> {
    const file = stateFile(disk, rootDir);
    return new NetworkState(file, problems, (await file.read().catch(() => undefined)) ?? { version: 1 });
  }

  /** A write that fails is a problem, and the next call tries it again. */
  async update(change: Partial<Stored> = {}): Promise<void> {
    const value = { ...this.value, ...change };
    if (this.#isStored && Bun.deepEquals(value, this.value)) return;
    this.value = value;
    try {
      await this.file.write(value);
      this.#isStored = true;
      this.problems.report("network file", undefined);
    } catch (error) {
      this.#isStored = false;
      const message = `cannot write ${this.file.path}: ${reasonOf(error)}`;
      this.problems.report("network file", problem("services-not-stored", message));
    }
  }
}
