/** Image references, by the grammar of the registries' own library, which the kubelet uses. */
import type { Container } from "./pod.ts";

export interface ImageName {
  /** With its port, if it has one. */
  registry: string;
  repository: string;
  /** As written, with `:latest` if it had neither tag nor digest. */
  reference: string;
}

const LABEL = /[a-zA-Z\d]+(?:-+[a-zA-Z\d]+)*/.source;
const HOST = new RegExp(`^(?:${LABEL}(?:\\.${LABEL})*|\\[[\\da-fA-F:]+\\])(?::\\d+)?$`);
const PATH_PART = /^[a-z\d]+(?:(?:[._]|__|-+)[a-z\d]+)*$/;
const NAME_TAG_DIGEST = /^([^:@]+)(:\w[\w.-]{0,127})?(@sha256:[\da-f]{64}|@sha384:[\da-f]{96}|@sha512:[\da-f]{128})?$/;
const IMAGE_ID = /^[\da-f]{64}$/;
const MAX_PATH_LENGTH = 255;
const MAX_LENGTH = 1024;

export function parseImageName(image: string): ImageName | undefined {
  if (image.length > MAX_LENGTH || IMAGE_ID.test(image)) return undefined;
  const first = image.slice(0, Math.max(0, image.indexOf("/")));
  const hasHost = first === "localhost" || /[.:A-Z]/.test(first);
  const registry = hasHost && first !== "index.docker.io" ? first : "docker.io";
  const [, path, tag, digest] = NAME_TAG_DIGEST.exec(hasHost ? image.slice(first.length + 1) : image) ?? [];
  if (!path) return undefined;
  const repository = registry === "docker.io" && !path.includes("/") ? `library/${path}` : path;
  const isValid =
    (HOST.test(registry) || PATH_PART.test(registry)) &&
    repository.length <= MAX_PATH_LENGTH &&
    repository.split("/").every((part) => PATH_PART.test(part));
  return isValid ? { registry, repository, reference: tag || digest ? image : `${image}:latest` } : undefined;
}

export function pullPolicyOf({ image, imagePullPolicy }: Container): NonNullable<Container["imagePullPolicy"]> {
  return imagePullPolicy ?? (/:latest(@|$)/.test(parseImageName(image)?.reference ?? "") ? "Always" : "IfNotPresent");
}
