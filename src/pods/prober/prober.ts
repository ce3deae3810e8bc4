import type { Settings } from "../../config/settings.ts";
import { sleep } from "../../system/async.ts";
import type { Random } from "../../system/backoff.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { KillReason, Run } from "../plan/runtime-state.ts";
import type { SyncInput } from "../plan/sync-input.ts";
import type { Container, Probe } from "../spec/pod.ts";
import type { ContainerStatus, PodStatus } from "../spec/pod-status.ts";
import { allStatuses } from "../spec/pod-status.ts";
import { containerNamed } from "../spec/traits.ts";
import type { HandlerParts } from "./handlers.ts";
import { runHandler } from "./handlers.ts";
import { ReadinessDamper } from "./readiness-damper.ts";

export type ProberParts = HandlerParts & { settings: Pick<Settings, "metered">; random: Random };

type Kind = "Startup" | "Liveness" | "Readiness";

/** How often one probe of a container has had one result, over all its runs. */
export interface ProbeCount {
  container: string;
  kind: Kind;
  result: "passed" | "failed" | "unknown";
  count: number;
}

/** Until a new container has passed once it is asked this often, so that it does not wait a whole period to serve. */
const EAGER_MS = 1000;

/** Runs the probes of one pod's running containers. */
export class Prober {
  readonly counts: ProbeCount[] = [];
  /** By kind and run id. */
  readonly #running = new Map<string, AbortController>();
  /** By run id. A run is absent until its readiness probe has come to a verdict. */
  readonly #readiness = new Map<string, boolean>();
  #started: string[];

  constructor(
    private readonly parts: ProberParts,
    private readonly handle: PodHandle,
    started: string[],
    private readonly worker: {
      /** The status that the API server holds. */
      reported(): PodStatus;
      kill(runId: string, reason: KillReason): void;
      changed(): void;
    },
  ) {
    this.#started = started;
  }

  /** The runs that have passed their startup probe. */
  get started(): string[] {
    return this.#started;
  }

  /** False while a running container's readiness probe has yet to come to a verdict. */
  get hasVerdicts(): boolean {
    const { pod, observed } = this.handle;
    const isProbed = ({ state, name }: Run): boolean =>
      state === "running" && Boolean(containerNamed(pod, name)?.readinessProbe);
    return observed.runs.filter(isProbed).every(({ id }) => this.#readiness.has(id));
  }

  hasStarted(run: Run): boolean {
    if (!containerNamed(this.handle.pod, run.name)?.startupProbe) return true;
    return this.#started.includes(run.id) || this.#reported(run)?.started === true;
  }

  /** After a restart of the agent, a run is as ready as it was last reported until its probe says otherwise. */
  isReady(run: Run): boolean {
    if (!containerNamed(this.handle.pod, run.name)?.readinessProbe) return true;
    return this.#readiness.get(run.id) ?? this.#reported(run)?.ready ?? false;
  }

  /** Starts and stops probes to match what is running now. */
  sync({ pod, observed, lifecycle, containersToKill, isFresh }: SyncInput, inPostStart: ReadonlySet<string>): void {
    const exists = (id: string): boolean => !isFresh || observed.runs.some((run) => run.id === id);
    this.#started = this.#started.filter(exists);
    for (const id of this.#readiness.keys()) if (!exists(id)) this.#readiness.delete(id);
    const wanted = new Set<string>();
    for (const run of observed.runs) {
      const container = containerNamed(pod, run.name);
      if (run.state !== "running" || !container || inPostStart.has(run.id)) continue;
      const started = this.hasStarted(run);
      // A container that is being stopped must not be cut short for failing a probe.
      const mayKill = lifecycle.state === "running" && !containersToKill.has(run.id);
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

  #reported(run: Run): ContainerStatus | undefined {
    return allStatuses(this.worker.reported()).find(({ containerID }) => containerID?.endsWith(`://${run.id}`));
  }

  #keep(wanted: Set<string>): void {
    for (const [key, stop] of this.#running) {
      if (wanted.has(key)) continue;
      stop.abort("unwanted");
      this.#running.delete(key);
    }
  }

  async #repeat(kind: Kind, probe: Probe, container: Container, run: Run, signal: AbortSignal): Promise<never> {
    const { clock, random, settings } = this.parts;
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
    const damper = kind === "Readiness" && settings.metered ? new ReadinessDamper() : undefined;
    await sleep(clock, Math.max(delayMs, offsetMs), signal);
    for (let streak = 0, passing = false; ; ) {
      const beganMs = clock.monotonicMs();
      const result = await runHandler(this.parts, this.handle, action, signal);
      signal.throwIfAborted();
      this.#count(run.name, kind, result.kind);
      const eager = kind === "Readiness" && result.kind !== "passed" && beganMs < eagerUntilMs && !this.isReady(run);
      if (result.kind !== "passed" && !(eager && streak > 0)) {
        const verb = result.kind === "failed" ? "failed" : "errored";
        this.handle.recordEvent("Warning", "Unhealthy", `${kind} probe ${verb}: ${result.message}`, run.name);
      }
      if (result.kind === "passed" && result.warning)
        this.handle.recordEvent("Warning", "ProbeWarning", `${kind} probe warning: ${result.warning}`, run.name);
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

  #count(container: string, kind: Kind, result: ProbeCount["result"]): void {
    const held = this.counts.find((it) => it.container === container && it.kind === kind && it.result === result);
    if (held) held.count++;
    else this.counts.push({ container, kind, result, count: 1 });
  }

  /** A container that has just finished fails its probes too, and must not be restarted for that. */
  async #stillRuns({ id }: Run, signal: AbortSignal): Promise<boolean> {
    const reply = await this.parts.runtime.call("ContainerStatus", { id }, signal).catch(() => undefined);
    signal.throwIfAborted();
    return reply?.status.state === "running";
  }

  #conclude(kind: Kind, probe: Probe, run: Run, passing: boolean): void {
    if (kind === "Readiness") {
      if (this.#readiness.get(run.id) === passing) return;
      this.#readiness.set(run.id, passing);
    } else if (!passing) {
      const outlook = this.handle.pod.spec.restartPolicy === "Never" ? "" : ", will be restarted";
      const message = `Container ${run.name} failed ${kind.toLowerCase()} probe${outlook}`;
      this.worker.kill(run.id, { message, graceSeconds: probe.terminationGracePeriodSeconds });
    } else if (kind === "Startup") this.#started = [...this.#started, run.id];
    else return;
    this.worker.changed();
  }
}
