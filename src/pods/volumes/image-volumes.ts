import type { Image, Mount } from "../../cri/messages.ts";
import type { ImagePuller } from "../images/puller.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { NewContainer, PodResource } from "../pod-resource.ts";
import { mountPathOf, volumeImageOf } from "../spec/traits.ts";
import { subPathOf } from "./mounts.ts";

/** Mounts images as volumes. Its mounts take the place of those that the pod's volumes give for the same paths. */
export class ImageVolumes implements PodResource {
  readonly name = "image volumes";
  /** By volume, so that all containers see the same files, and a restart costs no pull. */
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
}
