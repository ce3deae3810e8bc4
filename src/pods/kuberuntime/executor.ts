import { basename, dirname, join } from "node:path";
import type { Image, Mount, SandboxConfig } from "../../cri/messages.ts";
import { RUNTIME_TIMEOUT_MS } from "../../cri/runtime.ts";
import { messageOf } from "../../system/errors.ts";
import type { Inputs } from "../config/inputs.ts";
import { ensureImage } from "../images/puller.ts";
import { type PodState, StepError } from "../managed-pod.ts";
import type { Start, Step } from "../plan/planner.ts";
import { type Run, roleOf, type Sentence } from "../plan/sync-input.ts";
import { perform } from "../prober/handlers.ts";
import { environmentOf, startFailure } from "../spec/environment.ts";
import { hostsFile, wantsClusterDns } from "../spec/naming.ts";
import type { Container } from "../spec/pod.ts";
import { unsupportedFields } from "../spec/unsupported.ts";
import type { Volumes } from "../volumes/volume-manager.ts";
import { containerConfig, logName, readDeviceFile, sandboxConfig } from "./configs.ts";
import { unlessGone } from "./observer.ts";

/** A container always gets this long after SIGTERM, however long its preStop hook took. */
const MIN_GRACE_SECONDS = 2;
const SANDBOX_TIMEOUT_MS = 240_000;
const POST_START_TIMEOUT_MS = 3_600_000;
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

/** Carries out the planner's steps for one pod. */
export class Executor {
  /** The runs whose preStop hook has been called, which must happen once. */
  readonly #warned = new Set<string>();
  /** By container name, until the container is made. */
  readonly #supplies = new Map<string, Supplies>();
  #limited: { key: string; done: Promise<void> } | undefined;

  constructor(
    private readonly state: PodState,
    private readonly inputs: Inputs,
    private readonly volumes: Volumes,
    /** Aborts only when the agent stops. A call that makes something is seen through, so nothing is left half made. */
    private readonly stopping: AbortSignal,
  ) {}

  /** `signal` aborts when the step is no longer wanted. */
  async run(step: Step, signal: AbortSignal): Promise<void> {
    const { runtime } = this.state.context;
    switch (step.kind) {
      case "start-sandbox":
        return this.#startSandbox(step.attempt, signal);
      case "start":
        return this.#start(step, signal);
      case "stop":
        return this.#stop(step.run, step.sentence, signal);
      case "stop-sandbox":
        await unlessGone(runtime.call("StopPodSandbox", step, signal));
        return void this.state.released.add(step.id);
      case "remove":
        return this.#remove(step.run, signal);
      case "remove-sandbox":
        await unlessGone(runtime.call("RemovePodSandbox", step, signal));
        return void this.state.released.delete(step.id);
    }
  }

  /** Sets the limits of the cgroups around a sandbox, once for each version of the spec. It never fails. */
  limit(sandboxId: string): Promise<void> {
    const { pod, context } = this.state;
    const key = `${sandboxId} ${pod.metadata.generation}`;
    if (this.#limited?.key !== key) this.#limited = { key, done: context.allotment.enforce(pod) };
    return this.#limited.done;
  }

  /** Removes a stopped pod's containers, sandboxes and logs. */
  async purge(signal: AbortSignal): Promise<void> {
    const { observed, context, layout } = this.state;
    for (const run of observed.runs) await this.#remove(run, signal);
    for (const { id } of observed.sandboxes) await unlessGone(context.runtime.call("RemovePodSandbox", { id }, signal));
    await context.host.remove(layout.logs);
  }

  async #startSandbox(attempt: number, signal: AbortSignal): Promise<void> {
    const { state } = this;
    const { runtime, monitor, host, settings } = state.context;
    const trouble = monitor.state.kind === "up" && !state.pod.spec.hostNetwork && monitor.state.networkTrouble;
    if (trouble) throw new StepError("NetworkNotReady", `network is not ready: ${trouble}`);
    if (attempt > 0) state.tell("Normal", "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
    if (wantsClusterDns(state.pod) && settings.clusterDNS.length === 0) {
      state.tell("Warning", "MissingClusterDNS", 'clusterDNS is not set, so the "Default" DNS policy is used');
    }
    try {
      const runtimeHandler = await this.inputs.runtimeHandler(signal);
      const config = await sandboxConfig(state, attempt);
      await host.makeFolder(state.layout.logs);
      await runtime.call("RunPodSandbox", { config, runtimeHandler }, this.stopping, SANDBOX_TIMEOUT_MS);
    } catch (error) {
      failingAs("FailedCreatePodSandBox")(error);
    }
  }

  async #start(step: Start, signal: AbortSignal): Promise<void> {
    const { state } = this;
    const { runtime, monitor } = state.context;
    const { container } = step;
    await this.limit(step.sandbox.id);
    const id = step.createdId ?? (await this.#create(step, signal).catch(failingAs("CreateContainerConfigError")));
    const handler = container.lifecycle?.postStart;
    signal.throwIfAborted();
    if (handler) state.hooking.add(id);
    try {
      await runtime.call("StartContainer", { id }, this.stopping).catch((error) => {
        throw new StepError("RunContainerError", startFailure(container, messageOf(error)));
      });
      state.tell("Normal", "Started", `Started container ${container.name}`, container.name);
      monitor.hurry();
      if (!handler) return;
      const result = await perform(
        state,
        { handler, container, runId: id, timeoutMs: POST_START_TIMEOUT_MS, isHook: true },
        signal,
      );
      if (result.kind === "passed") return;
      state.tell("Warning", "FailedPostStartHook", `PostStartHook failed: ${result.message}`, container.name);
      state.condemned.set(id, { message: "FailedPostStartHook" });
    } finally {
      state.hooking.delete(id);
    }
  }

  async #create(step: Start, signal: AbortSignal): Promise<string> {
    const { state, inputs } = this;
    const { pod, layout, context } = state;
    const { container, sandbox, attempt } = step;
    // Admission has seen every container but one that was added for debugging.
    const unsupported = roleOf(pod, container) === "ephemeral" && unsupportedFields(pod);
    if (unsupported) throw new Error(unsupported);
    const sandboxNow = await sandboxConfig(state, sandbox.attempt);
    const { image, services } = await this.#suppliesFor(container, sandboxNow, signal);
    const env = await environmentOf(pod, container, state.surroundings(), services, (it) => inputs.read(it, signal));
    const config = await containerConfig(state, step, image, env);
    const mounts = await this.volumes.mountsOf(container, env);
    mounts.push(...(await this.#ownMounts(step, mounts)));
    await context.host.makeFolder(join(layout.logs, container.name));
    signal.throwIfAborted();
    const request = { sandboxId: sandbox.id, config: { ...config, mounts }, sandboxConfig: sandboxNow };
    const { id } = await context.runtime
      .call("CreateContainer", request, this.stopping)
      .catch(failingAs("CreateContainerError"));
    this.#supplies.delete(container.name);
    state.tell("Normal", "Created", `Created container: ${container.name}`, container.name);
    // Only log collectors use the link, and the container is not held back for them.
    const log = join(layout.logs, logName(container.name, attempt));
    await context.host.link(log, layout.logLink(container.name, id)).catch(() => {});
    return id;
  }

  async #suppliesFor(container: Container, sandbox: SandboxConfig, signal: AbortSignal): Promise<Supplies> {
    const { state, inputs } = this;
    const { clock } = state.context.system;
    const held = this.#supplies.get(container.name);
    if (held?.specImage === container.image && clock.monotonicMs() < held.untilMs) return held;
    const image = await ensureImage(state, inputs, container, sandbox, signal);
    const services = await inputs.services(signal);
    const supplies = { image, services, specImage: container.image, untilMs: clock.monotonicMs() + SUPPLIES_KEEP_MS };
    this.#supplies.set(container.name, supplies);
    return supplies;
  }

  /** The hosts file, unless the pod mounts its own, and the file for a termination message. */
  async #ownMounts({ container, attempt }: Start, given: Mount[]): Promise<Mount[]> {
    const { state } = this;
    const { pod, layout, context } = state;
    const mounts: Mount[] = [];
    if (!given.some(({ containerPath }) => containerPath === "/etc/hosts")) {
      const device = pod.spec.hostNetwork ? await readDeviceFile(state, "/etc/hosts") : "";
      const text = hostsFile(pod, context.settings.clusterDomain, state.surroundings().podIps, device);
      // Containers that are running share the file, and may be reading it or have added to it.
      const shared = state.observed.runs.some((run) => run.state === "running");
      if (!shared || !(await context.host.sizeOf(layout.hostsFile)))
        await context.host.writeFile(layout.hostsFile, text, 0o644);
      mounts.push({ containerPath: "/etc/hosts", hostPath: layout.hostsFile, seLinuxRelabel: true });
    }
    if (container.terminationMessagePath) {
      const hostPath = layout.terminationFile(container.name, attempt);
      await context.host.writeFile(hostPath, "", 0o666);
      mounts.push({ containerPath: container.terminationMessagePath, hostPath, seLinuxRelabel: true });
    }
    return mounts;
  }

  async #stop(run: Run, sentence: Sentence | undefined, signal: AbortSignal): Promise<void> {
    const { state } = this;
    const { runtime, system } = state.context;
    const graceSeconds = sentence?.graceSeconds ?? run.graceSeconds ?? state.pod.spec.terminationGracePeriodSeconds;
    const killAtMs = state.killAtMs ?? system.clock.monotonicMs() + 1000 * graceSeconds;
    const leftMs = (): number => killAtMs - system.clock.monotonicMs();
    const container = state.containerNamed(run.name);
    const handler = container?.lifecycle?.preStop;
    if (sentence) state.condemned.set(run.id, sentence);
    if (!this.#warned.has(run.id)) {
      this.#warned.add(run.id);
      state.tell("Normal", "Killing", sentence?.message ?? `Stopping container ${run.name}`, run.name);
      if (handler && leftMs() > 0) {
        const result = await perform(
          state,
          { handler, container, runId: run.id, timeoutMs: leftMs(), isHook: true },
          signal,
        );
        if (result.kind !== "passed")
          state.tell("Warning", "FailedPreStopHook", `PreStopHook failed: ${result.message}`, run.name);
      }
    }
    const timeoutSeconds = Math.max(MIN_GRACE_SECONDS, Math.round(leftMs() / 1000));
    const timeoutMs = 1000 * timeoutSeconds + RUNTIME_TIMEOUT_MS;
    await unlessGone(runtime.call("StopContainer", { id: run.id, timeoutSeconds }, signal, timeoutMs));
  }

  /** Files go first: once the runtime has forgotten the run, nothing would lead to them. */
  async #remove(run: Run, signal: AbortSignal): Promise<void> {
    const { context, layout } = this.state;
    const { host, runtime } = context;
    const log = join(layout.logs, logName(run.name, run.attempt));
    const logs = (await host.list(dirname(log))).filter((name) => name.startsWith(basename(log)));
    const others = [layout.logLink(run.name, run.id), layout.terminationFile(run.name, run.attempt)];
    for (const path of [...logs.map((name) => join(dirname(log), name)), ...others]) await host.remove(path);
    if (!run.lost) await unlessGone(runtime.call("RemoveContainer", { id: run.id }, signal));
    this.#warned.delete(run.id);
  }
}
