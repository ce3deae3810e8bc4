import { basename, dirname, join } from "node:path";
import type { Image, Mount, SandboxConfig } from "../../cri/messages.ts";
import { RUNTIME_TIMEOUT_MS } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus, unlessGone } from "../../grpc/protocol.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { messageOf } from "../../system/errors.ts";
import { type Grant, withGrant } from "../devices/grant.ts";
import type { ImagePuller } from "../images/puller.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Inputs } from "../objects/inputs.ts";
import type { KillReason, Run } from "../plan/runtime-state.ts";
import { currentSandbox } from "../plan/runtime-state.ts";
import type { RuntimeStep, Start, Stop } from "../plan/steps.ts";
import { StepError } from "../plan/steps.ts";
import { roleOf } from "../plan/sync-input.ts";
import type { HandlerParts } from "../prober/handlers.ts";
import { runHandler } from "../prober/handlers.ts";
import { environmentOf, startFailure } from "../spec/environment.ts";
import { hostsFile, wantsClusterDns } from "../spec/naming.ts";
import type { Container, Handler } from "../spec/pod.ts";
import { containerNamed, fullName } from "../spec/traits.ts";
import { unsupportedFields } from "../spec/unsupported.ts";
import type { VolumeManager } from "../volumes/volume-manager.ts";
import type { ConfigParts } from "./configs.ts";
import { containerConfig, logName, sandboxConfig } from "./configs.ts";
import type { Pleg } from "./pleg.ts";
import type { RuntimeMonitor } from "./runtime-monitor.ts";

export type ExecutorParts = ConfigParts &
  HandlerParts & { pleg: Pleg; runtimeMonitor: RuntimeMonitor; problems: ProblemBoard };

/** A call that makes something is seen through, even while the agent stops, so that nothing is left half made. */
const NEVER_CANCELLED = new AbortController().signal;

/** A container always gets this long after SIGTERM, however long its preStop hook took. */
const MIN_GRACE_SECONDS = 2;
const SANDBOX_TIMEOUT_MS = 240_000;
const POST_START_TIMEOUT_MS = 3_600_000;
const POST_START_OVERDUE_MINUTES = 2;
/** A container that cannot be made is tried every minute, which must not cost a pull and a list of Services each. */
const SUPPLIES_KEEP_MS = 600_000;

interface Supplies {
  image: Image;
  services: Record<string, string>;
  specImage: string;
  untilMs: number;
}

function failingAs(reason: string): (error: unknown) => never {
  return (error) => {
    throw error instanceof StepError ? error : new StepError(reason, error);
  };
}

/** Carries out the planner's steps in the runtime, for one pod. */
export class Executor {
  readonly #inPostStart = new Set<string>();
  readonly #ownStarts = new Set<string>();
  /** The runs whose preStop hook has been called, which must happen once. */
  readonly #warned = new Set<string>();
  /** By container name, until the container is made. */
  readonly #supplies = new Map<string, Supplies>();
  #limited: { key: string; done: Promise<void> } | undefined;

  constructor(
    private readonly parts: ExecutorParts,
    private readonly handle: PodHandle,
    private readonly inputs: Inputs,
    private readonly images: ImagePuller,
    private readonly volumes: Pick<VolumeManager, "mountsOf">,
    private readonly worker: {
      kill(runId: string, reason: KillReason): void;
      grantsFor(container: Container, signal: AbortSignal): Promise<Grant[]>;
      beforeStop(signal: AbortSignal): Promise<boolean>;
      beforeStart(signal: AbortSignal): Promise<void>;
    },
  ) {}

  /** The runs whose postStart hook has not returned. */
  get inPostStart(): ReadonlySet<string> {
    return this.#inPostStart;
  }

  /** The runs that this agent made and asked to start, unless the answer was lost. */
  get ownStarts(): ReadonlySet<string> {
    return this.#ownStarts;
  }

  /** `signal` aborts when the step is no longer wanted. */
  async run(step: RuntimeStep, signal: AbortSignal): Promise<void> {
    const { runtime } = this.parts;
    switch (step.kind) {
      case "start-sandbox":
        return this.#startSandbox(step.attempt, signal).catch(failingAs("FailedCreatePodSandBox"));
      case "start":
        return this.#start(step, signal);
      case "pre-stop":
      case "stop":
        return this.#stop(step, signal);
      case "stop-sandbox":
        return void (await unlessGone(runtime.call("StopPodSandbox", step, signal)));
      case "remove":
        return this.#remove(step.run, signal);
      case "remove-sandbox":
        return void (await unlessGone(runtime.call("RemovePodSandbox", step, signal)));
    }
  }

  /** Sets the limits of the cgroups around the sandbox, once for each version of the spec. It never fails. */
  async applyLimits(): Promise<void> {
    const { pod, observed } = this.handle;
    const sandbox = currentSandbox(observed);
    const key = `${sandbox?.id} ${pod.metadata.generation}`;
    if (sandbox && this.#limited?.key !== key) this.#limited = { key, done: this.parts.cgroups.enforce(pod) };
    return this.#limited?.done;
  }

  async #startSandbox(attempt: number, signal: AbortSignal): Promise<void> {
    const { handle } = this;
    const { runtime, runtimeMonitor, host, settings } = this.parts;
    const trouble =
      runtimeMonitor.state.kind === "up" && !handle.pod.spec.hostNetwork && runtimeMonitor.state.networkTrouble;
    if (trouble) throw new StepError("NetworkNotReady", `network is not ready: ${trouble}`);
    if (attempt > 0)
      handle.recordEvent("Normal", "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
    if (wantsClusterDns(handle.pod) && settings.clusterDNS.length === 0) {
      handle.recordEvent("Warning", "MissingClusterDNS", 'clusterDNS is not set, so the "Default" DNS policy is used');
    }
    const runtimeHandler = await this.inputs.runtimeHandler(signal);
    const config = await sandboxConfig(this.parts, handle, attempt, await this.inputs.resolver());
    await host.files.makeFolder(handle.layout.logs);
    await runtime.call("RunPodSandbox", { config, runtimeHandler }, NEVER_CANCELLED, SANDBOX_TIMEOUT_MS);
  }

  async #start(step: Start, signal: AbortSignal): Promise<void> {
    const { handle } = this;
    const { runtime, pleg } = this.parts;
    const { container } = step;
    await this.applyLimits();
    const id = step.createdId ?? (await this.#create(step, signal).catch(failingAs("CreateContainerConfigError")));
    const handler = container.lifecycle?.postStart;
    await this.worker.beforeStart(signal);
    signal.throwIfAborted();
    if (!step.createdId) this.#ownStarts.add(id);
    if (handler) this.#inPostStart.add(id);
    try {
      await runtime.call("StartContainer", { id }, NEVER_CANCELLED).catch((error) => {
        if (hasGrpcStatus(error, GRPC.unavailable, GRPC.deadline)) this.#ownStarts.delete(id);
        throw new StepError("RunContainerError", startFailure(container, messageOf(error)));
      });
      handle.recordEvent("Normal", "Started", `Started container ${container.name}`, container.name);
      pleg.hurry();
      if (handler) await this.#postStart({ handler, container, runId: id }, signal);
    } finally {
      this.#inPostStart.delete(id);
    }
  }

  async #postStart(
    hook: { handler: Handler; container: Container; runId: string },
    signal: AbortSignal,
  ): Promise<void> {
    const { handle, parts } = this;
    const { name } = hook.container;
    const source = `postStart ${hook.runId}`;
    const stopTimer = parts.clock.after(POST_START_OVERDUE_MINUTES * 60_000, () => {
      const message = `the pod ${fullName(handle.pod)} cannot start: the postStart hook of ${name} has run for ${POST_START_OVERDUE_MINUTES} minutes`;
      parts.problems.report(
        source,
        problem("pod-not-starting", message, "Make the hook end sooner, or delete the pod."),
      );
    });
    try {
      const call = { ...hook, timeoutMs: POST_START_TIMEOUT_MS, isHook: true };
      const result = await runHandler(parts, handle, call, signal);
      if (result.kind === "passed") return;
      handle.recordEvent("Warning", "FailedPostStartHook", `PostStartHook failed: ${result.message}`, name);
      this.worker.kill(hook.runId, { message: "FailedPostStartHook" });
    } finally {
      stopTimer();
      parts.problems.report(source, undefined);
    }
  }

  async #create(step: Start, signal: AbortSignal): Promise<string> {
    const { handle, inputs } = this;
    const { pod, layout } = handle;
    const { container, sandbox, attempt } = step;
    // Admission has seen every container but one that was added for debugging.
    const unsupported = roleOf(pod, container) === "ephemeral" && unsupportedFields(pod);
    if (unsupported) throw new Error(unsupported);
    const sandboxNow = await sandboxConfig(this.parts, handle, sandbox.attempt, await inputs.resolver());
    const { image, services } = await this.#suppliesFor(container, sandboxNow, signal);
    const own = await environmentOf(pod, container, handle.surroundings(), services, (it) => inputs.read(it, signal));
    const grants = await this.worker.grantsFor(container, signal);
    const env = new Map([...grants.flatMap(({ envs }) => Object.entries(envs)), ...own]);
    const config = await containerConfig(this.parts, handle, step, image, env);
    const mounts = await this.volumes.mountsOf(container, env);
    mounts.push(...(await this.#ownMounts(step, mounts)));
    await this.parts.host.files.makeFolder(join(layout.logs, container.name));
    const whole = grants.reduce(withGrant, { ...config, mounts });
    signal.throwIfAborted();
    const request = { sandboxId: sandbox.id, config: whole, sandboxConfig: sandboxNow };
    const { id } = await this.parts.runtime
      .call("CreateContainer", request, NEVER_CANCELLED)
      .catch(failingAs("CreateContainerError"));
    this.#supplies.delete(container.name);
    handle.recordRoutineEvent("Created", `Created container: ${container.name}`, container.name);
    // Only log collectors use the link, and the container is not held back for them.
    const log = join(layout.logs, logName(container.name, attempt));
    await this.parts.host.files.link(log, layout.logLink(container.name, id)).catch(() => {});
    return id;
  }

  async #suppliesFor(container: Container, sandbox: SandboxConfig, signal: AbortSignal): Promise<Supplies> {
    const { clock } = this.parts;
    const held = this.#supplies.get(container.name);
    if (held?.specImage === container.image && clock.monotonicMs() < held.untilMs) return held;
    const image = await this.images.ensure(container, sandbox, signal);
    const services = await this.inputs.services(signal);
    const supplies = { image, services, specImage: container.image, untilMs: clock.monotonicMs() + SUPPLIES_KEEP_MS };
    this.#supplies.set(container.name, supplies);
    return supplies;
  }

  /** The hosts file, unless the pod mounts its own, and the file for a termination message. */
  async #ownMounts({ container, attempt }: Start, given: Mount[]): Promise<Mount[]> {
    const { handle } = this;
    const { pod, layout } = handle;
    const mounts: Mount[] = [];
    if (!given.some(({ containerPath }) => containerPath === "/etc/hosts")) {
      const device = pod.spec.hostNetwork ? await this.inputs.deviceFile("/etc/hosts") : "";
      const text = hostsFile(pod, this.parts.settings.clusterDomain, handle.surroundings().podIps, device);
      // Containers that are running share the file, and may be reading it or have added to it.
      const shared = handle.observed.runs.some((run) => run.state === "running");
      if (!shared || !(await this.parts.host.files.sizeOf(layout.hostsFile)))
        await this.parts.host.files.writeFile(layout.hostsFile, text, 0o644);
      mounts.push({ containerPath: "/etc/hosts", hostPath: layout.hostsFile, seLinuxRelabel: true });
    }
    if (container.terminationMessagePath) {
      const hostPath = layout.terminationFile(container.name, attempt);
      await this.parts.host.files.writeFile(hostPath, "", 0o666);
      mounts.push({ containerPath: container.terminationMessagePath, hostPath, seLinuxRelabel: true });
    }
    return mounts;
  }

  async #stop({ run, reason, ...step }: Stop, signal: AbortSignal): Promise<void> {
    const { handle } = this;
    const { runtime, clock } = this.parts;
    const graceSeconds = reason?.graceSeconds ?? run.graceSeconds ?? handle.pod.spec.terminationGracePeriodSeconds;
    const killAtMs = step.killAtMs ?? clock.monotonicMs() + 1000 * graceSeconds;
    const leftMs = (): number => killAtMs - clock.monotonicMs();
    const container = containerNamed(handle.pod, run.name);
    const handler = container?.lifecycle?.preStop;
    if (reason) this.worker.kill(run.id, reason);
    if (!(await this.worker.beforeStop(signal)))
      return void (await unlessGone(runtime.call("StopContainer", { id: run.id, timeoutSeconds: 0 }, signal)));
    signal.throwIfAborted();
    if (!this.#warned.has(run.id)) {
      this.#warned.add(run.id);
      if (reason) handle.recordEvent("Normal", "Killing", reason.message, run.name);
      else handle.recordRoutineEvent("Killing", `Stopping container ${run.name}`, run.name);
      if (handler && leftMs() > 0) {
        const result = await runHandler(
          this.parts,
          handle,
          { handler, container, runId: run.id, timeoutMs: leftMs(), isHook: true },
          signal,
        );
        if (result.kind !== "passed")
          handle.recordEvent("Warning", "FailedPreStopHook", `PreStopHook failed: ${result.message}`, run.name);
      }
    }
    if (step.kind === "pre-stop") return;
    const timeoutSeconds = Math.max(MIN_GRACE_SECONDS, Math.round(leftMs() / 1000));
    const timeoutMs = 1000 * timeoutSeconds + RUNTIME_TIMEOUT_MS;
    await unlessGone(runtime.call("StopContainer", { id: run.id, timeoutSeconds }, signal, timeoutMs));
  }

  /** Files go first: once the runtime has forgotten the run, nothing would lead to them. */
  async #remove(run: Run, signal: AbortSignal): Promise<void> {
    const { layout } = this.handle;
    const { host, runtime } = this.parts;
    const log = join(layout.logs, logName(run.name, run.attempt));
    const logs = (await host.files.list(dirname(log))).filter((name) => name.startsWith(basename(log)));
    const others = [layout.logLink(run.name, run.id), layout.terminationFile(run.name, run.attempt)];
    for (const path of [...logs.map((name) => join(dirname(log), name)), ...others]) await host.files.remove(path);
    if (!run.lost) await unlessGone(runtime.call("RemoveContainer", { id: run.id }, signal));
    for (const runs of [this.#warned, this.#ownStarts]) runs.delete(run.id);
  }
}
