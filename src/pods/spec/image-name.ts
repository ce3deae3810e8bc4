/** Image references, and the pull secrets that apply to them. */
import * as v from "valibot";
import type { Auth } from "../../cri/messages.ts";
import { parseJson } from "../../values/json.ts";
import type { Content } from "./environment.ts";
import { text } from "./fields.ts";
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

const Logins = v.record(
  v.string(),
  v.object({ username: text, password: text, auth: text, identitytoken: text, registrytoken: text }),
);

function loginsIn({ binary }: Content): v.InferOutput<typeof Logins> {
  const json = (key: string): unknown => parseJson(Buffer.from(binary[key] ?? "", "base64").toString());
  try {
    if (binary[".dockercfg"]) return v.parse(Logins, json(".dockercfg"));
    return v.parse(v.object({ auths: Logins }), json(".dockerconfigjson")).auths;
  } catch {
    // The pull is still tried, and its own error says that it was not authorized.
    return {};
  }
}

/** A `*` stands for part of one label of the host. The port must be the same, and the path a prefix. */
function covers(key: string, { registry, repository }: ImageName): boolean {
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

/** The logins to try, the most specific first. */
export function loginsFor(image: ImageName, secrets: Content[]): Auth[] {
  return secrets
    .flatMap((secret) => Object.entries(loginsIn(secret)))
    .filter(([key]) => covers(key, image))
    .sort(([a], [b]) => b.length - a.length)
    .map(([, { username, password, auth = "", identitytoken, registrytoken }]) => {
      const [, user = username, secret = password] =
        /^([^:]*):(.*)$/s.exec(Buffer.from(auth, "base64").toString()) ?? [];
      return { username: user, password: secret, identityToken: identitytoken, registryToken: registrytoken };
    });
}
