/** Which images a pod names, and when two names mean the same one. */
import type { Image } from "../../cri/messages.ts";
import { parseImageName } from "../spec/image-name.ts";
import type { Pod } from "../spec/pod.ts";
import { allContainers, withVolumeImages } from "../spec/traits.ts";

export function imagesOf(pod: Pod): string[] {
  return withVolumeImages(pod, allContainers(pod)).map(({ image }) => image);
}

/** With its registry, and with neither tag nor digest. */
export function repositoryOf(image: string): string {
  const name = parseImageName(image);
  return name ? `${name.registry}/${name.repository}` : image;
}

/** As containerd spells it: with its registry, and with its digest or else its tag. */
export function canonicalName(image: string): string {
  const [version = ""] = /@.*$|:[^:/@]*$/.exec(parseImageName(image)?.reference ?? "") ?? [];
  return repositoryOf(image) + version;
}

export function isNamed({ repoTags, repoDigests }: Pick<Image, "repoTags" | "repoDigests">, image: string): boolean {
  const wanted = canonicalName(image);
  return [...repoTags, ...repoDigests].some((name) => canonicalName(name) === wanted);
}

/** Only a pull gives an image a digest, but for the names under which CRI-O and `ctr` file what they load. */
export function cameFromRegistry({ repoDigests }: Image): boolean {
  return repoDigests.some((name) => !/^localhost\/|(^|\/)import-\d{4}-/.test(name));
}
