/** Keeps a service on the cluster through a bad change of its kubeconfig, by a copy of the one with which it was last Ready. */
import { dirname, isAbsolute, join, resolve } from "node:path";
import { isPair, isScalar, parseDocument, visit } from "yaml";
import { parseKubeconfig } from "../config/kubeconfig.ts";
import type { Settings } from "../config/settings.ts";
import type { Disk } from "../system/disk.ts";
import { writeDurably } from "../system/durable.ts";
import { decodeText, MAX_FILE_BYTES } from "../values/yaml.ts";

const PATH_FIELD = /^(clusters\.cluster\.certificate-authority|users\.user\.(client-(certificate|key)|tokenFile))$/;

/** A file that is missing is not damaged: to remove it is how an operator takes an identity away. */
async function inspect(disk: Disk, path: string): Promise<Buffer | "missing" | "damaged"> {
  const bytes = await disk.read(path, MAX_FILE_BYTES).catch(() => undefined);
  if (!bytes) return "missing";
  try {
    parseKubeconfig(path, bytes);
    return bytes;
  } catch {
    return "damaged";
  }
}

/** It lies beside the node's key. In the kubelet's place, that is where `kubeadm reset` removes it. */
export function lastGoodKubeconfig({ kubeletDir }: Settings): string {
  return join(kubeletDir, "last-good-kubeconfig");
}

/** A relative path starts at the kubeconfig's folder, so a copy in another folder needs the whole path. */
function asCopied(bytes: Buffer, { kubeconfig, kubeletDir }: Settings): Buffer {
  if (dirname(kubeconfig) === kubeletDir) return bytes;
  const document = parseDocument(decodeText(bytes), { schema: "failsafe", uniqueKeys: false });
  let isChanged = false;
  visit(document, {
    Scalar(role, node, ancestors) {
      const field = ancestors.flatMap((it) => (isPair(it) && isScalar(it.key) ? [it.key.value] : [])).join(".");
      const path = String(node.value);
      const isPath = field === "users.user.exec.command" ? path.includes("/") : PATH_FIELD.test(field);
      if (role !== "value" || !isPath || isAbsolute(path) || /^(null|~|)$/.test(path)) return;
      node.value = resolve(dirname(kubeconfig), path);
      isChanged = true;
    },
  });
  return isChanged && document.errors.length === 0 ? Buffer.from(document.toString({ lineWidth: 0 })) : bytes;
}

export async function storeKubeconfig(disk: Disk, settings: Settings): Promise<void> {
  const found = await inspect(disk, settings.kubeconfig);
  if (Buffer.isBuffer(found)) await writeDurably(disk, lastGoodKubeconfig(settings), asCopied(found, settings));
}

/** The last good copy of a kubeconfig that has changed since. */
export interface SpareKubeconfig {
  path: string;
  /** The kubeconfig cannot be parsed. */
  isNeeded: boolean;
  /** Whether the kubeconfig has been changed again, and is not damaged. */
  isOutdated(): Promise<boolean>;
}

/** While a bootstrap kubeconfig exists there is none, since the agent then writes the kubeconfig anew. */
export async function spareKubeconfig(disk: Disk, settings: Settings): Promise<SpareKubeconfig | undefined> {
  const { bootstrapKubeconfig, kubeconfig } = settings;
  if (bootstrapKubeconfig && (await inspect(disk, bootstrapKubeconfig)) !== "missing") return undefined;
  const path = lastGoodKubeconfig(settings);
  const [good, present] = [await inspect(disk, path), await inspect(disk, kubeconfig)];
  if (!Buffer.isBuffer(good) || present === "missing") return undefined;
  if (present !== "damaged" && good.equals(asCopied(present, settings))) return undefined;
  const isOutdated = async (): Promise<boolean> => {
    const now = await inspect(disk, kubeconfig);
    return now !== "damaged" && !Bun.deepEquals(now, present);
  };
  return { path, isNeeded: present === "damaged", isOutdated };
}
