/** A model of containerd's CRI service. It outlives the agent, and goes on with a call whose caller has died. */

import { METHODS, type Method, type Runtime } from "../../../src/cri/runtime.ts";
import { GRPC, GrpcError } from "../../../src/grpc/protocol.ts";
import { Topic } from "../../../src/system/async.ts";
import type { Clock } from "../../../src/system/clock.ts";
import type { Json } from "../../support/api.ts";
import type { Time } from "../world/time.ts";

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
  /** `["exit", CODE, AFTER_MS]` ends by itself. Anything else runs until it is stopped. */
  command: string[];
  startedAt: number;
  finishedAt: number;
  exitCode: number;
}

const SLOW_MS: Partial<Record<Method, number>> = {
  RunPodSandbox: 300,
  StartContainer: 150,
  StopContainer: 200,
  PullImage: 2000,
};

export class ModelRuntime {
  readonly sandboxes = new Map<string, ModelSandbox>();
  readonly containers = new Map<string, ModelContainer>();
  readonly started = new Topic<ModelContainer>();
  /** Published with a pod's UID when the agent stops something of it that was running. */
  readonly stopped = new Topic<string>();
  /** By pod name. */
  readonly memoryBytes = new Map<string, number>();
  /** The size of each container's own files, by container name. */
  readonly layerBytes = new Map<string, number>();
  /** The images that have been asked for, in order. */
  readonly pulls: string[] = [];
  /** Gives the error with which a call is to fail, if it is to. */
  fault: (method: Method, request: Json) => string | false = () => false;
  calls = 0;
  podCidr = "";
  up = true;
  #ids = 0;
  #boots = 0;

  constructor(
    private readonly time: Time,
    /** The device's date. */
    private readonly wallMs: () => number,
  ) {}

  running(uid?: string): ModelContainer[] {
    return [...this.containers.values()].filter((it) => it.state === "running" && (!uid || it.uid === uid));
  }

  exit(container: ModelContainer, exitCode: number): void {
    if (container.state === "running")
      Object.assign(container, { state: "exited", exitCode, finishedAt: this.wallMs() * 1e6 });
  }

  cutPower(): void {
    this.#boots++;
    for (const container of this.running()) this.exit(container, 255);
    for (const sandbox of this.sandboxes.values()) sandbox.state = "notready";
  }

  /** Replies go through the real schema, and reach the agent on its own clock, so a dead agent hears none. */
  client(clock: Clock): Runtime {
    const call = (method: Method, request: Json, signal: AbortSignal): Promise<Json> =>
      new Promise((resolve, reject) => {
        signal.throwIfAborted();
        const [input, output]: Json = METHODS[method];
        const boot = this.#boots;
        this.calls++;
        this.time.after(SLOW_MS[method] ?? 2, () => {
          try {
            if (!this.up || boot !== this.#boots) throw new GrpcError(GRPC.unavailable, "connection refused");
            const reply = output.decode(output.encode(this.#serve(method, input.decode(input.encode(request))) ?? {}));
            clock.after(0, () => (signal.aborted ? reject(signal.reason) : resolve(reply)));
          } catch (error) {
            clock.after(0, () => reject(error));
          }
        });
      });
    return { call };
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
  }

  #serve(method: Method, request: Json): Json {
    const { sandboxes, containers } = this;
    const selected = <T extends { labels: Json }>(things: Map<string, T>): T[] =>
      [...things.values()].filter(({ labels }) =>
        Object.entries(request.filter.labels).every(([key, value]) => labels[key] === value),
      );
    const reserve = (taken: boolean): string => {
      if (taken) throw new GrpcError(GRPC.unknown, "the name is reserved");
      return `id${++this.#ids}`;
    };
    const { id, config } = request;
    if (method === "PullImage") this.pulls.push(request.image.image);
    const fault = this.fault(method, request);
    if (fault) throw new GrpcError(GRPC.unknown, fault);
    switch (method) {
      case "Version":
        return { runtimeName: "model", runtimeVersion: "1" };
      case "Status":
        return { status: { conditions: ["RuntimeReady", "NetworkReady"].map((type) => ({ type, status: true })) } };
      case "UpdateRuntimeConfig":
        this.podCidr = config.podCidr;
        return {};
      case "ImageStatus":
        return { image: { id: request.image.image } };
      case "PullImage":
        return { imageRef: request.image.image };
      case "ListImages":
      case "ImageFsInfo":
        return {};
      case "ListPodSandbox":
        return { sandboxes: selected(sandboxes) };
      case "ListContainers":
        return { containers: selected(containers) };
      case "PodSandboxStatus":
        return { status: { network: { ip: `10.88.0.${Number(id.slice(2)) % 250}` } } };
      case "ContainerStatus":
        return { status: this.#found(containers, id) };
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
        sandboxes.set(made, { ...config, id: made, state: "ready" });
        return { id: made };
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
      case "StartContainer": {
        const container = this.#found(containers, id);
        if (container.state !== "created" || sandboxes.get(container.sandboxId)?.state !== "ready") {
          throw new GrpcError(GRPC.unknown, "it cannot be started");
        }
        Object.assign(container, { state: "running", startedAt: Math.max(1, this.wallMs()) * 1e6 });
        const [verb, code, afterMs] = container.command;
        if (verb === "exit") this.time.after(Number(afterMs), () => this.exit(container, Number(code)));
        return this.started.publish(container);
      }
      case "StopContainer":
        return this.#stop(this.#found(containers, id));
      case "RemoveContainer":
        this.#stop(this.#found(containers, id));
        return void containers.delete(id);
      case "StopPodSandbox":
        return this.#stopSandbox(id);
      case "RemovePodSandbox":
        this.#stopSandbox(id);
        for (const container of containers.values()) if (container.sandboxId === id) containers.delete(container.id);
        return void sandboxes.delete(id);
      default:
        throw new GrpcError(GRPC.unimplemented, `${method} is not modelled`);
    }
  }
}
