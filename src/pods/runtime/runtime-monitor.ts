import type { Settings } from "../../config/settings.ts";
import { noPodNetwork, runtimeUnreachable, unmetCondition } from "../../cri/client.ts";
import type { Runtime } from "../../cri/runtime.ts";
import type { RuntimeReport } from "../../node/runtime.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { Topic, Wakeup } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Pulse } from "../../system/loops.ts";
import type { Host } from "../host/host.ts";
import { driverProblems } from "../host/host-problems.ts";
import { CALL_TIMEOUT_MS, learnRuntimeFacts, type RuntimeFacts, sandboxImageOf } from "./runtime-facts.ts";

interface MonitorParts {
  settings: Pick<Settings, "containerRuntimeEndpoint" | "cgroupDriver" | "podNetwork" | "given">;
  clock: Clock;
  problems: ProblemBoard;
  runtime: Runtime;
  host: Pick<Host, "features">;
}

export type RuntimeState =
  | { kind: "unknown" }
  | { kind: "down"; message: string; sinceMs: number }
  /** It answers, and its pods have been listed. */
  | { kind: "up"; networkTrouble: string | undefined };

/** The PLEG, as the monitor sees it. */
interface PodLister {
  relist(signal: AbortSignal): Promise<void>;
  anySandboxId(): string | undefined;
}

const OWN_NETWORK_REMEDY = "limpet is giving the runtime its CNI config. If this lasts, run: sudo limpet --once";
const CHECK_MS = { healthy: 9000, troubled: 1600 };
/** A restart of the runtime that is over within this time does not make the Node, and so its pods, unready. */
const RESTART_GRACE_MS = 10_000;

/** Knows whether the runtime and its pod network work, and what kind of runtime it is. */
export class RuntimeMonitor {
  /** Published when `state` changes, and after each check that fails. */
  readonly changed = new Topic();
  state: RuntimeState = { kind: "unknown" };
  /** As last learnt, so they outlast an outage. */
  facts: (RuntimeFacts & { appArmor: boolean }) | undefined;

  readonly #wakeup = new Wakeup();
  /** The sandbox that was last asked for its image. */
  #askedSandboxId: string | undefined;

  constructor(private readonly parts: MonitorParts) {}

  async run(pods: PodLister, signal: AbortSignal, pulse: Pulse): Promise<never> {
    for (;;) {
      pulse(8 * CALL_TIMEOUT_MS);
      await this.#check(pods, signal).catch((error) => {
        signal.throwIfAborted();
        this.#setDown(error);
      });
      const isHealthy = this.state.kind === "up" && !this.state.networkTrouble;
      await this.#wakeup.wait(this.parts.clock, isHealthy ? CHECK_MS.healthy : CHECK_MS.troubled, signal);
    }
  }

  checkNow(): void {
    this.#wakeup.ring();
  }

  /** For a call that a working runtime always answers. */
  reportFailure(error: unknown): void {
    this.#setDown(error);
    this.checkNow();
  }

  async untilUp(signal: AbortSignal): Promise<void> {
    while (this.state.kind !== "up") await this.changed.next(this.parts.clock, Infinity, signal);
  }

  /** What the state means for the Node's Ready condition. */
  condition(wasReady: boolean): RuntimeReport["condition"] {
    const { state } = this;
    if (state.kind === "unknown") return { state: "unknown" };
    if (state.kind === "down") {
      if (wasReady && this.parts.clock.monotonicMs() - state.sinceMs < RESTART_GRACE_MS) return { state: "ready" };
      return { state: "not-ready", message: `container runtime is down: ${state.message}` };
    }
    if (!state.networkTrouble) return { state: "ready" };
    return { state: "not-ready", message: `container runtime network not ready: ${state.networkTrouble}` };
  }

  async #check(pods: PodLister, signal: AbortSignal): Promise<void> {
    const { runtime, problems } = this.parts;
    const status = await runtime.call("Status", {}, signal, CALL_TIMEOUT_MS);
    const unmet = unmetCondition(status, "RuntimeReady");
    if (unmet) throw new Error(`it is not ready: ${unmet}`);
    if (this.state.kind !== "up") {
      await this.#learnFacts(signal);
      await pods.relist(signal);
    }
    const networkTrouble = unmetCondition(status, "NetworkReady");
    // Its network plugins are known only now.
    if (this.state.kind === "up" && this.state.networkTrouble && !networkTrouble) await this.#learnFacts(signal);
    const isNews = this.state.kind !== "up" || this.state.networkTrouble !== networkTrouble;
    this.state = { kind: "up", networkTrouble };
    const remedy = this.parts.settings.podNetwork === "device" ? OWN_NETWORK_REMEDY : undefined;
    problems.report("runtime", networkTrouble ? noPodNetwork(networkTrouble, remedy).problem : undefined);
    if (isNews) this.changed.publish();
    await this.#learnSandboxImage(pods.anySandboxId(), signal);
  }

  #setDown(error: unknown): void {
    const { settings, clock, problems } = this.parts;
    const { problem } = runtimeUnreachable(settings.containerRuntimeEndpoint ?? "", error);
    const sinceMs = this.state.kind === "down" ? this.state.sinceMs : clock.monotonicMs();
    this.state = { kind: "down", message: problem.message, sinceMs };
    problems.report("runtime", problem);
    this.changed.publish();
  }

  async #learnFacts(signal: AbortSignal): Promise<void> {
    const { runtime, settings, host, problems } = this.parts;
    const features = await host.features();
    this.facts = { ...(await learnRuntimeFacts(runtime, settings.cgroupDriver, signal)), appArmor: features.appArmor };
    this.#askedSandboxId = undefined;
    const set = settings.given.has("cgroupDriver") ? settings.cgroupDriver : undefined;
    problems.reportAll("cgroup driver", driverProblems(features, this.facts.cgroupDriver, set));
  }

  async #learnSandboxImage(id: string | undefined, signal: AbortSignal): Promise<void> {
    const { facts } = this;
    if (!facts || facts.sandboxImage || !id || id === this.#askedSandboxId) return;
    this.#askedSandboxId = id;
    facts.sandboxImage = await sandboxImageOf(this.parts.runtime, id, signal);
  }
}
