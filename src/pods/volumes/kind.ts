import type { Inputs } from "../config/inputs.ts";
import type { Host, ProjectedFile } from "../host/host.ts";
import type { Layout } from "../layout.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Volume } from "../spec/pod.ts";
import type { Tokens } from "./tokens.ts";

/** What a kind of volume may use to set one up. */
export interface VolumeEnvironment {
  handle: PodHandle;
  host: Host;
  inputs: Pick<Inputs, "read">;
  tokens: Pick<Tokens, "get">;
  /** By volume, the files that were last written, so that a change to one volume costs the others nothing. */
  written: Map<string, ProjectedFile[]>;
  /** All of the pod's volumes have been set up before. */
  wasReady: boolean;
  /** Tells of a failure that need not keep the pod from starting. The set-up is tried again. */
  warn(error: unknown): void;
}

export interface VolumeKind {
  /** Makes the volume, or brings it up to date. It is called again after a failure, and whenever anything changes. */
  setUp(volume: Volume, environment: VolumeEnvironment, signal: AbortSignal): Promise<void>;
  /** Undoes `setUp`, however far that got. */
  tearDown(volume: Volume, environment: Pick<VolumeEnvironment, "handle" | "host">): Promise<void>;
  /** Where it is on the device. */
  path(volume: Volume, layout: Layout): string;
  /** Who writes its files. limpet's are read-only to the pod, and the device's keep their SELinux labels. */
  writer: "pod" | "limpet" | "device";
}
