import { GrpcChannel } from "../grpc/client.ts";
import { GRPC, GrpcError, hasGrpcStatus } from "../grpc/protocol.ts";
import { ProblemError } from "../problems/problem.ts";
import { settlesWithin } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { messageOf } from "../system/errors.ts";
import { holdOpen } from "../system/subprocess.ts";
import type { Message } from "./codec.ts";
import { EXIT_SOURCES, type ExitSource } from "./exits.ts";
import {
  IMAGE_METHODS,
  METHODS,
  type Method,
  type ReplyOf,
  type RequestOf,
  RUNTIME_TIMEOUT_MS,
  type Runtime,
} from "./runtime.ts";

/** A runtime whose caller goes in the middle of one of these kills what it was making, or leaks a shim. */
const SEEN_THROUGH: Method[] = ["RunPodSandbox", "CreateContainer", "StartContainer"];

/** The runtime behind a unix socket. Nothing is dialled until the first call. */
export class RuntimeClient implements Runtime {
  readonly #channel: GrpcChannel;
  /** It may outlive the agent, which a pull or a stream must not. */
  readonly #startChannel: GrpcChannel;
  /** Each with the time at which it began. */
  readonly #starts = new Map<Promise<unknown>, number>();
  #isFinishing = false;

  constructor(
    socketPath: string,
    private readonly clock: Clock,
  ) {
    this.#channel = new GrpcChannel({ path: socketPath }, clock);
    this.#startChannel = new GrpcChannel({ path: socketPath }, clock);
  }

  async call<M extends Method>(
    method: M,
    request: RequestOf<M>,
    signal: AbortSignal,
    timeoutMs: number = RUNTIME_TIMEOUT_MS,
  ): Promise<ReplyOf<M>> {
    const [input, output]: readonly [Message<unknown, unknown>, Message<unknown, unknown>] = METHODS[method];
    const path = `/runtime.v1.${method in IMAGE_METHODS ? "Image" : "Runtime"}Service/${method}`;
    const isStart = SEEN_THROUGH.includes(method);
    // It is left to the next agent. An error would count against the pod.
    if (isStart && this.#isFinishing) return new Promise(() => {});
    const send = (channel: GrpcChannel): Promise<Buffer> =>
      channel.call(path, input.encode(request), timeoutMs, signal);
    const calling = isStart ? this.#seeThrough(send, timeoutMs) : send(this.#channel);
    if (isStart) this.#starts.set(calling, this.clock.monotonicMs());
    const reply = await calling.finally(() => this.#starts.delete(calling));
    try {
      return output.decode(reply) as ReplyOf<M>;
    } catch (error) {
      throw new GrpcError(GRPC.internal, `cannot read the reply to ${method}: ${messageOf(error)}`);
    }
  }

  /** The runtime cancels a call when its connection closes, so that is held open even if the agent is killed. */
  async #seeThrough(send: (channel: GrpcChannel) => Promise<Buffer>, timeoutMs: number): Promise<Buffer> {
    const fd = await this.#startChannel.descriptor();
    const release = fd === undefined ? undefined : holdOpen(fd, timeoutMs);
    return send(this.#startChannel).finally(release);
  }

  watchExits(source: ExitSource, onExit: (id: string) => void, signal: AbortSignal): Promise<void> {
    const { path, request, exitedId } = EXIT_SOURCES[source];
    const onMessage = (message: Buffer): void => {
      const id = exitedId(message);
      if (id) onExit(id);
    };
    return this.#channel.stream(path, request, onMessage, signal);
  }

  finishStarts(patienceMs: number): Promise<unknown> | undefined {
    const { clock } = this;
    this.#isFinishing = true;
    const waits = [...this.#starts].map(([calling, beganMs]) =>
      settlesWithin(clock, Math.max(0, Math.ceil(beganMs + patienceMs - clock.monotonicMs())), calling),
    );
    return waits.length > 0 ? Promise.all(waits) : undefined;
  }

  /** Closes once no sandbox or container is being made or started. */
  async drain(): Promise<void> {
    await Promise.allSettled(this.#starts.keys());
    this.close();
  }

  close(): void {
    this.#channel.close();
    this.#startChannel.close();
  }
}

/** Why the runtime says that one of its conditions does not hold, if it does not. */
export function unmetCondition(reply: ReplyOf<"Status">, type: "RuntimeReady" | "NetworkReady"): string | undefined {
  const condition = reply.status.conditions.find((each) => each.type === type);
  if (!condition) return `${type} is not reported`;
  return condition.status ? undefined : `${type}=false reason:${condition.reason} message:${condition.message}`;
}

export function runtimeUnreachable(socketPath: string, error: unknown): ProblemError {
  const remedy = hasGrpcStatus(error, GRPC.unimplemented)
    ? 'Use a runtime that serves CRI v1. For containerd, take "cri" out of disabled_plugins in its config.toml.'
    : undefined;
  const message = `cannot use the container runtime at ${socketPath}: ${messageOf(error)}`;
  return new ProblemError("runtime-unreachable", message, remedy);
}

export function noPodNetwork(why: string, remedy?: string): ProblemError {
  return new ProblemError("pod-network-not-ready", `the runtime has no pod network: ${why}`, remedy);
}

const CHECK_TIMEOUT_MS = 5000;

/** The runtime's name and version, like `containerd://1.6.20`. Throws unless it and its pod network are ready. */
export async function checkRuntime(
  socketPath: string,
  clock: Clock,
  signal: AbortSignal,
  needsNetwork = true,
): Promise<string> {
  const client = new RuntimeClient(socketPath, clock);
  try {
    const { runtimeName, runtimeVersion } = await client.call("Version", {}, signal, CHECK_TIMEOUT_MS);
    const status = await client.call("Status", {}, signal, CHECK_TIMEOUT_MS);
    const unmet = unmetCondition(status, "RuntimeReady");
    if (unmet) throw new Error(`it is not ready: ${unmet}`);
    const noNetwork = unmetCondition(status, "NetworkReady");
    if (noNetwork && needsNetwork) throw noPodNetwork(noNetwork);
    return `${runtimeName}://${runtimeVersion}`;
  } catch (error) {
    signal.throwIfAborted();
    throw error instanceof ProblemError ? error : runtimeUnreachable(socketPath, error);
  } finally {
    client.close();
  }
}

/**
 * Whether a failed start provably never reached the container's program. CRI has no code for that, but containerd
 * names the step that failed, and these two come before the one that runs the program. Any other failure may have.
 */
export function failedBeforeProgram({ startedAt, reason, message }: ReplyOf<"ContainerStatus">["status"]): boolean {
  return startedAt === 0 && reason === "StartError" && /^failed to (create|wait for) containerd task/.test(message);
}
