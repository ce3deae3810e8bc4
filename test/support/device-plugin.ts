/** A device plugin for tests. test/e2e/pods/devices/devices.test.ts proves it, and so limpet's messages, against the kubelet. */
import { existsSync } from "node:fs";
import { join } from "node:path";
import { GrpcChannel } from "../../src/grpc/client.ts";
import * as api from "../../src/pods/devices/plugin-api.ts";
import { Topic } from "../../src/system/async.ts";
import { realClock } from "../../src/system/clock.ts";
import type { Json } from "./api.ts";
import { type GrpcHandler, serveGrpc } from "./grpc-server.ts";
import { until } from "./wait.ts";

export class TestPlugin {
  /** Whether each is healthy, by id. */
  readonly devices: Map<string, boolean>;
  /** Like "Allocate a,b". */
  readonly calls: string[] = [];
  /** By method, to stand in for the usual behaviour. */
  readonly faults: Record<string, GrpcHandler> = {};
  /** The answer to Allocate. */
  grant = (ids: string[]): Json => ({ envs: { GIVEN: ids.join() } });
  readonly endpoint: string;
  readonly #changed = new Topic();
  #life = new AbortController();

  /** With `hasPreferredAllocation`, it prefers the last ids. */
  constructor(
    readonly resource: string,
    ids: string[],
    readonly options: { preStartRequired?: boolean; hasPreferredAllocation?: boolean } = {},
  ) {
    this.devices = new Map(ids.map((id) => [id, true]));
    this.endpoint = `${resource.replace("/", "-")}.sock`;
  }

  setHealth(id: string, isHealthy: boolean): void {
    this.devices.set(id, isHealthy);
    this.#changed.publish();
  }

  get list(): Uint8Array {
    const devices = [...this.devices].map(([id, isHealthy]) => ({ id, health: isHealthy ? "Healthy" : "Unhealthy" }));
    return api.DeviceList.encode({ devices });
  }

  registration(fields: Json = {}): Uint8Array {
    const { endpoint, resource: resourceName } = this;
    return api.RegisterRequest.encode({ version: "v1beta1", endpoint, resourceName, ...fields });
  }

  get handlers(): Map<string, GrpcHandler> {
    const { calls, options, faults } = this;
    const plugin = this;
    const usual: Record<string, GrpcHandler> = {
      async *GetDevicePluginOptions() {
        yield api.Options.encode(options);
      },
      async *ListAndWatch(_, signal) {
        while (!signal.aborted) {
          const { promise, resolve } = Promise.withResolvers<void>();
          const unsubscribe = plugin.#changed.subscribe(resolve);
          yield plugin.list;
          await promise.finally(unsubscribe);
        }
      },
      async *GetPreferredAllocation(request) {
        const [{ available, required, count }] = api.PreferenceRequest.decode(request).containers;
        calls.push(`GetPreferredAllocation ${count} of ${available.toSorted()} with ${required.toSorted()}`);
        const ids = [...new Set([...required, ...available.toSorted().reverse()])].slice(0, count);
        yield api.IdsByContainer.encode({ containers: [{ ids }] });
      },
      async *Allocate(request) {
        const asked = api.IdsByContainer.decode(request).containers.map(({ ids }) => ids.toSorted());
        calls.push(`Allocate ${asked.join(" ")}`);
        yield api.AllocateReply.encode({ containers: asked.map(plugin.grant) });
      },
      async *PreStartContainer(request) {
        calls.push(`PreStartContainer ${api.DeviceIds.decode(request).ids.toSorted()}`);
        yield new Uint8Array();
      },
    };
    return new Map(
      Object.keys(usual).map((name) => [
        `/v1beta1.DevicePlugin/${name}`,
        (...args) => (faults[name] ?? usual[name])(...args),
      ]),
    );
  }

  /** Listens in a Host's plugin folder, and registers once the agent does too. */
  async start({ dir }: { dir: string }): Promise<this> {
    const folder = join(dir, "lib/kubelet/device-plugins");
    const channel = new GrpcChannel({ path: join(folder, "kubelet.sock") }, realClock());
    await until(`${this.resource} to register`, async () => {
      this.stop();
      const { signal } = this.#life;
      await serveGrpc(join(folder, this.endpoint), this.handlers, signal);
      return channel
        .call("/v1beta1.Registration/Register", this.registration(), 30_000, signal)
        .finally(() => channel.close());
    });
    return this;
  }

  /** Listens in a Host's plugins_registry, and waits there to be found. Its calls show what it is then told. */
  async waitInRegistry({ dir }: { dir: string }, type = "DevicePlugin"): Promise<void> {
    const { resource: name, calls, faults, handlers } = this;
    handlers.set("/pluginregistration.Registration/GetInfo", async function* () {
      yield api.PluginInfo.encode({ type, name, versions: ["v1alpha1", "v1beta1"] });
    });
    handlers.set("/pluginregistration.Registration/NotifyRegistrationStatus", async function* (request, signal) {
      if (faults.NotifyRegistrationStatus) return yield* faults.NotifyRegistrationStatus(request, signal);
      const { isRegistered, error } = api.RegistrationStatus.decode(request);
      calls.push(isRegistered ? "Registered" : `Declined: ${error}`);
      yield new Uint8Array();
    });
    const folder = join(dir, "lib/kubelet/plugins_registry");
    await until("the agent to make its folder", () => existsSync(folder));
    await serveGrpc(join(folder, this.endpoint), handlers, this.#life.signal);
  }

  stop(): void {
    this.#life.abort();
    this.#life = new AbortController();
  }

  [Symbol.dispose](): void {
    this.stop();
  }
}
