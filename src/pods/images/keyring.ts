/** Which logins an image is pulled with, and in which order, by the kubelet's rules. */
import type { Auth } from "../../cri/messages.ts";
import { unescaped } from "../../values/url.ts";
import type { ImageName } from "../spec/image-name.ts";

/** By a pattern of images. */
export type Logins = Record<string, Auth>;

export interface PullSecret {
  uid: string | undefined;
  logins: Logins;
}

const DOCKER_HUB_KEY = "index.docker.io";

function splitHost(hostAndPort: string): { labels: string[]; port: string } {
  const [, host = hostAndPort, port = ""] = /^(.*):(\d*)$/.exec(hostAndPort) ?? [];
  return { labels: host.split("."), port };
}

/** A `*` stands for part of one label of the host. The port must be the same, and the path a prefix. */
export function matchesImage(pattern: string, { registry, repository }: ImageName): boolean {
  const [, host = "", path = ""] = /^([^/]*)(.*)$/s.exec(pattern) ?? [];
  const [wanted, given] = [splitHost(host), splitHost(registry)];
  const matches = (label: string, at: number): boolean =>
    label === given.labels[at] || (/^[\w*[\]-]+$/.test(label) && new Bun.Glob(label).match(given.labels[at] ?? ""));
  return (
    wanted.port === given.port &&
    wanted.labels.length === given.labels.length &&
    wanted.labels.every(matches) &&
    `/${repository}`.startsWith(path)
  );
}

/** A key is a URL, of which the host and the path count. A path of /v1/ or /v2/ stands for the whole registry. */
function patternOf(key: string): string {
  const [, host = "", path = ""] = /^(?:https?:\/\/)?(?:[^/?#]*@)?([^/?#]*)([^?#]*)/.exec(key) ?? [];
  return (
    host +
    unescaped(path)
      .replace(/^\/v[12]\//, "/")
      .replace(/^\/$/, "")
  );
}

/** The logins to try. Of two patterns, the one that sorts later is the more specific. */
export function loginsFor(image: ImageName, all: Logins[]): Auth[] {
  const entries = all.flatMap((logins) =>
    Object.entries(logins).map(([key, auth]) => ({ pattern: patternOf(key), auth })),
  );
  const matching = entries.filter(({ pattern }) => matchesImage(pattern, image));
  const isHubsTurn = matching.length === 0 && image.registry === "docker.io";
  return (isHubsTurn ? entries.filter(({ pattern }) => pattern === DOCKER_HUB_KEY) : matching)
    .sort((a, b) => Number(a.pattern < b.pattern) - Number(a.pattern > b.pattern))
    .map(({ auth }) => auth);
}
