import { sleep } from "../../system/async.ts";
import type { PodState } from "../managed-pod.ts";
import type { Run } from "../plan/sync-input.ts";
import type { Container, Probe } from "../spec/pod.ts";
import { perform } from "./handlers.ts";
import { ReadinessDamper } from "./readiness-damper.ts";

type Kind = "Startup" | "Liveness" | "Readiness";

/** Until a new container has passed once it is asked this often, so that it does not wait a whole period to serve. */
const EAGER_MS = 1000;

/** Runs the probes of one pod's running containers. */
export class Probes {
  /** By kind and run id. */
  readonly #running = new Map<string, AbortController>();

  constructor(private readonly state: PodState) {}

  /** Starts and stops probes to match what is running now. */
  sync(): void {
    const { state } = this;
    const wanted = new Set<string>();
    for (const run of state.observed.runs) {
      const container = state.containerNamed(run.name);
      if (run.state !== "running" || !container || state.hooking.has(run.id)) continue;
      const started = state.hasStarted(run);
      // A container that is being stopped must not be cut short for failing a probe.
      const mayKill = !state.ending && !state.condemned.has(run.id);
      const probes: [Kind, Probe | false | undefined][] = [
        ["Startup", !started && mayKill && container.startupProbe],
        ["Liveness", started && mayKill && container.livenessProbe],
        ["Readiness", started && container.readinessProbe],
      ];
      for (const [kind, probe] of probes) {
        const key = `${kind} ${run.id}`;
        if (probe) wanted.add(key);
        if (!probe || this.#running.has(key)) continue;
        const stop = new AbortController();
        this.#running.set(key, stop);
        // It ends only by being stopped.
        this.#repeat(kind, probe, container, run, stop.signal).catch(() => {});
      }
    }
    this.#keep(wanted);
  }

  stop(): void {
    this.#keep(new Set());
  }

  #keep(wanted: Set<string>): void {
    for (const [key, stop] of this.#running) {
      if (wanted.has(key)) continue;
      stop.abort("unwanted");
      this.#running.delete(key);
    }
  }

  async #repeat(kind: Kind, probe: Probe, container: Container, run: Run, signal: AbortSignal): Promise<never> {
    const { state } = this;
    const { clock, random } = state.context.system;
    const periodMs = 1000 * (probe.periodSeconds || 10);
    const action = {
      handler: probe,
      container,
      runId: run.id,
      timeoutMs: 1000 * (probe.timeoutSeconds || 1),
      isHook: false,
    };
    const delayMs = Math.max(0, run.sinceMs + 1000 * (probe.initialDelaySeconds ?? 0) - clock.monotonicMs());
    // Probes that can kill begin somewhere in their first period, as the kubelet's do, and manifests count on it.
    const offsetMs = kind === "Readiness" ? 0 : periodMs * (0.5 + random() / 2);
    const eagerUntilMs = clock.monotonicMs() + delayMs + periodMs;
    const damper = kind === "Readiness" && state.context.settings.metered ? new ReadinessDamper() : undefined;
    await sleep(clock, Math.max(delayMs, offsetMs), signal);
    for (let streak = 0, passing = false; ; ) {
      const beganMs = clock.monotonicMs();
      const result = await perform(state, action, signal);
      signal.throwIfAborted();
      const eager = kind === "Readiness" && result.kind !== "passed" && beganMs < eagerUntilMs && !state.isReady(run);
      if (result.kind !== "passed" && !(eager && streak > 0)) {
        const verb = result.kind === "failed" ? "failed" : "errored";
        state.tell("Warning", "Unhealthy", `${kind} probe ${verb}: ${result.message}`, run.name);
      }
      if (result.kind !== "unknown") {
        streak = passing === (result.kind === "passed") ? streak + 1 : 1;
        passing = result.kind === "passed";
        const decided = streak >= (passing ? probe.successThreshold || 1 : probe.failureThreshold || 3);
        if (decided && (passing || kind === "Readiness" || (await this.#stillRuns(run, signal))))
          this.#conclude(kind, probe, run, damper?.report(passing, clock.monotonicMs()) ?? passing);
      }
      await sleep(clock, beganMs + (eager ? EAGER_MS : periodMs) - clock.monotonicMs(), signal);
    }
  }

  /** A container that has just finished fails its probes too, and must not be restarted for that. */
  async #stillRuns({ id }: Run, signal: AbortSignal): Promise<boolean> {
    const reply = await this.state.context.runtime.call("ContainerStatus", { id }, signal).catch(() => undefined);
    signal.throwIfAborted();
    return reply?.status.state === "running";
  }

  #conclude(kind: Kind, probe: Probe, run: Run, passing: boolean): void {
    const { state } = this;
    if (kind === "Readiness") {
      if (state.readiness.get(run.id) === passing) return;
      state.readiness.set(run.id, passing);
    } else if (!passing) {
      const outlook = state.pod.spec.restartPolicy === "Never" ? "" : ", will be restarted";
      const message = `Container ${run.name} failed ${kind.toLowerCase()} probe${outlook}`;
      state.condemned.set(run.id, { message, graceSeconds: probe.terminationGracePeriodSeconds });
    } else if (kind === "Startup") state.record.started.push(run.id);
    else return;
    state.touch();
  }
}
