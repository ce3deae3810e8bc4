/** Builds the parts that all pods share, and names what each of them takes. */

import type { Settings } from "../config/settings.ts";
import type { Runtime } from "../cri/runtime.ts";
import type { Api } from "../kube/api.ts";
import type { EventSink } from "../kube/events.ts";
import type { NodeView } from "../node/node-view.ts";
import type { ResourceMonitor } from "../node/resource-monitor.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { Log } from "../system/log.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { System } from "../system/system.ts";
import { Rejections } from "./admission/rejections.ts";
import { CgroupManager } from "./cgroups/cgroup-manager.ts";
import { CheckpointStore } from "./checkpoint/store.ts";
import { Devices } from "./devices/devices.ts";
import type { Host } from "./host/host.ts";
import type { Containerd } from "./images/containerd.ts";
import { Images } from "./images/images.ts";
import { NodeImages } from "./images/node-images.ts";
import { NodeLogins } from "./images/node-logins.ts";
import { PodManager } from "./manager.ts";
import { ClusterObjects } from "./objects/cluster-objects.ts";
import { ObjectCache } from "./objects/object-cache.ts";
import type { PodNetwork } from "./pod-network.ts";
import { Pleg } from "./runtime/pleg.ts";
import { RuntimeMonitor } from "./runtime/runtime-monitor.ts";
import { ApiPods } from "./sources/api-pods.ts";
import { StaticPods } from "./sources/static-pods.ts";
import { PodWorker, type WorkerParts } from "./worker/worker.ts";

/** All that the code which runs pods is given. */
export interface PodsParts extends Pick<System, "clock" | "random" | "disk" | "machine" | "run" | "env"> {
  settings: Settings;
  facts: MachineFacts;
  log: Log;
  problems: ProblemBoard;
  api: Api;
  events: EventSink;
  view: NodeView;
  resources: ResourceMonitor;
  runtime: Runtime;
  /** Used only if the runtime turns out to be containerd. */
  containerd: Containerd | undefined;
  host: Host;
  /** Only with `--pod-network device`. */
  podNetwork?: PodNetwork | undefined;
  /** Aborts when the agent stops. */
  stopping: AbortSignal;
  nowMs(): number;
  isDateKnown(): boolean;
  nodeIps(): string[];
}

export interface SharedParts {
  runtimeMonitor: RuntimeMonitor;
  pleg: Pleg;
  apiPods: ApiPods;
  statics: StaticPods;
  checkpoints: CheckpointStore;
  devices: Devices;
  cgroups: CgroupManager;
  images: Images;
  nodeLogins: NodeLogins;
  nodeImages: NodeImages;
  /** The paths of the claims that are set up. */
  claimedPaths: Map<string, string>;
  manager: PodManager;
}

export function wire(given: PodsParts): SharedParts {
  const { settings, clock, random, disk, machine, run, env, facts, log, problems, api, events, view } = given;
  const { resources, runtime, containerd, host, stopping, nowMs, isDateKnown, nodeIps } = given;
  const { reachability } = api;
  const runtimeMonitor = new RuntimeMonitor({ settings, clock, problems, runtime, host });
  const pleg = new Pleg({ clock, runtime, runtimeMonitor });
  const apiPods = new ApiPods({ settings, clock, random, api, problems });
  const statics = new StaticPods({ settings, clock, disk, problems, host });
  const checkpoints = new CheckpointStore({ settings, disk, problems });
  const rejections = new Rejections(events);
  const devices = new Devices({ settings, clock, disk, log, problems, view, host, runtimeMonitor, stopping });
  const cgroups = new CgroupManager({ settings, resources, host, runtimeMonitor });
  // biome-ignore format: the agent's parts, then what it asks of the pods
  const images: Images = new Images({
    settings, clock, disk, run, machine, log, problems, resources, runtime, containerd, runtimeMonitor, stopping,
    bootId: facts.bootId,
    wantedPods: () => manager.wantedPods(),
    isOnline: () => reachability.isReachable && apiPods.pods !== undefined,
  });
  const { downloads, file: imageFile } = images;
  const nodeImages = new NodeImages({ settings, clock, runtime, runtimeMonitor, pleg, downloads, imageFile });
  const nodeLogins = new NodeLogins({ settings, clock, disk, run, env, problems, stopping });
  const claimedPaths = new Map<string, string>();
  // biome-ignore format: the agent's parts, then those that all pods share
  const forWorkers: WorkerParts = {
    settings, clock, random, disk, machine, log, problems, events, view, resources, api, reachability, runtime, host,
    nowMs, isDateKnown, nodeIps,
    runtimeMonitor, pleg, apiPods, checkpoints, rejections, devices, cgroups, claimedPaths,
    idRanges: new Map(),
    podNetwork: given.podNetwork,
    objects: new ClusterObjects(api, clock, stopping),
    objectCache: new ObjectCache(api, { clock, random }, stopping),
    nodeWideImages: images,
    nodeLogins,
  };
  // biome-ignore format: as above
  const manager = new PodManager({
    settings, clock, random, facts, view, resources, api, reachability, stopping, nowMs,
    runtimeMonitor, pleg, apiPods, statics, rejections, devices,
    newWorker: (record, lifecycle, onLifecycle) => new PodWorker(forWorkers, record, lifecycle, onLifecycle),
  });
  return {
    runtimeMonitor,
    pleg,
    apiPods,
    statics,
    checkpoints,
    devices,
    cgroups,
    images,
    nodeLogins,
    nodeImages,
    claimedPaths,
    manager,
  };
}
