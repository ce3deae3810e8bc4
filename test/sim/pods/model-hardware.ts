/** Device files and device plugins, in simulated time. */
import { GRPC, GrpcError } from "../../../src/grpc/protocol.ts";
import type { UnaryHandler } from "../../../src/grpc/server-connection.ts";
import type { DeviceFile, PluginChannel, PluginSockets } from "../../../src/pods/host/host.ts";
import { onAbort, scoped } from "../../../src/system/async.ts";
import type { Clock } from "../../../src/system/clock.ts";
import type { Json } from "../../support/api.ts";
import type { TestPlugin } from "../../support/device-plugin.ts";

export class ModelHardware {
  /** Where each device file leads. */
  readonly files = new Map<string, string>();
  readonly #sockets = new Map<string, { plugin: TestPlugin; life: AbortController }>();
  #register: UnaryHandler | undefined;

  /** Gives why the plugin was refused, if it was. `fields` replace those of its request. */
  async start(plugin: TestPlugin, fields?: Json): Promise<string | undefined> {
    this.stop(plugin);
    this.#sockets.set(plugin.endpoint, { plugin, life: new AbortController() });
    if (!this.#register) throw new Error("the agent does not listen");
    return this.#register(Buffer.from(plugin.registration(fields))).then(
      () => undefined,
      (error) => error.message,
    );
  }

  stop({ endpoint }: TestPlugin): void {
    this.#sockets.get(endpoint)?.life.abort(new GrpcError(GRPC.unavailable, "the plugin has gone"));
    this.#sockets.delete(endpoint);
  }

  async findDeviceFiles(globs: string[]): Promise<DeviceFile[]> {
    return [...this.files]
      .filter(([path]) => globs.some((glob) => new Bun.Glob(glob).match(path)))
      .map(([path, target]) => ({ path, target }));
  }

  pluginSockets(clock: Clock): PluginSockets {
    return {
      find: async () => [],
      serve: async (socket, register) => {
        if (!socket.includes("device-plugins")) return;
        for (const { plugin } of this.#sockets.values()) this.stop(plugin);
        this.#register = register;
      },
      dial: (socket) => this.#channel(socket.replace(/.*\//, ""), clock),
    };
  }

  #channel(endpoint: string, clock: Clock): PluginChannel {
    const stream: PluginChannel["stream"] = (path, request, onMessage, parent, timeoutMs) =>
      scoped(parent, async (signal, abort) => {
        const { plugin, life } = this.#sockets.get(endpoint) ?? {};
        if (!plugin || !life) throw new GrpcError(GRPC.unavailable, "no such socket");
        onAbort(
          signal,
          onAbort(life.signal, () => abort(life.signal.reason)),
        );
        if (timeoutMs)
          onAbort(
            signal,
            clock.after(timeoutMs, () => abort(new GrpcError(GRPC.deadline, "no answer"))),
          );
        for await (const reply of plugin.handlers.get(path)(Buffer.from(request), signal)) {
          signal.throwIfAborted();
          onMessage(Buffer.from(reply));
        }
      });
    const call: PluginChannel["call"] = async (path, request, timeoutMs, signal) => {
      const replies: Buffer[] = [];
      await stream(path, request, (reply) => replies.push(reply), signal, timeoutMs);
      return replies[0];
    };
    return { stream, call, close: () => {} };
  }
}
