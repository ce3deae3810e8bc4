/** Where a pod's files are. Names are safe in a path: the API server or the manifest check has seen to that. */
import { dirname, join } from "node:path";
import type { Settings } from "../config/settings.ts";
import type { PodId } from "./pod-api.ts";

type Roots = Pick<Settings, "rootDir" | "podLogsDir">;

export function podsFolder({ rootDir }: Roots): string {
  return join(rootDir, "pods");
}

export function isPathSafe(name: string): boolean {
  return /^\w[\w.-]{0,252}$/.test(name);
}

export class Layout {
  readonly folder: string;
  /** Holds all that is mounted, and goes when the pod stops. */
  readonly mounts: string;
  readonly subPaths: string;
  readonly hostsFile: string;
  readonly logs: string;

  constructor(
    private readonly roots: Roots,
    private readonly pod: PodId,
  ) {
    this.folder = join(podsFolder(roots), pod.uid);
    this.mounts = join(this.folder, "mounts");
    this.subPaths = join(this.mounts, "subpaths");
    this.hostsFile = join(this.folder, "etc-hosts");
    this.logs = join(roots.podLogsDir, `${pod.namespace}_${pod.name}_${pod.uid}`.slice(-255));
  }

  /** All that takes disk space of the pod's own. A subPath's mount would show a volume again, or the device's files. */
  get ownFiles(): string[] {
    return [this.volume(""), join(this.folder, "containers"), this.hostsFile, this.logs];
  }

  /** The ids of the kubelet's runs whose volumes limpet has taken over, one a line. */
  get adoptedRuns(): string {
    return join(this.folder, "adopted");
  }

  volume(name: string): string {
    return join(this.mounts, "volumes", name);
  }

  subPath(container: string, mountIndex: number): string {
    return join(this.subPaths, container, String(mountIndex));
  }

  terminationFile(container: string, attempt: number): string {
    return join(this.folder, "containers", container, String(attempt));
  }

  /** Where log collectors look. */
  logLink(container: string, id: string): string {
    const name = `${this.pod.name}_${this.pod.namespace}_${container}-${id}`.slice(0, 251);
    return join(dirname(this.roots.podLogsDir), "containers", `${name}.log`);
  }
}
