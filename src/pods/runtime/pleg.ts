import type { Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import { Topic, Wakeup } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Pulse } from "../../system/loops.ts";
import { isPathSafe } from "../layout.ts";
import type { PodId } from "../pod-api.ts";
import { CONFIG_SOURCE, POD_UID_LABEL } from "../spec/traits.ts";
import { CALL_TIMEOUT_MS } from "./runtime-facts.ts";
import type { RuntimeMonitor } from "./runtime-monitor.ts";

interface PlegParts {
  clock: Clock;
  runtime: Runtime;
  runtimeMonitor: Pick<RuntimeMonitor, "state" | "facts" | "changed" | "untilUp" | "reportFailure">;
}

export interface RuntimePod extends PodId {
  isStatic: boolean;
  /** Its sandbox runs. */
  isReady: boolean;
}

/** For a runtime that does not tell of exits. With the time that a list takes, a crash is noticed within 2 s. */
const POLL_MS = 1600;
const HURRIED_POLL_MS = 200;
const HURRY_MS = 1500;
/** Sandboxes change rarely, and so do containers whose exits are told of. */
const RELIST_MS = 9000;
/** An exit is told of a moment before the lists show it, so they are asked for again and again, for a while. */
const AFTER_EXIT = { pollMs: 15, forMs: 2000 };
const NO_STREAM_MS = 600_000;

/** The pod lifecycle event generator: lists what the runtime has, and tells which pods' containers have changed. */
export class Pleg {
  /** Published when `pods` changes. */
  readonly changed = new Topic();
  /** Published with the UID of a pod whose containers or sandboxes have changed. */
  readonly podChanged = new Topic<string>();

  readonly #wakeup = new Wakeup();
  #sandboxes = new Map<string, { state: string; pod: RuntimePod }>();
  #containers = new Map<string, { state: string; sandboxId: string }>();
  #listSandboxesAtMs = 0;
  #hurryUntilMs = 0;
  #isToldOfExits = false;
  /** The containers and sandboxes that are said to have exited, and until when the lists are expected to agree. */
  readonly #exits = new Map<string, number>();

  constructor(private readonly parts: PlegParts) {
    parts.runtimeMonitor.changed.subscribe(this.#wakeup.ring);
  }

  /** The pods that have a sandbox, whether or not anybody wants them. */
  pods(): RuntimePod[] {
    return [...this.#sandboxes.values()].map(({ pod }) => pod);
  }

  anySandboxId(): string | undefined {
    return this.#sandboxes.keys().next().value;
  }

  /** Lists more often for a moment, since a container that has just started may be a short one. */
  hurry(): void {
    if (this.#isToldOfExits) return;
    this.#hurryUntilMs = this.parts.clock.monotonicMs() + HURRY_MS;
    this.#wakeup.ring();
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { clock, runtimeMonitor } = this.parts;
    for (;;) {
      pulse(8 * CALL_TIMEOUT_MS);
      await this.#wakeup.wait(clock, this.#pollMs(), signal);
      if (runtimeMonitor.state.kind !== "up") continue;
      await this.relist(signal).catch((error) => {
        signal.throwIfAborted();
        runtimeMonitor.reportFailure(error);
      });
    }
  }

  /** Keeps the runtime's stream of exits open. It only prompts a list, so one that is missed costs no more than time. */
  async watchExits(signal: AbortSignal): Promise<never> {
    const { clock, runtime, runtimeMonitor } = this.parts;
    const onExit = (id: string): void => {
      this.#exits.set(id, clock.monotonicMs() + AFTER_EXIT.forMs);
      this.#wakeup.ring();
    };
    for (;;) {
      await runtimeMonitor.untilUp(signal);
      this.#isToldOfExits = true;
      const source = runtimeMonitor.facts?.name === "containerd" ? "containerd" : "cri";
      const end = await runtime.watchExits(source, onExit, signal).catch((error: unknown) => error);
      this.#isToldOfExits = false;
      this.#wakeup.ring();
      await runtimeMonitor.changed.next(clock, hasGrpcStatus(end, GRPC.unavailable) ? POLL_MS : NO_STREAM_MS, signal);
    }
  }

  async relist(signal: AbortSignal): Promise<void> {
    const { runtime, clock, runtimeMonitor } = this.parts;
    const { containers } = await runtime.call("ListContainers", {}, signal, CALL_TIMEOUT_MS);
    const touched = new Set<string>();
    const held = this.#containers;
    if (containers.length !== held.size || containers.some(({ id, state }) => held.get(id)?.state !== state)) {
      this.#containers = new Map(containers.map((container) => [container.id, container]));
      for (const [, { sandboxId }] of differences(held, this.#containers)) touched.add(sandboxId);
    }
    const sandboxExited = [...this.#exits.keys()].some((id) => !this.#containers.has(id));
    const isDue = runtimeMonitor.state.kind !== "up" || clock.monotonicMs() >= this.#listSandboxesAtMs;
    if (isDue || sandboxExited || touched.size > 0) await this.#listSandboxes(touched, signal);
  }

  #pollMs(): number {
    const nowMs = this.parts.clock.monotonicMs();
    for (const [id, untilMs] of this.#exits) {
      const { state = "gone" } = this.#containers.get(id) ?? this.#sandboxes.get(id) ?? {};
      if (nowMs >= untilMs || !["created", "running", "ready"].includes(state)) this.#exits.delete(id);
    }
    if (this.#exits.size > 0) return AFTER_EXIT.pollMs;
    if (this.#isToldOfExits) return RELIST_MS;
    return nowMs < this.#hurryUntilMs ? HURRIED_POLL_MS : POLL_MS;
  }

  async #listSandboxes(touchedIds: Set<string>, signal: AbortSignal): Promise<void> {
    const { runtime, clock } = this.parts;
    this.#listSandboxesAtMs = clock.monotonicMs() + RELIST_MS;
    const { sandboxes } = await runtime.call("ListPodSandbox", {}, signal, CALL_TIMEOUT_MS);
    const held = this.#sandboxes;
    this.#sandboxes = new Map();
    for (const { id, state, labels, annotations, metadata } of sandboxes) {
      const { namespace, name, uid } = metadata;
      // A sandbox without the label is not Kubernetes's, and is left alone.
      if (labels[POD_UID_LABEL] !== uid || ![namespace, name, uid].every(isPathSafe)) continue;
      this.#sandboxes.set(id, {
        state,
        pod: { namespace, name, uid, isStatic: annotations[CONFIG_SOURCE] === "file", isReady: state === "ready" },
      });
    }
    const moved = differences(held, this.#sandboxes);
    if (moved.length > 0) this.changed.publish();
    const touched = [...touchedIds].flatMap((id) => this.#sandboxes.get(id) ?? []);
    const uids = [...touched, ...moved.map(([, sandbox]) => sandbox)].map(({ pod }) => pod.uid);
    for (const uid of new Set(uids)) this.podChanged.publish(uid);
  }
}

/** The entries that came, went or changed their state. */
function differences<T extends { state: string }>(before: Map<string, T>, after: Map<string, T>): [string, T][] {
  return [
    ...[...after].filter(([id, { state }]) => before.get(id)?.state !== state),
    ...[...before].filter(([id]) => !after.has(id)),
  ];
}
