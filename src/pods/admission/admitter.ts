import type { Settings } from "../../config/settings.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import { IDLE_MS } from "../../system/async.ts";
import type { Random } from "../../system/backoff.ts";
import { Backoff } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import type { MachineFacts } from "../../system/machine.ts";
import type { Devices } from "../devices/devices.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { Pod } from "../spec/pod.ts";
import type { PodStatus } from "../spec/pod-status.ts";
import { amountOf, extendedResources } from "../spec/resources.ts";
import { plannedContainers } from "../spec/traits.ts";
import { admit } from "./predicates.ts";
import type { Rejections } from "./rejections.ts";

export type Decision = { kind: "admit" } | { kind: "reject"; status: PodStatus } | { kind: "wait"; waitMs: number };

interface AdmitterParts {
  settings: Pick<Settings, "nodeName" | "allowedUnsafeSysctls">;
  clock: Clock;
  random: Random;
  facts: MachineFacts;
  rejections: Rejections;
  devices: Pick<Devices, "manager">;
  view: NodeView;
  resources: ResourceMonitor;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
}

/** How long a reading of the Node counts as fresh. */
const FRESH_MS = 5000;

/** Decides on new API pods. None is admitted before the Node is in view, and none is rejected on a stale view of it. */
export class Admitter {
  readonly #backoff: Backoff;
  /** When each pod was first found not to fit the Node as it was in view. */
  readonly #misfitSinceMs = new Map<string, number>();
  /** The UIDs of the pods that it has been asked about. */
  readonly #seen = new Set<string>();
  #lastRead = { beganAtMs: Number.NEGATIVE_INFINITY, endedAtMs: 0 };
  #nextReadAtMs = 0;

  constructor(
    private readonly parts: AdmitterParts,
    private readonly wake: () => void,
  ) {
    this.#backoff = new Backoff(parts.random, 1000, 30_000);
  }

  decide(pod: Pod, others: Pod[], signal: AbortSignal): Decision {
    const { view, runtimeMonitor, resources, settings, facts, clock } = this.parts;
    const { node } = view;
    this.#seen.add(pod.metadata.uid);
    if (!node || !runtimeMonitor.facts) return { kind: "wait", waitMs: IDLE_MS };
    // These are true of the device even if the Node was made by hand and has not been given them yet.
    const builtIn = {
      "kubernetes.io/os": "linux",
      "kubernetes.io/arch": facts.architecture,
      "kubernetes.io/hostname": settings.nodeName,
    };
    const rejection = admit(pod, {
      nodeName: settings.nodeName,
      labels: { ...builtIn, ...node.metadata.labels },
      taints: node.spec.taints ?? [],
      allocatable: { ...resources.allocatable, ...this.#extendedCapacity(pod) },
      strictGroups: runtimeMonitor.facts.strictGroups,
      appArmor: runtimeMonitor.facts.appArmor,
      runtime: runtimeMonitor.facts,
      kernelVersion: facts.kernelVersion,
      allowedUnsafeSysctls: settings.allowedUnsafeSysctls,
      pressure: resources.pressure,
      others,
    });
    if (!rejection) return { kind: "admit" };
    const nowMs = clock.monotonicMs();
    if (rejection.restsOnNode && !this.#misfitSinceMs.has(pod.metadata.uid))
      this.#misfitSinceMs.set(pod.metadata.uid, nowMs);
    const readSince = this.#lastRead.beganAtMs >= (this.#misfitSinceMs.get(pod.metadata.uid) ?? 0);
    if (rejection.restsOnNode && !readSince) return this.#readNode(nowMs, signal);
    const waitMs = this.parts.rejections.waitMs(pod.metadata, rejection, nowMs);
    if (waitMs > 0) return { kind: "wait", waitMs };
    if (rejection.restsOnNode && nowMs - this.#lastRead.endedAtMs > FRESH_MS) return this.#readNode(nowMs, signal);
    return { kind: "reject", status: this.parts.rejections.reject(pod.metadata, rejection, nowMs) };
  }

  /** Forgets the pods that have been decided on, or are gone. */
  forgetAllBut(waiting: Pod[]): void {
    for (const uid of this.#seen) {
      if (waiting.some(({ metadata }) => metadata.uid === uid)) continue;
      this.#seen.delete(uid);
      this.#misfitSinceMs.delete(uid);
      this.parts.rejections.forget(uid);
    }
  }

  /** While a plugin is away its devices cannot be counted, so its pods are let in, and wait for it. */
  #extendedCapacity(pod: Pod): Record<string, number> {
    const { devices, view } = this.parts;
    const capacityOf = (name: string): number =>
      devices.manager?.manages(name)
        ? (devices.manager.sourceOf(name)?.devices?.size ?? Infinity)
        : amountOf(name, view.node?.status.capacity[name]);
    return Object.fromEntries(extendedResources(plannedContainers(pod)).map((name) => [name, capacityOf(name)]));
  }

  #readNode(nowMs: number, signal: AbortSignal): Decision {
    const { view, clock } = this.parts;
    if (nowMs < this.#nextReadAtMs) return { kind: "wait", waitMs: this.#nextReadAtMs - nowMs };
    this.#nextReadAtMs = Number.POSITIVE_INFINITY;
    view
      .refresh(signal)
      .then(
        () => {
          this.#lastRead = { beganAtMs: nowMs, endedAtMs: clock.monotonicMs() };
          this.#nextReadAtMs = 0;
          this.#backoff.reset();
        },
        () => {
          this.#nextReadAtMs = clock.monotonicMs() + this.#backoff.nextMs();
        },
      )
      .finally(this.wake);
    return { kind: "wait", waitMs: IDLE_MS };
  }
}
