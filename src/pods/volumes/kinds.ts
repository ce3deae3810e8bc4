import { own } from "../spec/fields.ts";
import type { Volume } from "../spec/pod.ts";
import { emptyDir } from "./empty-dir.ts";
import { hostPath } from "./host-path.ts";
import type { VolumeKind } from "./kind.ts";
import { projected } from "./projected.ts";

const loadClaim = async (): Promise<VolumeKind> => (await import("./claim.ts")).claim;

/** It is loaded for the first pod that has one. */
const claim: VolumeKind = {
  setUp: async (...args) => (await loadClaim()).setUp(...args),
  tearDown: async (...args) => (await loadClaim()).tearDown(...args),
  locate: async (...args) => (await loadClaim()).locate(...args),
};

/** By the volume's field in the spec. Three kinds are a projected volume with one source. */
const KINDS: Record<string, VolumeKind> = {
  emptyDir,
  hostPath,
  projected,
  configMap: projected,
  secret: projected,
  downwardAPI: projected,
  persistentVolumeClaim: claim,
  ephemeral: claim,
  // Its empty folder only serves to make mount points. See image-volumes.ts.
  image: emptyDir,
};

/** The field that names the volume's kind. As for the API server, a volume with none is an emptyDir. */
function fieldOf(volume: Volume): string {
  return Object.keys(volume).find((field) => field !== "name" && volume[field]) ?? "emptyDir";
}

export function isKnown(volume: Volume): boolean {
  return Object.hasOwn(KINDS, fieldOf(volume));
}

export function kindOf(volume: Volume): VolumeKind {
  const kind = own(KINDS, fieldOf(volume));
  if (!kind) throw new Error(`limpet does not support volumes of the kind ${fieldOf(volume)}`);
  return kind;
}
