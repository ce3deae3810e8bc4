/** A node's name follows its credential. The host name only gives the first one, since DHCP may change it. */
import { X509Certificate } from "node:crypto";
import { join } from "node:path";
import * as v from "valibot";
import type { Disk } from "../system/disk.ts";
import { StateFile } from "../system/state-file.ts";
import { isDnsSubdomain, NODE_USER_PREFIX } from "../values/names.ts";
import { decodeText, MAX_FILE_BYTES } from "../values/yaml.ts";
import { parseKubeconfig } from "./kubeconfig.ts";

const StoredName = v.object({ version: v.literal(1), name: v.pipe(v.string(), v.check(isDnsSubdomain)) });

/** The name under which the node was last Ready. A token or a plugin does not show its name without the cluster. */
export function nameFile(disk: Disk, rootDir: string): StateFile<v.InferOutput<typeof StoredName>> {
  return new StateFile(disk, join(rootDir, "name.json"), StoredName);
}

async function nameInCertificate(disk: Disk, kubeconfig: string, bytes: Buffer): Promise<string | undefined> {
  const certificate = parseKubeconfig(kubeconfig, bytes).user.pair?.certificate;
  if (!certificate) return undefined;
  const pem = certificate.kind === "inline" ? certificate.bytes : await disk.read(certificate.path, MAX_FILE_BYTES);
  const prefix = `CN=${NODE_USER_PREFIX}`;
  const line = new X509Certificate(decodeText(pem)).subject.split("\n").find((it) => it.startsWith(prefix));
  const name = line?.slice(prefix.length);
  return name && isDnsSubdomain(name) ? name : undefined;
}

/** Undefined for a device that has not joined. Damage to these files is reported by the code that uses the credential. */
export async function readJoinedName(
  disk: Disk,
  { kubeconfig, rootDir }: { kubeconfig: string; rootDir: string },
): Promise<string | undefined> {
  const bytes = await disk.read(kubeconfig, MAX_FILE_BYTES).catch(() => undefined);
  if (!bytes) return undefined;
  const certified = await nameInCertificate(disk, kubeconfig, bytes).catch(() => undefined);
  return (
    certified ??
    (
      await nameFile(disk, rootDir)
        .read()
        .catch(() => undefined)
    )?.name
  );
}
