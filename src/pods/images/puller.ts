import type * as cri from "../../cri/messages.ts";
import type { Reachability } from "../../kube/reachability.ts";
import { onAbort, scoped } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { formatDuration } from "../../values/duration.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import type { PodHandle } from "../managed-pod.ts";
import { runsOf } from "../plan/runtime-state.ts";
import { StepError } from "../plan/steps.ts";
import { imageChanged } from "../plan/sync-input.ts";
import { type ImageName, parseImageName, pullPolicyOf } from "../spec/image-name.ts";
import type { Container } from "../spec/pod.ts";
import { allContainers, withVolumeImages } from "../spec/traits.ts";
import type { Download, Downloads } from "./downloads.ts";
import type { ImageUse } from "./image-use.ts";
import { loginsFor, type PullSecret } from "./keyring.ts";
import type { NodeLogins } from "./node-logins.ts";
import type { Login, PullRecords } from "./pull-records.ts";
import type { Snapshots } from "./snapshots.ts";

export interface PullerParts {
  clock: Clock;
  reachability: Reachability;
  downloads: Downloads;
  pullRecords: PullRecords;
  nodeLogins: NodeLogins;
  snapshots: Pick<Snapshots, "untilChecked" | "tryFlush">;
  imageUse: Pick<ImageUse, "noteStart">;
}

export const PULL_FAILED = "ErrImagePull";

/** Gets one pod's images. */
export class ImagePuller {
  /** Its replacement is being pulled, and a restart must not wait behind that. */
  isSuperseded = false;
  #ran: string[];
  #pulledAhead: string[];
  /** What the pod was last given under each name. Its right is to that content, and not to the name. */
  readonly #imageRefs: Map<string, string>;

  constructor(
    private readonly parts: PullerParts,
    private readonly handle: PodHandle,
    private readonly inputs: { pullSecrets(signal: AbortSignal): Promise<PullSecret[]> },
    { images, pulledAhead = [], imageRefs }: Pick<PodRecord, "images" | "pulledAhead" | "imageRefs">,
  ) {
    this.#ran = images;
    this.#pulledAhead = pulledAhead;
    this.#imageRefs = new Map(imageRefs);
  }

  /** The images that the pod has run here, and so may run again without asking the registry. */
  get ran(): string[] {
    return this.#ran;
  }

  /** The images that it has yet to run, and whose first start needs no registry, whatever their policy. */
  get pulledAhead(): string[] {
    return this.#pulledAhead;
  }

  get imageRefs(): [string, string][] {
    return [...this.#imageRefs].filter(([image]) => this.has(image));
  }

  has(image: string): boolean {
    return this.#ran.includes(image) || this.#pulledAhead.includes(image);
  }

  /** `wanted` are the images that the pod's source names now. */
  noteRuns(wanted: string[]): void {
    const { pod, observed } = this.handle;
    const hasRun = (container: Container): boolean =>
      this.#ran.includes(container.image) ||
      runsOf(observed, container.name).some((run) => !run.lost && !imageChanged(container, run));
    const images = withVolumeImages(pod, allContainers(pod).filter(hasRun)).map(({ image }) => image);
    this.#ran = [...new Set(images)];
    this.#pulledAhead = this.#pulledAhead.filter((image) => wanted.includes(image) && !this.#ran.includes(image));
    for (const image of this.#imageRefs.keys())
      if (!this.has(image) && !wanted.includes(image)) this.#imageRefs.delete(image);
    // The record may be from before the container's start, or from a limpet that stored only names.
    for (const container of allContainers(pod).filter(({ image }) => !this.#imageRefs.has(image))) {
      const run = runsOf(observed, container.name).find((each) => each.imageRef && !imageChanged(container, each));
      if (run) this.#imageRefs.set(container.image, run.imageRef);
    }
  }

  async pullAhead(container: Container, signal: AbortSignal): Promise<void> {
    if (this.has(container.image)) return;
    const { name, namespace, uid } = this.handle.pod.metadata;
    const image = await this.#obtain(container, { metadata: { name, namespace, uid } }, signal);
    this.#imageRefs.set(container.image, image.id);
    // It may have come from a file a moment ago.
    await this.parts.snapshots.tryFlush(signal);
    this.#pulledAhead = [...this.#pulledAhead, container.image];
  }

  /** The logins for an image in the pod's Secrets. */
  async loginsFor(name: ImageName, signal: AbortSignal): Promise<Login[]> {
    const secrets = await this.inputs.pullSecrets(signal);
    const uidOf = (auth: cri.Auth): string | undefined =>
      secrets.find(({ logins }) => Object.values(logins).includes(auth))?.uid;
    const all = secrets.map(({ logins }) => logins);
    return loginsFor(name, all).map((auth) => ({ auth, secret: { uid: uidOf(auth) } }));
  }

  async ensure(container: Container, sandboxConfig: cri.SandboxConfig, signal: AbortSignal): Promise<cri.Image> {
    const image = await this.#obtain(container, sandboxConfig, signal);
    this.#imageRefs.set(container.image, image.id);
    this.parts.imageUse.noteStart(this.handle.pod, container, image);
    return image;
  }

  /** A sandbox has an image too, which the runtime chooses. */
  untilSandboxCanStart(signal: AbortSignal): Promise<void> {
    return this.parts.snapshots.untilChecked(signal);
  }

  /** The copy that the pod has had under this name, given the one that bears the name now. */
  async #ownCopy(image: string, named: cri.Image | undefined, signal: AbortSignal): Promise<cri.Image | undefined> {
    if (!named || !this.has(image)) return undefined;
    const imageRef = this.#imageRefs.get(image) ?? named.id;
    return imageRef === named.id ? named : this.parts.downloads.find(imageRef, signal);
  }

  /**
   * The image to run. It is pulled if the policy says so, or if the pod must prove its right to the copy on the device.
   * Under `Always`, that copy serves when the registry cannot be asked, but only for a static pod or one that has run it.
   * If another pod's Secret has moved the tag, a pod with no right to the new content keeps the copy that it had.
   */
  async #obtain(container: Container, sandboxConfig: cri.SandboxConfig, signal: AbortSignal): Promise<cri.Image> {
    const { handle } = this;
    const { clock, reachability, downloads, pullRecords, nodeLogins } = this.parts;
    const { image } = container;
    const name = parseImageName(image);
    if (!name)
      throw new StepError("InvalidImageName", `couldn't parse image name "${image}": invalid reference format`);
    const policy = pullPolicyOf(container);
    const named = await downloads.find(name.reference, signal);
    const ownCopy = await this.#ownCopy(image, named, signal);
    const needsNoSecret = (copy: cri.Image): boolean => copy.id === ownCopy?.id || pullRecords.isOpen(image, copy);
    const skipsCheck =
      this.#pulledAhead.includes(image) || (this.has(image) && (this.isSuperseded || !reachability.isReachable));
    const usesCopy = policy !== "Always" || skipsCheck;
    const own = named && usesCopy && needsNoSecret(named) ? [] : await this.loginsFor(name, signal);
    const mayRun = (copy: cri.Image): boolean => needsNoSecret(copy) || pullRecords.wasPulledWith(copy, own);
    const local = named && mayRun(named) ? named : ownCopy;
    if (local && usesCopy) {
      handle.recordRoutineEvent("Pulled", `Container image "${image}" already present on machine`, container.name);
      return local;
    }
    if (policy === "Never") {
      throw new StepError("ErrImageNeverPull", `Container image "${image}" is not present with pull policy of Never`);
    }
    const fallback = this.has(image) || handle.manifest ? local : undefined;
    const download: Download = {
      name,
      sandboxConfig,
      urgency: fallback ? "optional" : "needed",
      accepts: (copy) => policy !== "Always" && mayRun(copy),
      async logins(scope) {
        const logins = [...own, ...(await nodeLogins.for(name, scope)).map((auth) => ({ auth }))];
        return logins.length > 0 ? logins : [{ auth: undefined }];
      },
    };
    const startedMs = clock.monotonicMs();
    handle.recordEvent("Normal", "Pulling", `Pulling image "${image}"`, container.name);
    try {
      const pulled = await scoped(signal, (scope, abort) => {
        const giveUp = (): void =>
          void (fallback && !reachability.isReachable && abort(new Error("the network is down")));
        onAbort(scope, reachability.changed.subscribe(giveUp));
        return downloads.pull(download, scope);
      });
      const took = formatDuration(clock.monotonicMs() - startedMs);
      handle.recordEvent("Normal", "Pulled", `Successfully pulled image "${image}" in ${took}`, container.name);
      return pulled;
    } catch (error) {
      signal.throwIfAborted();
      const message = `Failed to pull image "${image}": ${messageOf(error)}`;
      if (!fallback) throw new StepError(PULL_FAILED, message);
      handle.recordEvent("Warning", "Failed", `${message}. The copy on the device is used`, container.name);
      return fallback;
    }
  }
}
