import { join } from "node:path";
import * as v from "valibot";
import type { ProblemBoard } from "../problems/board.ts";
import { diskRemedy } from "../problems/disk-remedy.ts";
import { problem } from "../problems/problem.ts";
import { IDLE_MS, Wakeup } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { Disk } from "../system/disk.ts";
import { reasonOf } from "../system/errors.ts";
import { StateFile } from "../system/state-file.ts";
import type { NodeView } from "./node-view.ts";

const Stored = v.object({ version: v.literal(1), name: v.string(), cordoned: v.boolean() });
const RETRY_MS = 30_000;

/** Whether the Node was cordoned when last seen. It is on disk because a Node may be deleted while its device is off. */
export class CordonMemory {
  private constructor(
    private readonly file: StateFile<v.InferOutput<typeof Stored>>,
    public cordoned: boolean,
  ) {}

  static async load(disk: Disk, rootDir: string, name: string): Promise<CordonMemory> {
    const file = new StateFile(disk, join(rootDir, "node.json"), Stored);
    const stored = await file.read().catch(() => undefined);
    return new CordonMemory(file, stored?.name === name && stored.cordoned);
  }

  /** Follows the Node in view, and stores each change of its cordon. */
  async run(view: NodeView, clock: Clock, problems: ProblemBoard, signal: AbortSignal): Promise<never> {
    const wakeup = new Wakeup();
    let stored = this.cordoned;
    view.changed.subscribe(() => {
      if (view.node) this.cordoned = view.node.spec.unschedulable ?? false;
      wakeup.ring();
    });
    for (;;) {
      const { cordoned } = this;
      try {
        if (cordoned !== stored) await this.file.write({ version: 1, name: view.name, cordoned });
        stored = cordoned;
        problems.report("cordon", undefined);
      } catch (error) {
        const message = `cannot store the Node's cordon in ${this.file.path}: ${reasonOf(error)}`;
        problems.report("cordon", { ...problem("state-unwritable", message, diskRemedy(error)), severity: "warning" });
      }
      await wakeup.wait(clock, cordoned === stored ? IDLE_MS : RETRY_MS, signal);
    }
  }
}
