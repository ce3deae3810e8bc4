import type { Slots } from "../../system/async.ts";
import type { Files, Mounts, ProjectedFile } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodObjects } from "../objects/pod-objects.ts";
import type { Tokens } from "../objects/tokens.ts";
import type { Volume } from "../spec/pod.ts";
import type { Certificates } from "./certificates.ts";
import type { Claims } from "./claims.ts";

/** What a kind of volume may use at any time. */
export interface VolumeBasics {
  handle: PodHandle;
  files: Files;
  mounts: Mounts;
  /** The pod's volumes with no type whose path has been found to be no folder. */
  hostFiles: Set<string>;
  claims: Claims;
  /** The paths of the claims that are set up, for all pods. The key is `layout.volume(name)`. */
  claimedPaths: Map<string, string>;
}

/** What it may use to set one up. */
export interface VolumeEnvironment extends VolumeBasics {
  inputs: Pick<PodObjects, "read">;
  tokens: Pick<Tokens, "get">;
  certificates: Pick<Certificates, "filesOf">;
  /** By volume, the files that were last written, so that a change to one volume costs the others nothing. */
  written: Map<string, ProjectedFile[]>;
  /** Held while files are swapped, and while a container's subPaths are bound, so that those are all of one version. */
  swapping: Slots;
  /** All of the pod's volumes have been set up before. */
  wasReady: boolean;
  /** Tells of a failure that need not keep the pod from starting. The set-up is tried again. */
  warn(error: unknown): void;
}

export interface VolumeLocation {
  /** On the device. */
  path: string;
  readOnly?: boolean;
  /** It is to get the pod's SELinux label. */
  relabel: boolean;
  /** limpet writes its files. */
  isProjected?: boolean;
}

export interface VolumeKind {
  /** Makes the volume, or brings it up to date. It is called again after a failure, and whenever anything changes. */
  setUp(volume: Volume, environment: VolumeEnvironment, signal: AbortSignal): Promise<void>;
  /** Undoes `setUp`, however far that got. */
  tearDown(volume: Volume, basics: VolumeBasics): Promise<void>;
  /** Called for each container that is made. Throws if the volume cannot be mounted now. */
  locate(volume: Volume, basics: VolumeBasics): Promise<VolumeLocation>;
}
