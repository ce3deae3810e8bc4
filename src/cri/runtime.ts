/** The calls of CRI v1 that limpet makes, and the interface through which it makes them. */
import * as pb from "./codec.ts";
import type { ExitSource } from "./exits.ts";
import * as cri from "./messages.ts";

const { bool, boxed, bytes, enumeration, int32, int64, message, optional, repeated, string, stringMap } = pb;

const Nothing = message({});
const Id = message({ id: [1, string] });
const Url = message({ url: [1, string] });
const ByImage = message({ image: [1, cri.ImageSpec] });
const StatsRequest = message({ filter: [1, message({ id: [1, string] })] });

// biome-ignore format: a request and its reply a line
export const IMAGE_METHODS = {
  ListImages: [Nothing, message({ images: [1, repeated(cri.Image)] })],
  ImageStatus: [ByImage, message({ image: [1, optional(cri.Image)] })],
  PullImage: [
    message({ image: [1, cri.ImageSpec], auth: [2, cri.Auth], sandboxConfig: [3, cri.SandboxConfig] }),
    message({ imageRef: [1, string] }),
  ],
  RemoveImage: [ByImage, Nothing],
  ImageFsInfo: [Nothing, message({ filesystems: [1, repeated(cri.Filesystem)] })],
} as const;

// biome-ignore format: a request and its reply a line
export const METHODS = {
  ...IMAGE_METHODS,
  Version: [Nothing, message({ runtimeName: [2, string], runtimeVersion: [3, string] })],
  Status: [
    message({ verbose: [1, bool] }),
    message({
      status: [1, message({ conditions: [1, repeated(cri.RuntimeCondition)] })],
      info: [2, stringMap],
      handlers: [3, repeated(message({ name: [1, string], features: [2, message({ recursiveReadOnlyMounts: [1, bool], userNamespaces: [2, bool] })] }))],
      features: [4, message({ supplementalGroupsPolicy: [1, bool] })],
    }),
  ],
  RuntimeConfig: [Nothing, message({ cgroupDriver: [1, boxed(enumeration("systemd", "cgroupfs"))] })],
  UpdateRuntimeConfig: [message({ config: [1, message({ podCidr: [1, boxed(string)] })] }), Nothing],

  RunPodSandbox: [message({ config: [1, cri.SandboxConfig], runtimeHandler: [2, string] }), Id],
  StopPodSandbox: [Id, Nothing],
  RemovePodSandbox: [Id, Nothing],
  PodSandboxStatus: [message({ id: [1, string], verbose: [2, bool] }), message({ status: [1, cri.SandboxStatus], info: [2, stringMap] })],
  ListPodSandbox: [
    message({ filter: [1, message({ id: [1, string], state: [2, boxed(cri.SandboxState)], labels: [3, stringMap] })] }),
    message({ sandboxes: [1, repeated(cri.Sandbox)] }),
  ],

  CreateContainer: [message({ sandboxId: [1, string], config: [2, cri.ContainerConfig], sandboxConfig: [3, cri.SandboxConfig] }), Id],
  StartContainer: [Id, Nothing],
  StopContainer: [message({ id: [1, string], timeoutSeconds: [2, int64] }), Nothing],
  UpdateContainerResources: [message({ id: [1, string], resources: [2, cri.Resources] }), Nothing],
  RemoveContainer: [Id, Nothing],
  ContainerStatus: [Id, message({ status: [1, cri.ContainerStatus] })],
  ListContainers: [
    message({ filter: [1, message({ state: [2, boxed(cri.ContainerState)], labels: [4, stringMap] })] }),
    message({ containers: [1, repeated(cri.Container)] }),
  ],
  ReopenContainerLog: [Id, Nothing],

  ExecSync: [
    message({ id: [1, string], command: [2, repeated(string)], timeoutSeconds: [3, int64] }),
    message({ stdout: [1, bytes], stderr: [2, bytes], exitCode: [3, int32] }),
  ],
  Exec: [message({ id: [1, string], command: [2, repeated(string)], tty: [3, bool], stdin: [4, bool], stdout: [5, bool], stderr: [6, bool] }), Url],
  Attach: [message({ id: [1, string], stdin: [2, bool], tty: [3, bool], stdout: [4, bool], stderr: [5, bool] }), Url],
  PortForward: [message({ sandboxId: [1, string], ports: [2, repeated(int32)] }), Url],

  ListContainerStats: [StatsRequest, message({ stats: [1, repeated(cri.ContainerStats)] })],
  ListPodSandboxStats: [StatsRequest, message({ stats: [1, repeated(cri.SandboxStats)] })],
} as const;

export type Method = keyof typeof METHODS;
export type RequestOf<M extends Method> = pb.Encodable<(typeof METHODS)[M][0]>;
export type ReplyOf<M extends Method> = pb.Decoded<(typeof METHODS)[M][1]>;

/** The longest that a call takes by default. */
export const RUNTIME_TIMEOUT_MS = 120_000;

export interface Runtime {
  /** One attempt. Every failure but an abort is a `GrpcError`. */
  call<M extends Method>(
    method: M,
    request: RequestOf<M>,
    signal: AbortSignal,
    timeoutMs?: number,
  ): Promise<ReplyOf<M>>;
  /**
   * For an agent that is about to exit: no sandbox or container is made or started from now on. If some are under way,
   * the result resolves when they are over, or have taken `patienceMs` from their beginning.
   */
  finishStarts(patienceMs: number): Promise<unknown> | undefined;
  /** Resolves once the agent may exit. */
  drain(): Promise<void>;
  /** Calls `onExit` with the id of each container that exits, until the stream ends. Lists may show it a moment later. */
  watchExits(source: ExitSource, onExit: (id: string) => void, signal: AbortSignal): Promise<void>;
}
