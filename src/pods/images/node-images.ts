import type { Settings } from "../../config/settings.ts";
import type { Image } from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { NodeImage } from "../../node/runtime.ts";
import { sleep, Topic, Wakeup } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Pleg } from "../runtime/pleg.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { Downloads } from "./downloads.ts";
import type { ImageFile } from "./image-file.ts";
import { isNamed } from "./names.ts";

interface NodeImagesParts {
  settings: Pick<Settings, "nodeStatusMaxImages">;
  clock: Clock;
  runtime: Runtime;
  runtimeMonitor: Pick<RuntimeMonitor, "state" | "changed">;
  pleg: Pick<Pleg, "podChanged">;
  downloads: Pick<Downloads, "pulled">;
  imageFile: Pick<ImageFile, "state">;
}

/** How soon an image is noticed that no pod of the node's brought or used. */
const LIST_EVERY_MS = 120_000;
/** Pods that start together cost one list, and one write of the Node. */
const PAUSE_MS = 10_000;
const MAX_NAMES = 5;

/**
 * As the kubelet lists them: the largest first, each by its digests and then its tags. A negative `max` is no limit.
 * The Node is the only place that shows a pre-pulled image, so those come first, and past any limit but 0.
 */
export function nodeImagesOf(images: Image[], max: number, prePull: string[] = []): NodeImage[] {
  const first = new Set(images.filter((image) => prePull.some((name) => isNamed(image, name))));
  return images
    .toSorted(
      (a, b) => Number(first.has(b)) - Number(first.has(a)) || b.sizeBytes - a.sizeBytes || (a.id < b.id ? -1 : 1),
    )
    .map(({ repoDigests, repoTags, sizeBytes }) => ({
      names: [...repoDigests.toSorted(), ...repoTags.toSorted()].slice(0, MAX_NAMES),
      sizeBytes,
    }))
    .filter(({ names }) => names.length > 0)
    .slice(0, max < 0 ? undefined : max && Math.max(max, first.size));
}

/** Keeps the list of images for the Node's status. */
export class NodeImages {
  readonly changed = new Topic();
  /** Undefined until the runtime has answered. */
  list: NodeImage[] | undefined;
  readonly #wakeup = new Wakeup();

  constructor(private readonly parts: NodeImagesParts) {
    parts.pleg.podChanged.subscribe(this.#wakeup.ring);
    parts.downloads.pulled.subscribe(this.#wakeup.ring);
    parts.runtimeMonitor.changed.subscribe(() => this.list ?? this.#wakeup.ring());
  }

  async run(signal: AbortSignal): Promise<never> {
    const { settings, clock, runtime, runtimeMonitor, imageFile } = this.parts;
    for (;;) {
      if (runtimeMonitor.state.kind === "up") {
        // The monitor reports a runtime that fails.
        const reply = await runtime.call("ListImages", {}, signal).catch(() => undefined);
        const list = reply
          ? nodeImagesOf(reply.images, settings.nodeStatusMaxImages, imageFile.state.prePull)
          : this.list;
        const isChanged = !Bun.deepEquals(list, this.list);
        this.list = list;
        if (isChanged) this.changed.publish();
        await sleep(clock, PAUSE_MS, signal);
      }
      await this.#wakeup.wait(clock, LIST_EVERY_MS, signal);
    }
  }
}
