/** Variables from a file in an emptyDir, which an earlier container of the pod has written. */
import { codeOf, reasonOf } from "../../system/errors.ts";
import type { Mounts } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodResource } from "../pod-resource.ts";

const MAX_FILE_BYTES = 1 << 20;

/**
 * Lines are NAME='value', where the value may span lines, or NAME=value as Kubernetes 1.34 has them. The first of a name
 * counts. An error names only the line, as the file may hold secrets.
 */
export function envFileValue(text: string, key: string): string | undefined {
  const entry = /[ \t]*(?:#[^\n]*|([^\s=#][^\s=]*)=(?:'([^']*)'(?:[ \t]+(?:#[^\n]*)?)?|(?!')([^\n]*)))?(?:\n|$)/y;
  const lines = text.replaceAll("\r\n", "\n");
  while (entry.lastIndex < lines.length) {
    const from = entry.lastIndex;
    const [whole, name, quoted, plain = ""] = entry.exec(lines) ?? [];
    if (whole === undefined) throw new Error(`line ${lines.slice(0, from).split("\n").length} is not NAME='value'`);
    if (name === key) return quoted ?? (/^[ \t]+(#|$)/.test(plain) ? "" : plain);
  }
  return undefined;
}

export function envFiles(mounts: Pick<Mounts, "readInVolume">, { layout }: PodHandle): PodResource {
  return {
    name: "environment files",
    async readFileKey({ volumeName, path, key, optional }) {
      const where = `the file ${path} of the volume ${volumeName}`;
      const value = await mounts
        .readInVolume(layout.volume(volumeName), path, MAX_FILE_BYTES)
        .then((text) => envFileValue(text, key))
        .catch((error) => {
          if (!optional || codeOf(error) !== "ENOENT") throw new Error(`cannot read ${where}: ${reasonOf(error)}`);
          return undefined;
        });
      if (value === undefined && !optional) throw new Error(`couldn't find key ${key} in ${where}`);
      return value;
    },
  };
}
