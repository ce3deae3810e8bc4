import type { Settings } from "../../config/settings.ts";
import { runtimeUnreachable, unmetCondition } from "../../cri/client.ts";
import type { Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { IDLE_MS, Topic, Wakeup } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { Pulse } from "../../system/loops.ts";
import type { Host } from "../host/host.ts";
import { driverProblems } from "../host/host-problems.ts";
import { isPathSafe } from "../layout.ts";
import type { PodId } from "../pod-api.ts";
import { CONFIG_SOURCE, POD_UID_LABEL } from "../spec/traits.ts";
import { learnRuntimeFacts, type RuntimeFacts } from "./runtime-facts.ts";

export interface PlegParts {
  settings: Settings;
  clock: Clock;
  log: Log;
  problems: ProblemBoard;
  view: Pick<NodeView, "node" | "changed">;
  runtime: Runtime;
  host: Pick<Host, "features">;
}

export type RuntimeState =
  | { kind: "unknown" }
  | { kind: "down"; message: string; sinceMs: number }
  | { kind: "up"; networkTrouble: string | undefined };

export interface RuntimePod extends PodId {
  isStatic: boolean;
  /** Its sandbox runs. */
  isReady: boolean;
}

/** For a runtime that does not tell of exits. With the time that a look takes, a crash is noticed within 2 s. */
const POLL_MS = 1600;
const HURRIED_POLL_MS = 200;
const HURRY_MS = 1500;
/** Sandboxes and the runtime's own health change rarely, and cost as much to ask for. */
const FULL_LOOK_MS = 9000;
/** An exit is told of a moment before the lists show it, so they are asked for again and again, for a while. */
const AFTER_EXIT = { pollMs: 15, forMs: 2000 };
const NO_STREAM_MS = 600_000;
const CALL_TIMEOUT_MS = 20_000;

/** The pod lifecycle event generator: watches the runtime, and tells which pods' containers have changed. */
export class Pleg {
  /** Published when `state` or the set of pods changes. */
  readonly changed = new Topic();
  readonly podChanged = new Topic<string>();
  state: RuntimeState = { kind: "unknown" };
  /** As last learnt, so they outlast an outage. */
  facts: (RuntimeFacts & { appArmor: boolean }) | undefined;

  readonly #wakeup = new Wakeup();
  #sandboxes = new Map<string, { state: string; pod: RuntimePod }>();
  #containers = new Map<string, { state: string; sandboxId: string }>();
  #fullLookAtMs = 0;
  #hurryUntilMs = 0;
  #podCidr = "";
  #isToldOfExits = false;
  /** The containers and sandboxes that are said to have exited, and until when the lists are expected to agree. */
  readonly #exits = new Map<string, number>();

  constructor(private readonly parts: PlegParts) {
    parts.view.changed.subscribe(() => this.#wantedCidr() === this.#podCidr || this.#wakeup.ring());
  }

  /** The pods that have a sandbox, whether or not anybody wants them. */
  pods(): RuntimePod[] {
    return [...this.#sandboxes.values()].map(({ pod }) => pod);
  }

  /** Looks more often for a moment, since a container that has just started may be a short one. */
  hurry(): void {
    if (this.#isToldOfExits) return;
    this.#hurryUntilMs = this.parts.clock.monotonicMs() + HURRY_MS;
    this.#wakeup.ring();
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { clock, problems, settings } = this.parts;
    for (;;) {
      pulse(8 * CALL_TIMEOUT_MS);
      try {
        await this.#look(signal);
      } catch (error) {
        signal.throwIfAborted();
        const { problem } = runtimeUnreachable(settings.containerRuntimeEndpoint ?? "", error);
        const sinceMs = this.state.kind === "down" ? this.state.sinceMs : clock.monotonicMs();
        this.state = { kind: "down", message: problem.message, sinceMs };
        problems.report("runtime", problem);
        this.changed.publish();
      }
      await this.#wakeup.wait(clock, this.#pollMs(), signal);
    }
  }

  /** Keeps the runtime's stream of exits open. It only prompts a look, so one that is missed costs no more than time. */
  async watchExits(signal: AbortSignal): Promise<never> {
    const { clock, runtime } = this.parts;
    const onExit = (id: string): void => {
      this.#exits.set(id, clock.monotonicMs() + AFTER_EXIT.forMs);
      this.#wakeup.ring();
    };
    for (;;) {
      while (this.state.kind !== "up") await this.changed.next(clock, IDLE_MS, signal);
      this.#isToldOfExits = true;
      const source = this.facts?.name === "containerd" ? "containerd" : "cri";
      const end = await runtime.watchExits(source, onExit, signal).catch((error: unknown) => error);
      this.#isToldOfExits = false;
      this.#wakeup.ring();
      await this.changed.next(clock, hasGrpcStatus(end, GRPC.unavailable) ? POLL_MS : NO_STREAM_MS, signal);
    }
  }

  #pollMs(): number {
    const nowMs = this.parts.clock.monotonicMs();
    for (const [id, untilMs] of this.#exits) {
      const { state = "gone" } = this.#containers.get(id) ?? this.#sandboxes.get(id) ?? {};
      if (nowMs >= untilMs || !["created", "running", "ready"].includes(state)) this.#exits.delete(id);
    }
    const isSettled = this.state.kind === "up" && !this.state.networkTrouble;
    if (this.state.kind === "up" && this.#exits.size > 0) return AFTER_EXIT.pollMs;
    if (isSettled && this.#isToldOfExits) return FULL_LOOK_MS;
    return nowMs < this.#hurryUntilMs ? HURRIED_POLL_MS : POLL_MS;
  }

  #wantedCidr(): string {
    return this.parts.view.node?.spec.podCIDRs?.join() ?? "";
  }

  async #look(signal: AbortSignal): Promise<void> {
    const { runtime, clock } = this.parts;
    const wasUp = this.state.kind === "up";
    if (!wasUp) {
      await this.#learnFacts(signal);
      this.#podCidr = "";
    }
    const { containers } = await runtime.call("ListContainers", {}, signal, CALL_TIMEOUT_MS);
    const touched = new Set<string>();
    const held = this.#containers;
    if (containers.length !== held.size || containers.some(({ id, state }) => held.get(id)?.state !== state)) {
      this.#containers = new Map(containers.map((container) => [container.id, container]));
      for (const [, { sandboxId }] of differences(held, this.#containers)) touched.add(sandboxId);
    }
    const podCidr = this.#wantedCidr();
    if (podCidr && podCidr !== this.#podCidr) {
      this.#podCidr = podCidr;
      await runtime.call("UpdateRuntimeConfig", { config: { podCidr } }, signal, CALL_TIMEOUT_MS).catch((error) => {
        if (hasGrpcStatus(error, GRPC.unavailable, GRPC.deadline)) throw error;
        this.parts.log.warn("the runtime refused the Node's pod CIDR", { podCidr, cause: messageOf(error) });
      });
    }
    const settled = this.state.kind === "up" && !this.state.networkTrouble;
    const sandboxExited = [...this.#exits.keys()].some((id) => !this.#containers.has(id));
    if (settled && !sandboxExited && touched.size === 0 && clock.monotonicMs() < this.#fullLookAtMs) return;
    this.#fullLookAtMs = clock.monotonicMs() + FULL_LOOK_MS;
    await this.#lookFully(touched, signal);
  }

  async #lookFully(touchedSandboxes: Set<string>, signal: AbortSignal): Promise<void> {
    const { runtime, problems } = this.parts;
    const status = await runtime.call("Status", {}, signal, CALL_TIMEOUT_MS);
    const unmet = unmetCondition(status, "RuntimeReady");
    if (unmet) throw new Error(`it is not ready: ${unmet}`);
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
    const networkTrouble = unmetCondition(status, "NetworkReady");
    const same = this.state.kind === "up" && this.state.networkTrouble === networkTrouble;
    this.state = { kind: "up", networkTrouble };
    problems.report("runtime", undefined);
    if (!same || moved.length > 0) this.changed.publish();
    const touched = [...touchedSandboxes].flatMap((id) => this.#sandboxes.get(id) ?? []);
    const uids = [...touched, ...moved.map(([, sandbox]) => sandbox)].map(({ pod }) => pod.uid);
    for (const uid of new Set(uids)) this.podChanged.publish(uid);
  }

  async #learnFacts(signal: AbortSignal): Promise<void> {
    const { runtime, settings, host, problems } = this.parts;
    const features = await host.features();
    this.facts = { ...(await learnRuntimeFacts(runtime, settings.cgroupDriver, signal)), appArmor: features.appArmor };
    const set = settings.given.has("cgroupDriver") ? settings.cgroupDriver : undefined;
    problems.reportAll("cgroup driver", driverProblems(features, this.facts.cgroupDriver, set));
  }
}

/** The entries that came, went or changed their state. */
function differences<T extends { state: string }>(before: Map<string, T>, after: Map<string, T>): [string, T][] {
  return [
    ...[...after].filter(([id, { state }]) => before.get(id)?.state !== state),
    ...[...before].filter(([id]) => !after.has(id)),
  ];
}
