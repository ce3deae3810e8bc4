/**
 * A model of containerd's CRI service. It outlives the agent. As in containerd, making a sandbox and starting a container
 * take several steps, and are given up at the next one once the caller has gone. Other calls go through.
 */

import { METHODS, type Method, RUNTIME_TIMEOUT_MS, type Runtime } from "../../../src/cri/runtime.ts";
import { GRPC, GrpcError } from "../../../src/grpc/protocol.ts";
import { onAbort, Topic } from "../../../src/system/async.ts";
import type { Clock } from "../../../src/system/clock.ts";
import type { Json } from "../../support/api.ts";
import { Dice, type Time } from "../world/time.ts";

export interface ModelSandbox {
  id: string;
  state: "ready" | "notready";
  metadata: Json;
  labels: Json;
  annotations: Json;
}

export interface ModelContainer {
  id: string;
  sandboxId: string;
  /** Its pod's. */
  uid: string;
  state: "created" | "running" | "exited";
  metadata: Json;
  labels: Json;
  annotations: Json;
  /** `["exit", CODE, AFTER_MS]` ends by itself, `["missing"]` cannot start, and `["deaf"]` ignores SIGTERM.
   * Anything else runs until it is stopped. */
  command: string[];
  startedAt: number;
  finishedAt: number;
  exitCode: number;
  reason?: string;
  message?: string;
  /** A call to start it is under way. */
  starting?: boolean;
}

/** Waits, and says whether the caller is still there. Throws if the runtime has lost power meanwhile. */
type Pause = (ms: number) => Promise<boolean>;

const SLOW_MS: Partial<Record<Method, number>> = { CreateContainer: 30, StopContainer: 200, PullImage: 2000 };
const CUT_SHORT = ["context canceled", "context canceled", "signal: killed", "ttrpc: closed"];

export class ModelRuntime {
  readonly sandboxes = new Map<string, ModelSandbox>();
  readonly containers = new Map<string, ModelContainer>();
  /** Published when a container's program begins, which is a moment before the runtime records that. */
  readonly started = new Topic<ModelContainer>();
  /** Published as each call arrives. */
  readonly called = new Topic<Method>();
  /** The ids of the sandboxes and containers that it stops, but refuses to clean up. */
  readonly stuck = new Set<string>();
  /** The UIDs of the pods of which nobody could tell whether a program ran. */
  readonly doubtful = new Set<string>();
  /** The UIDs of the pods that have a cgroup. The runtime makes them, and leaves their removal to the agent. */
  readonly cgroups = new Set<string>();
  /** Published with a pod's UID when the agent stops something of it that was running. */
  readonly stopped = new Topic<string>();
  /** By pod name. */
  readonly memoryBytes = new Map<string, number>();
  /** The size of each container's own files, by container name. */
  readonly layerBytes = new Map<string, number>();
  /** Each as "CONTAINER COMMAND". */
  readonly execs: string[] = [];
  /** The images that have been asked for, in order. */
  readonly pulls: string[] = [];
  /** Any other image is on the device. */
  readonly absentImages = new Set<string>();
  /** Gives the error with which a call is to fail, if it is to. */
  fault: (method: Method, request: Json) => string | false = () => false;
  /** The same, for a call that has had its effect. */
  lateFault: (method: Method, request: Json) => string | false = () => false;
  /** How long a call takes before it has any effect. */
  readonly slowMs = { ...SLOW_MS };
  /** Without this, it has no stream of exits. */
  tellsOfExits = true;
  /** As CRI-O does. */
  deletesFailedStarts = false;
  lastId = 0;
  calls = 0;
  podCidr = "";
  networkPlugin: Json = { type: "bridge", ipam: { type: "host-local" } };
  readonly #exited = new Topic<string>();
  readonly #wentDown = new Topic();
  #up = true;
  #boots = 0;

  constructor(
    private readonly time: Time,
    /** The device's date. */
    private readonly wallMs: () => number,
    private readonly dice = new Dice("runtime"),
  ) {}

  get up(): boolean {
    return this.#up;
  }

  set up(up: boolean) {
    this.#up = up;
    if (!up) this.#wentDown.publish();
  }

  running(uid?: string): ModelContainer[] {
    return [...this.containers.values()].filter((it) => it.state === "running" && (!uid || it.uid === uid));
  }

  exit(container: ModelContainer, exitCode: number): void {
    if (container.state !== "running") return;
    Object.assign(container, { state: "exited", exitCode, finishedAt: this.wallMs() * 1e6 });
    this.#exited.publish(container.id);
  }

  cutPower(): void {
    this.#boots++;
    this.cgroups.clear();
    for (const container of this.containers.values()) {
      this.doubtful.add(container.uid);
      container.starting = false;
      this.exit(container, 255);
    }
    for (const sandbox of this.sandboxes.values()) sandbox.state = "notready";
  }

  /** Replies go through the real schema, and reach the agent on its own clock, so a dead agent hears none. */
  client(clock: Clock, killed: AbortSignal): Runtime {
    const unavailable = (): Error => new GrpcError(GRPC.unavailable, "connection refused");
    const call = (method: Method, request: Json, signal: AbortSignal, timeoutMs?: number): Promise<Json> =>
      new Promise((resolve, reject) => {
        signal.throwIfAborted();
        if (killed.aborted) return;
        const [input, output]: Json = METHODS[method];
        const boot = this.#boots;
        const pause: Pause = async (ms) => {
          await new Promise<void>((done) => this.time.after(ms, done));
          if (boot !== this.#boots) throw unavailable();
          return !signal.aborted && !killed.aborted;
        };
        const serve = async (): Promise<Json> => {
          await pause(this.slowMs[method] ?? 2);
          if (!this.up) throw unavailable();
          const decoded = input.decode(input.encode(request));
          const reply = output.decode(output.encode((await this.#serve(method, decoded, pause)) ?? {}));
          const fault = this.lateFault(method, decoded);
          if (fault) throw new GrpcError(GRPC.unavailable, fault);
          return reply;
        };
        this.calls++;
        if (method === "PullImage" && timeoutMs !== 0)
          clock.after(timeoutMs ?? RUNTIME_TIMEOUT_MS, () => reject(new GrpcError(GRPC.deadline, "no answer")));
        // It may last a whole grace period, and the real client does not wait that out.
        if (method === "StopContainer") onAbort(signal, () => clock.after(0, () => reject(signal.reason)));
        serve().then(
          (reply) => clock.after(0, () => (signal.aborted ? reject(signal.reason) : resolve(reply))),
          (error) => clock.after(0, () => reject(error)),
        );
        this.called.publish(method);
      });
    const watchExits: Runtime["watchExits"] = (_, onExit, signal) =>
      new Promise((_, reject) => {
        if (!this.tellsOfExits) throw new GrpcError(GRPC.unimplemented, "no such stream");
        if (!this.up) throw unavailable();
        const end = (error: unknown): void => {
          for (const cancel of subscriptions) cancel();
          clock.after(0, () => reject(error));
        };
        const subscriptions = [
          this.#exited.subscribe((id) => clock.after(0, () => onExit(id))),
          this.#wentDown.subscribe(() => end(unavailable())),
        ];
        subscriptions.push(onAbort(signal, () => end(signal.reason)));
      });
    return { call, watchExits, finishStarts: () => undefined, drain: async () => {} };
  }

  #found<T>(things: Map<string, T>, id: string): T {
    const thing = things.get(id);
    if (!thing) throw new GrpcError(GRPC.notFound, `${id} not found`);
    return thing;
  }

  #stop(container: ModelContainer): void {
    if (container.state === "running") this.stopped.publish(container.uid);
    this.exit(container, 0);
  }

  #stopSandbox(id: string): void {
    const sandbox = this.#found(this.sandboxes, id);
    if (sandbox.state === "ready") this.stopped.publish(sandbox.metadata.uid);
    sandbox.state = "notready";
    for (const container of this.containers.values()) if (container.sandboxId === id) this.#stop(container);
    if (this.stuck.has(id)) throw new GrpcError(GRPC.unknown, `failed to destroy network for sandbox "${id}"`);
  }

  #remove(container: ModelContainer): void {
    if (container.starting) throw new GrpcError(GRPC.unknown, "container is in starting state, can't be removed");
    this.#stop(container);
    if (this.stuck.has(container.id)) throw new GrpcError(GRPC.unknown, `cannot delete the task of "${container.id}"`);
    this.containers.delete(container.id);
  }

  async #runSandbox(sandbox: ModelSandbox, pause: Pause): Promise<Json> {
    this.sandboxes.set(sandbox.id, sandbox);
    this.cgroups.add(sandbox.metadata.uid);
    if (await pause(300)) return Object.assign(sandbox, { state: "ready" });
    if (this.dice.chance(0.5)) this.sandboxes.delete(sandbox.id);
    throw new GrpcError(GRPC.unknown, "context canceled");
  }

  async #start(container: ModelContainer, pause: Pause): Promise<void> {
    const { dice } = this;
    if (container.state !== "created" || container.starting) throw new GrpcError(GRPC.unknown, "it cannot be started");
    const fail = (message: string): never => {
      const finishedAt = this.wallMs() * 1e6;
      Object.assign(container, { state: "exited", exitCode: 128, reason: "StartError", message, finishedAt });
      container.starting = false;
      if (this.deletesFailedStarts) this.containers.delete(container.id);
      throw new GrpcError(GRPC.unknown, message);
    };
    container.starting = true;
    const [verb, code, afterMs] = container.command;
    if (!(await pause(100))) {
      // The half-made task may be left behind, and then the container cannot be removed.
      if (dice.chance(0.3)) this.stuck.add(container.id);
      fail(`failed to create containerd task: ${dice.pick(CUT_SHORT)}`);
    }
    if (this.sandboxes.get(container.sandboxId)?.state !== "ready") fail("its sandbox is not running");
    if (verb === "missing") fail("failed to create containerd task: executable file not found");
    const runs = await pause(25);
    if (runs) this.started.publish(container);
    if (!runs || !(await pause(25))) {
      this.doubtful.add(container.uid);
      fail(`failed to start containerd task "${container.id}": ${dice.pick(CUT_SHORT)}`);
    }
    Object.assign(container, { state: "running", starting: false, startedAt: Math.max(1, this.wallMs()) * 1e6 });
    if (verb === "exit") this.time.after(Number(afterMs), () => this.exit(container, Number(code)));
  }

  #serve(method: Method, request: Json, pause: Pause): Json {
    const { sandboxes, containers } = this;
    const selected = <T extends { labels: Json }>(things: Map<string, T>): T[] =>
      [...things.values()].filter(({ labels }) =>
        Object.entries(request.filter.labels).every(([key, value]) => labels[key] === value),
      );
    const reserve = (taken: boolean): string => {
      if (taken) throw new GrpcError(GRPC.unknown, "the name is reserved");
      return `id${++this.lastId}`;
    };
    const { id, config } = request;
    if (method === "PullImage") this.pulls.push(request.image.image);
    const fault = this.fault(method, request);
    if (fault) throw new GrpcError(GRPC.unknown, fault);
    switch (method) {
      case "Version":
        return { runtimeName: "model", runtimeVersion: "1" };
      case "Status":
        return {
          status: { conditions: ["RuntimeReady", "NetworkReady"].map((type) => ({ type, status: true })) },
          info: {
            cniconfig: JSON.stringify({ Networks: [{ Config: { Plugins: [{ Network: this.networkPlugin }] } }] }),
          },
        };
      case "UpdateRuntimeConfig":
        this.podCidr = config.podCidr;
        return {};
      case "ImageStatus":
        return this.absentImages.has(request.image.image) ? {} : { image: { id: request.image.image } };
      case "PullImage":
        this.absentImages.delete(request.image.image);
        return { imageRef: request.image.image };
      case "ListImages":
      case "ImageFsInfo":
        return {};
      case "ListPodSandbox":
        return { sandboxes: selected(sandboxes) };
      case "ListContainers":
        return { containers: selected(containers) };
      case "PodSandboxStatus":
        return {
          status: { network: { ip: `10.88.0.${Number(id.slice(2)) % 250}` } },
          // As in containerd 2, only this names the sandbox's image.
          info: request.verbose ? { info: '{"image":"registry.example/pause:3"}' } : {},
        };
      case "ContainerStatus":
        return { status: this.#found(containers, id) };
      case "ReopenContainerLog":
        return {};
      case "UpdateContainerResources": {
        const container = this.#found(containers, id);
        container.linux = { ...container.linux, resources: request.resources };
        return {};
      }
      case "ListContainerStats": {
        const bytes = ({ labels }: ModelContainer): number =>
          this.memoryBytes.get(labels["io.kubernetes.pod.name"]) ?? 0;
        return {
          stats: this.running().map((it) => ({
            attributes: it,
            memory: { workingSetBytes: bytes(it) },
            writableLayer: { usedBytes: this.layerBytes.get(it.metadata.name) },
          })),
        };
      }
      case "RunPodSandbox": {
        const made = reserve([...sandboxes.values()].some(({ metadata }) => Bun.deepEquals(metadata, config.metadata)));
        return this.#runSandbox({ ...config, id: made, state: "notready" }, pause);
      }
      case "CreateContainer": {
        const { uid } = this.#found(sandboxes, request.sandboxId).metadata;
        const made = reserve(
          [...containers.values()].some((it) => it.uid === uid && Bun.deepEquals(it.metadata, config.metadata)),
        );
        containers.set(made, {
          ...config,
          id: made,
          uid,
          sandboxId: request.sandboxId,
          state: "created",
          startedAt: 0,
          finishedAt: 0,
          exitCode: 0,
        });
        return { id: made };
      }
      case "StartContainer":
        return this.#start(this.#found(containers, id), pause);
      case "ExecSync":
        this.execs.push(`${this.#found(containers, id).metadata.name} ${request.command}`);
        return {};
      case "StopContainer":
        if (this.#found(containers, id).command[0] === "deaf" || request.timeoutSeconds === 0) {
          return pause(1000 * request.timeoutSeconds).then(
            (waits) => waits && this.exit(this.#found(containers, id), 137),
          );
        }
        return this.#stop(this.#found(containers, id));
      case "RemoveContainer":
        return this.#remove(this.#found(containers, id));
      case "StopPodSandbox":
        return this.#stopSandbox(id);
      case "RemovePodSandbox":
        this.#stopSandbox(id);
        for (const container of containers.values()) if (container.sandboxId === id) this.#remove(container);
        return void sandboxes.delete(id);
      default:
        throw new GrpcError(GRPC.unimplemented, `${method} is not modelled`);
    }
  }
}
