import type { SandboxConfig } from "../../cri/messages.ts";
import type { Cancel } from "../../system/clock.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import type { PodHandle } from "../managed-pod.ts";
import { type Progress, type RetryState, setUpKey } from "../plan/steps.ts";
import type { PullNotes } from "../plan/sync-input.ts";
import type { PodResource } from "../pod-resource.ts";
import { parseImageName } from "../spec/image-name.ts";
import type { Container, Pod } from "../spec/pod.ts";
import { containerNamed, plannedContainers, withVolumeImages } from "../spec/traits.ts";
import { imagesOf } from "./names.ts";
import type { PullBoard } from "./pull-board.ts";
import { type ImagePuller, PULL_FAILED } from "./puller.ts";

export interface ImageHooks {
  /** Something that the plan or the status depends on has changed. */
  changed(): void;
  /** What was being pulled ahead is no longer what the pod needs. */
  cancelPull(): void;
  /** All that was being pulled ahead is on the device. */
  pulled(): void;
}

/**
 * Pulls the images that must be on the device before an older version stops: those of a live pod's new spec, or all of a
 * pod that has a predecessor. Any other image is pulled when its container starts.
 */
export class PodImages implements PodResource {
  readonly name = "images";
  readonly close: Cancel;
  /** As its source last gave it. */
  #latest: Pod;
  #predecessor: Pod | undefined;
  /** What the pod that is to follow this one waits for. */
  #successorNote: string | undefined;

  constructor(
    private readonly board: PullBoard,
    private readonly handle: PodHandle,
    readonly puller: ImagePuller,
    private readonly inputs: { refresh(signal: AbortSignal): Promise<void> },
    private readonly hooks: ImageHooks,
  ) {
    this.#latest = handle.pod;
    this.close = board.changed.subscribe(hooks.changed);
  }

  get latest(): Pod {
    return this.#latest;
  }

  get ready(): boolean {
    return !this.#predecessor;
  }

  get dueAtMs(): number {
    return this.#lacking().length > 0 ? 0 : Infinity;
  }

  get hasAll(): boolean {
    return this.#needed().every(({ image }) => this.puller.has(image));
  }

  /** Whether it has got as far as running its containers on this device. */
  get hasRun(): boolean {
    return this.handle.pod.spec.containers.every(({ image }) => this.puller.ran.includes(image));
  }

  /** The pod to run. Containers that have run keep their images until all their new ones are on the device. */
  hold(latest: Pod): Pod {
    if (!Bun.deepEquals(imagesOf(latest), imagesOf(this.#latest))) this.hooks.cancelPull();
    this.#latest = latest;
    const changed = this.#changed();
    this.#noteSuperseded();
    if (changed.every(({ image }) => this.puller.has(image))) return latest;
    const keep = (container: Container): Container =>
      changed.includes(container) ? { ...container, image: this.#runningImage(container) } : container;
    const { containers, initContainers } = latest.spec;
    const spec = { ...latest.spec, containers: containers.map(keep) };
    return { ...latest, spec: initContainers ? { ...spec, initContainers: initContainers.map(keep) } : spec };
  }

  /** Nothing of the pod starts while it has a predecessor. */
  setHandover(predecessor: Pod | undefined, successorNote: string | undefined): void {
    const isSame = predecessor?.metadata.uid === this.#predecessor?.metadata.uid;
    if (isSame && successorNote === this.#successorNote) return;
    this.#predecessor = predecessor;
    this.#successorNote = successorNote;
    this.#noteSuperseded();
    this.hooks.changed();
  }

  async setUp(signal: AbortSignal): Promise<void> {
    for (const container of this.#lacking()) await this.puller.pullAhead(container, signal);
    // On a slow link those reads would be most of the time in which neither version runs.
    await this.inputs.refresh(signal);
    signal.throwIfAborted();
    this.hooks.pulled();
  }

  async adjustSandbox(config: SandboxConfig, _isNew: boolean, signal: AbortSignal): Promise<SandboxConfig> {
    await this.puller.untilSandboxCanStart(signal);
    return config;
  }

  observe(): void {
    this.puller.noteRuns(imagesOf(this.#latest));
    this.#noteSuperseded();
  }

  save(): Partial<PodRecord> {
    const { ran, pulledAhead, imageRefs } = this.puller;
    return {
      images: ran,
      pulledAhead: pulledAhead.length > 0 ? pulledAhead : undefined,
      imageRefs: imageRefs.length > 0 ? imageRefs : undefined,
    };
  }

  /** A pull that has failed before is no problem while its next try shows progress. */
  isRecovering({ reason }: RetryState): boolean {
    const isOfPull = reason === PULL_FAILED || reason === "ImagePullBackOff";
    return isOfPull && imagesOf(this.#latest).some((image) => this.#progressOf(image));
  }

  /** How the pull that holds the new version back is going, if one does. */
  pullState({ retries }: Progress): { reason: string; message: string } | undefined {
    const [next] = this.#lacking();
    if (!next) return undefined;
    const progress = this.#progressOf(next.image);
    const retry = progress ? undefined : retries.get(setUpKey(this.name));
    return {
      reason: retry?.reason ?? "ContainerCreating",
      message: progress ?? retry?.message ?? `Pulling image "${next.image}"`,
    };
  }

  notes(progress: Progress): PullNotes {
    const pull = this.pullState(progress);
    const summary = this.#summary();
    const message = summary && pull ? `${summary}. ${pull.message}` : summary;
    return {
      message: message ?? this.#successorNote,
      waiting: ({ image }) => {
        if (this.#predecessor) return { reason: pull?.reason ?? "ContainerCreating", message };
        const text = this.#progressOf(image);
        return text ? { reason: "ContainerCreating", message: text } : undefined;
      },
    };
  }

  #summary(): string | undefined {
    if (this.#predecessor) {
      const { metadata, spec } = this.#predecessor;
      const which = this.handle.manifest ? "The previous version" : `The previous pod ${metadata.name}`;
      const images = spec.containers.map(({ image }) => image).join(", ");
      return `${which} still runs ${images}, and stops once this one can start`;
    }
    const old = this.#changed().map((container) => this.#runningImage(container));
    return old.length > 0 ? `The pod still runs ${old.join(", ")}, until its new images are on the device` : undefined;
  }

  #progressOf(image: string): string | undefined {
    return this.board.describe(parseImageName(image)?.reference ?? image);
  }

  #runningImage({ name, image }: Container): string {
    return containerNamed(this.handle.pod, name)?.image ?? image;
  }

  /** The containers of the latest spec that have run another image than it names. */
  #changed(): Container[] {
    return plannedContainers(this.#latest).filter((container) => {
      const running = this.#runningImage(container);
      return running !== container.image && this.puller.ran.includes(running);
    });
  }

  #needed(): Container[] {
    return withVolumeImages(this.#latest, plannedContainers(this.#latest));
  }

  #lacking(): Container[] {
    const containers = this.#predecessor ? this.#needed() : this.#changed();
    return containers.filter(({ image }) => !this.puller.has(image));
  }

  #noteSuperseded(): void {
    this.puller.isSuperseded = this.#successorNote !== undefined || this.#changed().length > 0;
  }
}
