import type { PodState } from "../managed-pod.ts";
import { imageChanged, runsOf } from "../plan/sync-input.ts";
import type { ContainerStatus, PodStatus } from "../spec/pod-status.ts";
import { allContainers } from "../spec/traits.ts";
import { encodeRecord, type PodRecord } from "./store.ts";

/** Keeps one pod's checkpoint entry up to date. What changes without mattering is left out, to spare the disk. */
export class Recorder {
  #savedHash: number | bigint | undefined;
  /** The entry holds all that is known. */
  isCurrent = false;

  constructor(private readonly state: PodState) {}

  /** The write that is due, if one is. */
  pending(status: PodStatus | undefined): (() => Promise<void>) | undefined {
    const { context, pod } = this.state;
    const stored = encodeRecord(this.#snapshot(status));
    const hash = Bun.hash(stored);
    this.isCurrent = hash === this.#savedHash;
    if (this.isCurrent) return undefined;
    return async (): Promise<void> => {
      await context.checkpoint.save(pod.metadata.uid, stored);
      this.#savedHash = hash;
    };
  }

  /** Brings the record into line with what the runtime has. */
  absorb(): void {
    const { record, pod, observed, context } = this.state;
    const ran = allContainers(pod).filter((container) =>
      runsOf(observed, container.name).some((run) => !run.lost && !imageChanged(container, run)),
    );
    const named = allContainers(pod).map(({ image }) => image);
    record.images = [...new Set([...record.images, ...ran.map(({ image }) => image)])].filter((it) =>
      named.includes(it),
    );
    record.started = record.started.filter((id) => observed.runs.some((run) => run.id === id));
    if (context.nodeIps().length > 0) record.hostIps = context.nodeIps();
  }

  #snapshot(status: PodStatus | undefined): PodRecord {
    const { record, pod, finalStatus, startTime, context } = this.state;
    const steady = (statuses: ContainerStatus[] | undefined): ContainerStatus[] | undefined =>
      statuses?.filter(({ containerID }) => containerID).map((each) => ({ ...each, ready: false, started: false }));
    // Some runtimes forget their containers at a reboot, and these may not run twice.
    const once = pod.spec.restartPolicy === "Never" && {
      initContainerStatuses: steady(status?.initContainerStatuses),
      containerStatuses: steady(status?.containerStatuses),
    };
    const kept = Object.entries(record.objects).filter(
      ([key, content]) =>
        !finalStatus && (context.settings.checkpointSecrets || !content || !key.startsWith("Secret/")),
    );
    return {
      pod: {
        ...pod,
        metadata: { ...pod.metadata, resourceVersion: "" },
        status: finalStatus ?? { startTime, ...once },
      },
      manifest: record.manifest,
      failure: record.failure,
      images: record.images,
      started: record.started,
      hostIps: record.hostIps,
      resolver: record.resolver,
      objects: Object.fromEntries(kept.sort(([a], [b]) => (a < b ? -1 : 1))),
      services: record.services,
      runtimeHandler: record.runtimeHandler,
    };
  }
}
