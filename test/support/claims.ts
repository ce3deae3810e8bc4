/** PersistentVolumes and their claims, for tests. */
import type { Json } from "./api.ts";
import type { Site } from "./pods.ts";
import { until } from "./wait.ts";

export const VOLUMES = "/api/v1/persistentvolumes";
export const SMALL_CLAIM = { accessModes: ["ReadWriteOnce"], resources: { requests: { storage: "1Mi" } } };

/** Makes a volume that only the site's claim of that name can bind, and by default only on the site's device. */
export async function addVolume(site: Site, claimName: string, spec: Json, nodeName = site.host.name): Promise<Json> {
  const matchExpressions = [{ key: "kubernetes.io/hostname", operator: "In", values: [nodeName] }];
  const { metadata } = await site.api.create(VOLUMES, {
    metadata: { name: `${site.namespace}-${claimName}` },
    spec: {
      capacity: { storage: "1Mi" },
      accessModes: ["ReadWriteOnce"],
      claimRef: { namespace: site.namespace, name: claimName },
      nodeAffinity: { required: { nodeSelectorTerms: [{ matchExpressions }] } },
      ...spec,
    },
  });
  // A claim that the controller sees first waits 15 s for its next round.
  return until(`the volume ${metadata.name} to be available`, async () => {
    const volume = await site.api.get(`${VOLUMES}/${metadata.name}`);
    return volume.status.phase !== "Pending" && volume;
  });
}

/** Makes a volume and its claim, and gives the pod's volume that uses them. */
export async function addClaim(site: Site, name: string, spec: Json, nodeName?: string): Promise<Json> {
  const volume = await addVolume(site, name, spec, nodeName);
  await site.add("persistentvolumeclaims", name, { spec: { ...SMALL_CLAIM, volumeName: volume.metadata.name } });
  return { name, persistentVolumeClaim: { claimName: name } };
}
