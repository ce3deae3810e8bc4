import { join } from "node:path";
import type { NodeView } from "../../node/node-view.ts";
import type { DeviceCount } from "../../node/runtime.ts";
import { problem } from "../../problems/problem.ts";
import { sleep, Topic } from "../../system/async.ts";
import { orMissing } from "../../system/disk.ts";
import { reasonOf } from "../../system/errors.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import type { Host } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodResource, ResourceHooks } from "../pod-resource.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { DeviceManager, DeviceManagerParts } from "./device-manager.ts";
import { makePluginFolders, watchPlugins } from "./plugin-watcher.ts";
import type { PodDevices } from "./pod-devices.ts";
import { KUBELET_FOLDER, PLUGIN_FOLDER, resourceNamesFile } from "./source.ts";

interface DevicesParts extends DeviceManagerParts {
  view: NodeView;
  runtimeMonitor: Pick<RuntimeMonitor, "facts" | "changed">;
  host: DeviceManagerParts["host"] & Pick<Host, "pluginSockets">;
}

const RETRY_MS = 60_000;

/** Listens for device plugins, and loads the device manager once a plugin, a pod or the settings need it. */
export class Devices {
  readonly countsChanged = new Topic();
  /** For the Node's status. Undefined until it is known which resources are devices. */
  counts: Record<string, DeviceCount> | undefined;
  /** Why no plugin can register, if none can. */
  socketTrouble: string | undefined;
  /** Until there is one, no resource stands for devices. */
  manager: DeviceManager | undefined;

  readonly #opened = new Topic();
  #opening: Promise<DeviceManager> | undefined;

  constructor(private readonly parts: DevicesParts) {}

  /** Must come before any pod is admitted. */
  async load(): Promise<void> {
    const { settings, disk } = this.parts;
    // Any failure but a missing file means that there is one, and the manager reads it.
    const stored = await orMissing(disk.read(resourceNamesFile(settings), 1)).catch(() => true);
    if (stored || Object.keys(settings.devices ?? {}).length > 0) await this.open();
  }

  open(): Promise<DeviceManager> {
    this.#opening ??= import("./device-manager.ts").then(async ({ DeviceManager }) => {
      const manager = new DeviceManager(this.parts, this);
      await manager.load();
      this.manager = manager;
      this.#opened.publish();
      return manager;
    });
    return this.#opening;
  }

  /** For a pod that asks for devices. It begins at once: what the pod holds must be known before another pod chooses. */
  attach(handle: PodHandle, stored: PodRecord["devices"], hooks: ResourceHooks): PodResource {
    const { clock, disk, view, runtimeMonitor } = this.parts;
    let loaded: PodDevices | undefined;
    const loading = Promise.all([this.open(), import("./pod-devices.ts")]).then(([devices, { PodDevices }]) => {
      loaded = new PodDevices({ clock, disk, view, devices, runtimeMonitor }, handle, stored, hooks);
      return loaded;
    });
    const release = async (): Promise<void> => (await loading).release();
    return {
      name: "devices",
      observe: async () => (await loading).observe(),
      forContainer: async ({ container }, signal) => (await loading).grantsFor(container, signal),
      save: () => ({ devices: loaded ? loaded.assignments : stored }),
      tearDown: release,
      close: release,
    };
  }

  /** Lets plugins register. */
  async listen(signal: AbortSignal): Promise<void> {
    const socket = join(PLUGIN_FOLDER, "kubelet.sock");
    const register = async (request: Buffer): Promise<Uint8Array> => (await this.open()).register(request);
    await this.#setUp("device plugins cannot register", signal, async () => {
      try {
        await this.parts.host.pluginSockets.serve(socket, register, signal);
        this.socketTrouble = undefined;
      } catch (error) {
        this.socketTrouble = `cannot listen on ${socket}: ${reasonOf(error)}`;
        throw new Error(this.socketTrouble);
      }
    });
    const { clock, log, problems, host } = this.parts;
    // Only now is it known that no kubelet looks after those plugins.
    await this.#setUp("plugins cannot be found", signal, () => makePluginFolders(host));
    await watchPlugins({ clock, log, problems, host, openDevices: () => this.open() }, signal);
  }

  /** Tells add-ons which container has which device. `pods` gives those that may hold any. */
  servePodResources(pods: () => PodRecord[], signal: AbortSignal): Promise<void> {
    const socket = join(KUBELET_FOLDER, "pod-resources/kubelet.sock");
    const answer = async (request: Buffer, path: string): Promise<Uint8Array> =>
      (await import("./pod-resources.ts")).answerPodResources(path, request, pods(), this.manager);
    return this.#setUp(`cannot listen on ${socket}`, signal, () =>
      this.parts.host.pluginSockets.serve(socket, answer, signal),
    );
  }

  /** Keeps `counts` up to date. */
  async run(signal: AbortSignal): Promise<never> {
    const report = (counts: Record<string, DeviceCount>): void => {
      if (Bun.deepEquals(counts, this.counts)) return;
      this.counts = counts;
      this.countsChanged.publish();
    };
    if (!this.manager) report({});
    while (!this.manager) await this.#opened.next(this.parts.clock, Infinity, signal);
    return this.manager.run(report, signal);
  }

  /** Tries until it works. It waits for a runtime, so that an agent which can run no pod leaves the folders alone. */
  async #setUp(failure: string, signal: AbortSignal, work: () => Promise<void>): Promise<void> {
    const { clock, runtimeMonitor, problems } = this.parts;
    while (!runtimeMonitor.facts) await runtimeMonitor.changed.next(clock, Infinity, signal);
    for (;;) {
      try {
        await work();
        return problems.report(failure, undefined);
      } catch (error) {
        problems.report(failure, problem("pod-support-failing", `${failure}: ${reasonOf(error)}`));
        await sleep(clock, RETRY_MS, signal);
      }
    }
  }
}
