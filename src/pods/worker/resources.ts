/** The resources that a pod holds. A new kind is a file that implements `PodResource`, and a line here. */

import type { Settings } from "../../config/settings.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { Api } from "../../kube/api.ts";
import type { Reachability } from "../../kube/reachability.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { Random } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import type { Log } from "../../system/log.ts";
import type { Rejections } from "../admission/rejections.ts";
import type { CgroupManager } from "../cgroups/cgroup-manager.ts";
import { PodCgroup } from "../cgroups/pod-cgroup.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import type { CheckpointStore } from "../checkpoint/store.ts";
import type { Devices } from "../devices/devices.ts";
import { hostnameOverride } from "../executor/hostname-override.ts";
import { PodFiles } from "../executor/pod-files.ts";
import { podLevelResources } from "../executor/pod-level-resources.ts";
import { procMount } from "../executor/proc-mount.ts";
import { recursiveReadOnly } from "../executor/recursive-read-only.ts";
import { Resize } from "../executor/resize.ts";
import { restartRules } from "../executor/restart-rules.ts";
import { RuntimeFeatures } from "../executor/runtime-features.ts";
import { stopSignals } from "../executor/stop-signals.ts";
import { UserNamespace } from "../executor/user-namespace.ts";
import type { Host } from "../host/host.ts";
import type { Images } from "../images/images.ts";
import type { NodeLogins } from "../images/node-logins.ts";
import { type ImageHooks, PodImages } from "../images/pod-images.ts";
import { ImagePuller } from "../images/puller.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { ClusterObjects } from "../objects/cluster-objects.ts";
import type { ObjectCache } from "../objects/object-cache.ts";
import { PodObjects } from "../objects/pod-objects.ts";
import type { Admission } from "../plan/lifecycle.ts";
import { setUpKey } from "../plan/steps.ts";
import type { PodNetwork } from "../pod-network.ts";
import { inheritedLimitsOf, type PodResource, type ResourceHooks } from "../pod-resource.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { extendedResources } from "../spec/resources.ts";
import { plannedContainers } from "../spec/traits.ts";
import { envFiles } from "../volumes/env-files.ts";
import { ImageVolumes } from "../volumes/image-volumes.ts";
import { Takeover } from "../volumes/takeover.ts";
import { VolumeManager } from "../volumes/volume-manager.ts";

export interface ResourceParts {
  settings: Settings;
  clock: Clock;
  random: Random;
  disk: Disk;
  log: Log;
  host: Host;
  view: NodeView;
  api: Api;
  reachability: Reachability;
  runtime: Runtime;
  runtimeMonitor: RuntimeMonitor;
  objects: ClusterObjects;
  objectCache: ObjectCache;
  checkpoints: CheckpointStore;
  nodeWideImages: Images;
  nodeLogins: NodeLogins;
  rejections: Rejections;
  claimedPaths: Map<string, string>;
  cgroups: CgroupManager;
  devices: Devices;
  resources: ResourceMonitor;
  idRanges: Map<string, number>;
  podNetwork: PodNetwork | undefined;
}

export interface PodResources {
  /** Where two grant a container the same path, the later wins. */
  all: PodResource[];
  /** These three the executor also calls by itself. */
  inputs: PodObjects;
  images: ImagePuller;
  files: PodFiles;
  podImages: PodImages;
  /** The status shows how far it has got. */
  resize: Resize;
}

/** Read ahead of need, so that the checkpoint is whole before a container must start offline. */
function objectsResource(inputs: PodObjects): PodResource {
  const resource = {
    name: "ConfigMaps and Secrets",
    dueAtMs: 0,
    setUp(signal: AbortSignal): Promise<void> {
      resource.dueAtMs = Infinity;
      return inputs.prefetch(signal);
    },
    save: (hasFinished: boolean): Partial<PodRecord> => inputs.stored(hasFinished),
    invalidate(): void {
      resource.dueAtMs = 0;
    },
  };
  return resource;
}

/** With their claims, tokens and certificates. Those that a kubelet left are adopted first. */
function volumesResource(volumes: VolumeManager, takeover: Takeover): PodResource {
  return {
    name: "volumes",
    usesApiServer: true,
    get ready() {
      return volumes.ready;
    },
    get dueAtMs() {
      return volumes.dueAtMs;
    },
    get refusal() {
      return volumes.claims.refusal;
    },
    get isIncomplete() {
      return volumes.lacksToken;
    },
    async setUp(signal) {
      if (takeover.isDue && (await takeover.adoptVolumes())) volumes.unfollow();
      await volumes.setUp(signal);
    },
    forContainer: async ({ container, env }) => [{ mounts: await volumes.mountsOf(container, env) }],
    async tearDown() {
      await volumes.tearDown();
      await takeover.tearDown();
    },
    save: (hasFinished) => ({
      claims: volumes.claims.stored,
      hostFiles: volumes.storedHostFiles,
      tokens: hasFinished ? undefined : volumes.storedTokens,
      ...(hasFinished ? {} : volumes.certificates.stored),
    }),
    invalidate: volumes.invalidate,
    close: () => volumes.unfollow(),
  };
}

export function attachResources(
  parts: ResourceParts,
  handle: PodHandle,
  record: PodRecord,
  admission: Admission,
  hooks: ResourceHooks,
  imageHooks: ImageHooks,
): PodResources {
  const { settings, clock, random, disk, log, host, view, reachability, runtimeMonitor } = parts;
  const { objects, objectCache, checkpoints, nodeLogins, rejections, claimedPaths, cgroups, devices } = parts;
  const inputs = new PodObjects(
    { settings, clock, disk, log, reachability, objects, objectCache, checkpoints },
    handle,
    record,
  );
  const { downloads, records: pullRecords, board, snapshots, use: imageUse } = parts.nodeWideImages;
  const images = new ImagePuller(
    { clock, reachability, downloads, pullRecords, nodeLogins, snapshots, imageUse },
    handle,
    inputs,
    record,
  );
  const podImages = new PodImages(board, handle, images, inputs, imageHooks);
  const volumes = new VolumeManager(
    { settings, clock, random, api: parts.api, host, view, reachability, objects, rejections, claimedPaths },
    handle,
    inputs,
    record,
    () => images.ran.length > 0,
    () => hooks.retryNow(setUpKey("volumes")),
  );
  const takeover = new Takeover({ settings, host, runtimeMonitor }, handle, hooks.kill);
  const files = new PodFiles({ files: host.files }, handle, inputs);
  const hasDevices = admission === "admitted" && extendedResources(plannedContainers(handle.pod)).length > 0;
  const { runtime, resources, idRanges } = parts;
  const { spec } = handle.pod;
  const { hostUsers, volumes: specVolumes = [] } = spec;
  const containers = plannedContainers(handle.pod);
  const features = new RuntimeFeatures(runtimeMonitor, handle, inputs);
  const cgroup: PodCgroup = new PodCgroup(cgroups, handle, admission, () => resize.actuatedPod);
  const resize = new Resize({ settings, runtime, host, resources }, handle, record.actuated, hooks, {
    enforce: () => cgroup.setUp(),
    inherited: () => inheritedLimitsOf(all),
  });
  const all: PodResource[] = [
    features,
    recursiveReadOnly(features),
    cgroup,
    resize,
    ...(spec.resources ? [podLevelResources(handle.pod)] : []),
    ...(spec.hostnameOverride ? [hostnameOverride(spec.hostnameOverride)] : []),
    ...(containers.some(({ lifecycle }) => lifecycle?.stopSignal) ? [stopSignals] : []),
    ...(containers.some(({ restartPolicyRules }) => restartPolicyRules) ? [restartRules] : []),
    ...(hostUsers === false ? [new UserNamespace({ runtime, runtimeMonitor, idRanges }, handle), procMount] : []),
    ...(specVolumes.some(({ emptyDir }) => emptyDir) ? [envFiles(host.mounts, handle)] : []),
    objectsResource(inputs),
    podImages,
    ...(hasDevices ? [devices.attach(handle, record.devices, hooks)] : []),
    volumesResource(volumes, takeover),
    ...(specVolumes.some(({ image }) => image) ? [new ImageVolumes(handle, images)] : []),
    files,
    ...(parts.podNetwork && admission === "admitted" ? [parts.podNetwork.attach(handle, hooks)] : []),
  ];
  return { all, inputs, images, files, podImages, resize };
}
