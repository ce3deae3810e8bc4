import type { Image, Mount } from "../../cri/messages.ts";
import type { ImagePuller } from "../images/puller.ts";
import type { PodHandle } from "../managed-pod.ts";
import { runsOf } from "../plan/runtime-state.ts";
import type { NewContainer, PodResource } from "../pod-resource.ts";
import { mountPathOf, volumeImageOf } from "../spec/traits.ts";
import { subPathOf } from "./mounts.ts";

/** Mounts images as volumes. Its mounts take the place of those that the pod's volumes give for the same paths. */
export class ImageVolumes implements PodResource {
  readonly name = "image volumes";
  /** By volume, while containers are starting: they all see the same files, and another try costs no pull. */
  readonly #pulled = new Map<string, Image>();

  constructor(
    private readonly handle: PodHandle,
    private readonly images: Pick<ImagePuller, "ensure">,
  ) {}

  async forContainer({ container, env, sandbox }: NewContainer, signal: AbortSignal): Promise<{ mounts: Mount[] }[]> {
    const mounts: Mount[] = [];
    for (const mount of container.volumeMounts ?? []) {
      const wanted = volumeImageOf(this.handle.pod, container, mount);
      if (!wanted) continue;
      const image = this.#pulled.get(mount.name) ?? (await this.images.ensure(wanted, sandbox, signal));
      this.#pulled.set(mount.name, image);
      mounts.push({
        containerPath: mountPathOf(mount),
        readOnly: true,
        image: { image: image.id, userSpecifiedImage: wanted.image },
        imageSubPath: subPathOf(mount, env),
      });
    }
    return [{ mounts }];
  }

  /** By a later restart the name may stand for another image, and this one may have been removed. */
  observe(): void {
    const { pod, observed } = this.handle;
    if (pod.spec.containers.every(({ name }) => runsOf(observed, name)[0]?.state === "running")) this.#pulled.clear();
  }
}
