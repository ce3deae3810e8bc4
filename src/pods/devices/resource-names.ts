import * as v from "valibot";
import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { Slots } from "../../system/async.ts";
import { type Disk, orMissing } from "../../system/disk.ts";
import { removeDurably, writeDurably } from "../../system/durable.ts";
import { reasonOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { seal, unseal } from "../checkpoint/envelope.ts";
import { resourceNamesFile } from "./source.ts";

export interface NamesParts {
  settings: Pick<Settings, "rootDir">;
  disk: Disk;
  log: Log;
  problems: ProblemBoard;
  stopping: AbortSignal;
}

const Stored = v.object({ resources: v.array(v.string()) });

/**
 * Stores which of the Node's resources stand for devices. Before its plugin is back, one would otherwise pass for an
 * administrator's, and a new pod would start without its device.
 */
export class ResourceNames {
  readonly #file: string;
  readonly #turns = new Slots(1);
  #stored: string[] = [];

  constructor(private readonly parts: NamesParts) {
    this.#file = resourceNamesFile(parts.settings);
  }

  async load(): Promise<string[]> {
    try {
      const bytes = await orMissing(this.parts.disk.read(this.#file, 1 << 20));
      if (bytes) this.#stored = unseal(bytes.toString(), Stored).resources;
    } catch (error) {
      this.parts.log.warn("cannot read the names of device resources", { file: this.#file, cause: reasonOf(error) });
    }
    return this.#stored;
  }

  /** Says whether they are stored. */
  async save(names: Iterable<string>): Promise<boolean> {
    const { disk, problems, stopping } = this.parts;
    const resources = [...names].sort();
    const endTurn = await this.#turns.take(stopping);
    try {
      if (!Bun.deepEquals(resources, this.#stored))
        await (resources.length > 0
          ? writeDurably(disk, this.#file, seal({ resources }))
          : removeDurably(disk, this.#file));
      problems.report(this.#file, undefined);
      this.#stored = resources;
      return true;
    } catch (error) {
      problems.report(this.#file, problem("pod-support-failing", `cannot write ${this.#file}: ${reasonOf(error)}`));
      return false;
    } finally {
      endTurn();
    }
  }
}
