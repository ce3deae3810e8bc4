import type { Clock } from "../../system/clock.ts";
import type { Pod } from "../spec/pod.ts";
import type { ImageFile } from "./image-file.ts";
import { imagesOf, repositoryOf } from "./names.ts";

const MAX_IMAGES = 200;

/** A node may not read Jobs, but a CronJob ends their names with the minute since 1970 for which they were scheduled. */
function isOfCronJob({ metadata }: Pod): boolean {
  return metadata.ownerReferences?.some(({ kind, name }) => kind === "Job" && /-\d{8}$/.test(name)) ?? false;
}

/**
 * The images that no pod here names, and that one is likely to name again. A pod that the node has turned out is replaced
 * only once the node has recovered, which may take days, so its images are awaited until a newer pod runs them or
 * another version of them. So are those of a CronJob, which has no pod between its runs.
 */
export class AwaitedImages {
  #named = new Set<string>();
  /** When the last pod that named each image went. */
  readonly #leftAtMs = new Map<string, number>();

  constructor(
    private readonly clock: Clock,
    private readonly file: ImageFile,
    /** How long the replacement of any other pod has to come. */
    private readonly graceMs: number,
  ) {}

  list(): string[] {
    const recent = [...this.#leftAtMs].filter(([, atMs]) => this.clock.monotonicMs() - atMs < this.graceMs);
    return [...this.file.state.awaited.map(({ image }) => image), ...recent.map(([image]) => image)];
  }

  update(running: Pod[], turnedOut: Pod[]): void {
    const nowMs = this.clock.monotonicMs();
    const named = new Set(running.flatMap(imagesOf));
    for (const image of this.#named.difference(named)) this.#leftAtMs.set(image, nowMs);
    for (const [image, atMs] of this.#leftAtMs) if (nowMs - atMs >= this.graceMs) this.#leftAtMs.delete(image);
    this.#named = named;

    const { state } = this.file;
    const createdAt = ({ metadata }: Pod): string => metadata.creationTimestamp ?? "";
    const since = new Map(state.awaited.map(({ image, podCreatedAt }) => [image, podCreatedAt]));
    for (const pod of turnedOut)
      for (const image of imagesOf(pod)) if (!since.has(image)) since.set(image, createdAt(pod));
    for (const pod of running.filter(isOfCronJob))
      for (const image of imagesOf(pod))
        if (createdAt(pod) >= (since.get(image) ?? "")) since.set(image, createdAt(pod));
    const isReplaced = (image: string, podCreatedAt: string): boolean =>
      running.some(
        (pod) => createdAt(pod) > podCreatedAt && imagesOf(pod).map(repositoryOf).includes(repositoryOf(image)),
      );
    const awaited = [...since]
      .flatMap(([image, podCreatedAt]) => (isReplaced(image, podCreatedAt) ? [] : { image, podCreatedAt }))
      .slice(-MAX_IMAGES);
    if (Bun.deepEquals(awaited, state.awaited)) return;
    state.awaited = awaited;
    void this.file.save();
  }
}
