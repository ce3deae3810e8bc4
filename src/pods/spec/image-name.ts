/** Image references, and the patterns that match them. */
import type { Container } from "./pod.ts";

export interface ImageName {
  /** With its port, if it has one. */
  registry: string;
  repository: string;
  /** As written, with `:latest` if it had neither tag nor digest. */
  reference: string;
}

const REFERENCE =
  /^(?:([\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+|localhost|\[[\da-f:]+\](?::\d+)?)\/)?([a-z\d][a-z\d._/-]*)(:\w[\w.-]{0,127})?(@[\w+.-]+:[\da-fA-F]{32,})?$/;
const DOCKER_HUB = /^(index\.|registry-1\.)?docker\.io$/;

export function parseImageName(image: string): ImageName | undefined {
  const [, host = "docker.io", path, tag, digest] = (image.length <= 512 && REFERENCE.exec(image)) || [];
  if (!path) return undefined;
  const registry = host.replace(DOCKER_HUB, "docker.io");
  const repository = registry === "docker.io" && !path.includes("/") ? `library/${path}` : path;
  return { registry, repository, reference: tag || digest ? image : `${image}:latest` };
}

export function pullPolicyOf({ image, imagePullPolicy }: Container): NonNullable<Container["imagePullPolicy"]> {
  return imagePullPolicy ?? (/:latest(@|$)/.test(parseImageName(image)?.reference ?? "") ? "Always" : "IfNotPresent");
}

/** A `*` stands for part of one label of the host. The port must be the same, and the path a prefix. */
export function covers(key: string, { registry, repository }: ImageName): boolean {
  const [host = "", ...rest] = key.replace(/^https?:\/\//, "").split("/");
  const path = rest
    .join("/")
    .replace(/^v[12](\/|$)/, "")
    .replace(/\/$/, "");
  const patterns = host.replace(DOCKER_HUB, "docker.io").split(/[.:]/);
  const labels = registry.split(/[.:]/);
  const matches = (pattern: string, at: number): boolean =>
    pattern === labels[at] || (pattern.includes("*") && new Bun.Glob(pattern).match(labels[at] ?? ""));
  return (
    patterns.length === labels.length && patterns.every(matches) && `${repository}/`.startsWith(path && `${path}/`)
  );
}
