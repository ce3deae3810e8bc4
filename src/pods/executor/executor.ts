import type { Image, SandboxConfig } from "../../cri/messages.ts";
import { RUNTIME_TIMEOUT_MS } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus, unlessGone } from "../../grpc/protocol.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { messageOf } from "../../system/errors.ts";
import { noteGarbage } from "../../system/garbage.ts";
import type { ImagePuller } from "../images/puller.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodObjects } from "../objects/pod-objects.ts";
import type { KillReason, Run } from "../plan/runtime-state.ts";
import type { RuntimeStep, Start, Stop } from "../plan/steps.ts";
import { StepError } from "../plan/steps.ts";
import { roleOf } from "../plan/sync-input.ts";
import { inheritedLimitsOf, type PodResource } from "../pod-resource.ts";
import { type HandlerParts, runHandler } from "../prober/handlers.ts";
import type { StartOutcomes } from "../runtime/observer.ts";
import type { Pleg } from "../runtime/pleg.ts";
import { environmentOf, startFailure } from "../spec/environment.ts";
import { type Grant, withGrant } from "../spec/grant.ts";
import { hostNamesOf, wantsClusterDns } from "../spec/naming.ts";
import type { Container, Handler } from "../spec/pod.ts";
import { containerNamed, fullName } from "../spec/traits.ts";
import { unsupportedFields } from "../spec/unsupported.ts";
import { removeDamagedCniFiles } from "./cni-cache.ts";
import { type ConfigParts, containerConfig, sandboxConfig } from "./configs.ts";
import type { PodFiles } from "./pod-files.ts";

export type ExecutorParts = ConfigParts & HandlerParts & { pleg: Pick<Pleg, "hurry">; problems: ProblemBoard };

interface Resources {
  all: PodResource[];
  inputs: PodObjects;
  images: ImagePuller;
  files: PodFiles;
}

/** A call that makes something is seen through, even while the agent stops, so that nothing is left half made. */
const NEVER_CANCELLED = new AbortController().signal;

/** A container always gets this long after SIGTERM, however long its preStop hook took. */
const MIN_GRACE_SECONDS = 2;
const SANDBOX_TIMEOUT_MS = 240_000;
const POST_START_TIMEOUT_MS = 3_600_000;
const POST_START_OVERDUE_MINUTES = 2;
/** A container that cannot be made is tried every minute, which must not cost a pull and a list of Services each. */
const KEEP_INPUTS_MS = 600_000;

/** A namespace with many Services gives a container thousands. */
const GARBAGE_PER_VARIABLE = 300;

interface StartInputs {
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
  /** The runs whose postStart hook has not returned. */
  readonly inPostStart = new Set<string>();
  /** The runs that this agent made, and has not yet asked to start. */
  readonly #created = new Set<string>();
  /** The runs whose preStop hook has been called, which must happen once. */
  readonly #preStopped = new Set<string>();
  /** By container name, until the container is made. */
  readonly #startInputs = new Map<string, StartInputs>();

  constructor(
    private readonly parts: ExecutorParts,
    private readonly handle: PodHandle,
    private readonly resources: Resources,
    private readonly starts: StartOutcomes,
    private readonly kill: (runId: string, reason: KillReason) => void,
  ) {}

  /** `signal` aborts when the step is no longer wanted. */
  async run(step: RuntimeStep, signal: AbortSignal): Promise<void> {
    switch (step.kind) {
      case "start-sandbox":
        return this.#startSandbox(step.attempt, signal).catch(failingAs("FailedCreatePodSandBox"));
      case "create":
      case "start": {
        const id = step.createdId ?? (await this.#create(step, signal).catch(failingAs("CreateContainerConfigError")));
        return step.kind === "start" ? this.#start(id, step, signal) : undefined;
      }
      case "pre-stop":
      case "stop":
        return this.#stop(step, signal);
      case "stop-sandbox":
        return this.#endSandbox("StopPodSandbox", step.id, signal);
      case "remove":
        return this.#remove(step.run, signal);
      case "remove-sandbox":
        return this.#endSandbox("RemovePodSandbox", step.id, signal);
    }
  }

  async #startSandbox(attempt: number, signal: AbortSignal): Promise<void> {
    const { handle } = this;
    const { inputs } = this.resources;
    const { runtime, runtimeMonitor, host, settings } = this.parts;
    const { state } = runtimeMonitor;
    const trouble = state.kind === "up" && !handle.pod.spec.hostNetwork && state.networkTrouble;
    if (trouble) throw new StepError("NetworkNotReady", `network is not ready: ${trouble}`);
    if (attempt > 0)
      handle.recordEvent("Normal", "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
    if (wantsClusterDns(handle.pod) && settings.clusterDNS.length === 0) {
      handle.recordEvent("Warning", "MissingClusterDNS", 'clusterDNS is not set, so the "Default" DNS policy is used');
    }
    const runtimeHandler = await inputs.runtimeHandler(signal);
    const config = await this.#sandboxConfig(attempt, true, signal);
    await host.files.makeFolder(handle.layout.logs);
    signal.throwIfAborted();
    await runtime.call("RunPodSandbox", { config, runtimeHandler }, NEVER_CANCELLED, SANDBOX_TIMEOUT_MS);
  }

  async #sandboxConfig(attempt: number, isNew: boolean, signal: AbortSignal): Promise<SandboxConfig> {
    const { all, inputs } = this.resources;
    let config = await sandboxConfig(this.parts, this.handle, attempt, await inputs.resolver());
    for (const resource of all) config = (await resource.adjustSandbox?.(config, isNew, signal)) ?? config;
    return config;
  }

  async #endSandbox(method: "StopPodSandbox" | "RemovePodSandbox", id: string, signal: AbortSignal): Promise<void> {
    const { runtime, host } = this.parts;
    const call = (): Promise<unknown> => unlessGone(runtime.call(method, { id }, signal));
    await call().catch(async (error) => {
      signal.throwIfAborted();
      if (!(await removeDamagedCniFiles(host.files, id))) throw error;
      await call();
    });
  }

  async #create(step: Start, signal: AbortSignal): Promise<string> {
    const { handle } = this;
    const { all, inputs, files } = this.resources;
    const { pod } = handle;
    const { container, sandbox, attempt } = step;
    // Admission has seen every container but one that was added for debugging.
    const unsupported = roleOf(pod, container) === "ephemeral" && unsupportedFields(pod);
    if (unsupported) throw new Error(unsupported);
    const sandboxNow = await this.#sandboxConfig(sandbox.attempt, false, signal);
    const { image, services } = await this.#startInputsOf(container, sandboxNow, signal);
    let env = await environmentOf(
      pod,
      container,
      handle.downwardValues(),
      services,
      (it) => inputs.read(it, signal),
      (it) => all.find((each) => each.readFileKey)?.readFileKey?.(it),
    );
    const hostNames =
      all.find((each) => each.hostNames)?.hostNames ?? hostNamesOf(pod, this.parts.settings.clusterDomain);
    const grants: Partial<Grant>[] = [];
    for (const resource of all) {
      const request = { container, attempt, sandbox: sandboxNow, hostNames, env };
      const granted = (await resource.forContainer?.(request, signal)) ?? [];
      const added = granted.flatMap(({ envs = {} }) => Object.entries(envs));
      if (added.length > 0) env = new Map([...added, ...env]);
      grants.push(...granted);
    }
    const bare = await containerConfig(this.parts, handle, step, image, env, inheritedLimitsOf(all));
    let config = grants.reduceRight(withGrant, bare);
    for (const resource of all) config = (await resource.adjustContainer?.(config, container, signal)) ?? config;
    signal.throwIfAborted();
    const { id } = await this.parts.runtime
      .call("CreateContainer", { sandboxId: sandbox.id, config, sandboxConfig: sandboxNow }, NEVER_CANCELLED)
      .catch(failingAs("CreateContainerError"));
    this.#startInputs.delete(container.name);
    this.#created.add(id);
    noteGarbage(GARBAGE_PER_VARIABLE * env.size);
    handle.recordRoutineEvent("Created", `Created container: ${container.name}`, container.name);
    await files.linkLog({ id, name: container.name, attempt });
    return id;
  }

  async #startInputsOf(container: Container, sandbox: SandboxConfig, signal: AbortSignal): Promise<StartInputs> {
    const { clock } = this.parts;
    const held = this.#startInputs.get(container.name);
    if (held?.specImage === container.image && clock.monotonicMs() < held.untilMs) return held;
    const image = await this.resources.images.ensure(container, sandbox, signal);
    const services = { ...(await this.resources.inputs.services(signal)) };
    for (const resource of this.resources.all) Object.assign(services, await resource.serviceVariables?.());
    const fetched = { image, services, specImage: container.image, untilMs: clock.monotonicMs() + KEEP_INPUTS_MS };
    this.#startInputs.set(container.name, fetched);
    return fetched;
  }

  async #start(id: string, step: Start, signal: AbortSignal): Promise<void> {
    const { runtime, pleg } = this.parts;
    const { container } = step;
    const handler = container.lifecycle?.postStart;
    signal.throwIfAborted();
    if (this.#created.delete(id)) this.starts.answered.add(id);
    if (handler) this.inPostStart.add(id);
    try {
      await runtime.call("StartContainer", { id }, NEVER_CANCELLED).catch((error) => this.#failStart(id, step, error));
      this.handle.recordEvent("Normal", "Started", `Started container ${container.name}`, container.name);
      pleg.hurry();
      if (handler) await this.#postStart({ handler, container, runId: id }, signal);
    } finally {
      this.inPostStart.delete(id);
    }
  }

  async #failStart(id: string, step: Start, error: unknown): Promise<never> {
    const { container, attempt } = step;
    const message = startFailure(container, messageOf(error));
    if (hasGrpcStatus(error, GRPC.unavailable, GRPC.deadline)) this.starts.answered.delete(id);
    else if (!hasGrpcStatus(error, GRPC.notFound) && (await this.#isGone(id))) {
      // CRI-O deletes a container whose start fails. It must count as a run all the same.
      this.starts.noteDeleted(id, step, message);
      await this.resources.files.removeRun({ id, name: container.name, attempt });
    }
    throw new StepError("RunContainerError", message);
  }

  #isGone(id: string): Promise<boolean> {
    return this.parts.runtime.call("ContainerStatus", { id }, NEVER_CANCELLED).then(
      () => false,
      (error) => hasGrpcStatus(error, GRPC.notFound),
    );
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
      const remedy = "Make the hook end sooner, or delete the pod.";
      parts.problems.report(source, problem("pod-not-starting", message, remedy));
    });
    try {
      const call = { ...hook, timeoutMs: POST_START_TIMEOUT_MS, isHook: true };
      const result = await runHandler(parts, handle, call, signal);
      if (result.kind === "passed") return;
      handle.recordEvent("Warning", "FailedPostStartHook", `PostStartHook failed: ${result.message}`, name);
      this.kill(hook.runId, { message: "FailedPostStartHook" });
    } finally {
      stopTimer();
      parts.problems.report(source, undefined);
    }
  }

  async #stop(step: Stop, signal: AbortSignal): Promise<void> {
    const { runtime, clock } = this.parts;
    const { run, reason } = step;
    const graceSeconds = reason?.graceSeconds ?? run.graceSeconds ?? this.handle.pod.spec.terminationGracePeriodSeconds;
    const killAtMs = step.killAtMs ?? clock.monotonicMs() + 1000 * graceSeconds;
    if (reason) this.kill(run.id, reason);
    if (!step.force) await this.#preStop(step, killAtMs - clock.monotonicMs(), signal);
    if (step.kind === "pre-stop") return;
    const leftSeconds = Math.round((killAtMs - clock.monotonicMs()) / 1000);
    const timeoutSeconds = step.force ? 0 : Math.max(MIN_GRACE_SECONDS, leftSeconds);
    const timeoutMs = 1000 * timeoutSeconds + RUNTIME_TIMEOUT_MS;
    await unlessGone(runtime.call("StopContainer", { id: run.id, timeoutSeconds }, signal, timeoutMs));
  }

  async #preStop({ run, reason }: Stop, timeoutMs: number, signal: AbortSignal): Promise<void> {
    const { handle } = this;
    if (this.#preStopped.has(run.id)) return;
    this.#preStopped.add(run.id);
    if (reason) handle.recordEvent("Normal", "Killing", reason.message, run.name);
    else handle.recordRoutineEvent("Killing", `Stopping container ${run.name}`, run.name);
    const container = containerNamed(handle.pod, run.name);
    const handler = container?.lifecycle?.preStop;
    if (!handler || timeoutMs <= 0) return;
    const call = { handler, container, runId: run.id, timeoutMs, isHook: true };
    const result = await runHandler(this.parts, handle, call, signal);
    if (result.kind !== "passed")
      handle.recordEvent("Warning", "FailedPreStopHook", `PreStopHook failed: ${result.message}`, run.name);
  }

  /** Files go first: once the runtime has forgotten the run, nothing would lead to them. */
  async #remove(run: Run, signal: AbortSignal): Promise<void> {
    await this.resources.files.removeRun(run);
    if (!run.lost) await unlessGone(this.parts.runtime.call("RemoveContainer", { id: run.id }, signal));
    for (const runs of [this.#preStopped, this.#created, this.starts.answered]) runs.delete(run.id);
  }
}
