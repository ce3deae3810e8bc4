/** `images.json`: what the runtime does not know of its images. */
import { join } from "node:path";
import * as v from "valibot";
import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { diskRemedy } from "../../problems/disk-remedy.ts";
import { problem } from "../../problems/problem.ts";
import type { Disk } from "../../system/disk.ts";
import { reasonOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { StateFile } from "../../system/state-file.ts";

const strings = v.array(v.string());
const PullRecordSchema = v.object({
  /** It was on the device before limpet first pulled it. */
  preloaded: v.boolean(),
  /** It was pulled with no login, or with the node's own. */
  open: v.boolean(),
  /** The Secrets that have pulled it, each with a salted digest of its login. */
  secrets: v.array(v.object({ uid: v.optional(v.string()), digest: v.string() })),
});
const ImageStateSchema = v.object({
  version: v.literal(1),
  /** By image id. */
  pulled: v.record(v.string(), PullRecordSchema),
  /** The images that a Secret may have pulled, though no record says so yet. */
  intents: strings,
  /** An earlier file was damaged, so an image with no record may be private all the same. */
  hasLostRecords: v.boolean(),
  /** The Node's annotation, as it was last seen. */
  prePull: strings,
  /** The images of pods that the node has turned out, and of CronJobs, each with its pod's creationTimestamp. */
  awaited: v.array(v.object({ image: v.string(), podCreatedAt: v.string() })),
  /** The ids of the images that pods have started, in the order of their first start. */
  started: v.optional(strings, []),
  /** The image that each workload's container last started with. */
  containers: v.optional(
    v.array(v.object({ key: v.string(), image: v.string(), id: v.string(), podCreatedAt: v.string() })),
    [],
  ),
  /** The unpacked layers that are known to be on the disk, and the last boot in which the others were seen to. */
  flushed: v.optional(v.object({ bootId: v.string(), snapshots: strings })),
});

export type PullRecord = v.InferOutput<typeof PullRecordSchema>;
export type ImageState = v.InferOutput<typeof ImageStateSchema>;

interface ImageFileParts {
  settings: Pick<Settings, "rootDir">;
  disk: Disk;
  log: Log;
  problems: ProblemBoard;
}

export class ImageFile {
  /** Whoever changes it calls `save`. */
  state: ImageState = {
    version: 1,
    pulled: {},
    intents: [],
    hasLostRecords: false,
    prePull: [],
    awaited: [],
    started: [],
    containers: [],
  };
  readonly #file: StateFile<ImageState>;
  #saved = JSON.stringify(this.state);

  constructor(private readonly parts: ImageFileParts) {
    const path = join(parts.settings.rootDir, "images.json");
    this.#file = new StateFile(parts.disk, path, ImageStateSchema, { maxBytes: 8 << 20 });
  }

  async load(): Promise<void> {
    try {
      this.state = (await this.#file.read()) ?? this.state;
      this.#saved = JSON.stringify(this.state);
    } catch (error) {
      const details = { file: this.#file.path, cause: reasonOf(error) };
      this.parts.log.warn("cannot read who may run which image, so new pods must ask the registry again", details);
      this.state.hasLostRecords = true;
    }
  }

  /** A failure is a problem, and the next call tries again. */
  async save(): Promise<void> {
    const text = JSON.stringify(this.state);
    try {
      if (text !== this.#saved) {
        // Until this write has ended, the file holds neither the old state nor the new one for certain.
        this.#saved = "";
        await this.#file.write(this.state);
        if (text === JSON.stringify(this.state)) this.#saved = text;
      }
      this.parts.problems.report("image file", undefined);
    } catch (error) {
      const message = `cannot store ${this.#file.path}: ${reasonOf(error)}`;
      this.parts.problems.report("image file", problem("checkpoint-unwritable", message, diskRemedy(error)));
    }
  }
}
