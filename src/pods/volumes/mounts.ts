import { relative, resolve } from "node:path";
import type { Mount } from "../../cri/messages.ts";
import { messageOf } from "../../system/errors.ts";
import type { Environment } from "../spec/environment.ts";
import { expand } from "../spec/environment.ts";
import type { Container, VolumeMount } from "../spec/pod.ts";
import { mountPathOf } from "../spec/traits.ts";
import type { VolumeBasics } from "./kind.ts";
import { kindOf } from "./kinds.ts";

export function subPathOf({ subPath, subPathExpr }: VolumeMount, env: Environment): string | undefined {
  const needed = (name: string): string => {
    const value = env.get(name);
    if (!value) throw new Error(`missing value for ${name}`);
    return value;
  };
  return subPathExpr ? expand(subPathExpr, needed) : subPath;
}

/** The mounts that the runtime is to give a container, with each subPath bound and each mount point made. */
export async function mountsOf(basics: VolumeBasics, container: Container, env: Environment): Promise<Mount[]> {
  const { pod, layout } = basics.handle;
  const mounts: (Mount & { containerPath: string; hostPath: string })[] = [];
  const projected = new Set<string>();
  for (const [index, mount] of (container.volumeMounts ?? []).entries()) {
    const volume = pod.spec.volumes?.find(({ name }) => name === mount.name);
    if (!volume) throw new Error(`cannot find volume "${mount.name}" to mount into container "${container.name}"`);
    const subPath = subPathOf(mount, env);
    const { path: whole, readOnly, relabel, isProjected } = await kindOf(volume).locate(volume, basics);
    const hostPath = subPath ? layout.subPath(container.name, index) : whole;
    if (subPath) {
      const twoWay = mount.mountPropagation === "Bidirectional";
      await basics.mounts.bindSubPath(whole, subPath, hostPath, twoWay).catch((error) => {
        // An expanded path may hold the value of a Secret.
        const why = mount.subPathExpr ? "" : `: ${messageOf(error)}`;
        throw new Error(
          `failed to prepare subPath for volumeMount "${mount.name}" of container "${container.name}"${why}`,
        );
      });
    }
    if (isProjected) projected.add(whole);
    mounts.push({
      containerPath: mountPathOf(mount),
      hostPath,
      readOnly: mount.readOnly || readOnly || false,
      seLinuxRelabel: relabel,
      propagation: mount.mountPropagation,
    });
  }
  // The runtime cannot make a mount point inside a volume that it has mounted read-only.
  for (const inner of mounts) {
    const [outer] = mounts
      .map(({ containerPath, hostPath }) => ({
        hostPath,
        path: relative(resolve(containerPath), resolve(inner.containerPath)),
      }))
      .filter(({ path }) => path !== "" && !path.startsWith(".."))
      .sort((a, b) => a.path.length - b.path.length);
    if (outer && projected.has(outer.hostPath))
      await basics.mounts.makeMountPoint(outer.hostPath, outer.path, inner.hostPath);
  }
  return mounts;
}
