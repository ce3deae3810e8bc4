import type { Settings } from "../../config/settings.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { DeviceCount } from "../../node/runtime.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { IDLE_MS, onAbort, Topic, Wakeup } from "../../system/async.ts";
import { TokenBucket } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import type { Host } from "../host/host.ts";
import type { Registration } from "./registration.ts";
import { type NamesParts, ResourceNames } from "./resource-names.ts";
import { type DeviceSource, MAX_PLUGIN_RESOURCES } from "./source.ts";

export interface DeviceManagerParts extends NamesParts {
  settings: Pick<Settings, "rootDir" | "devices">;
  clock: Clock;
  problems: ProblemBoard;
  view: Pick<NodeView, "node" | "changed">;
  host: Pick<Host, "pluginSockets" | "files">;
}

/** A pod that asks for devices. */
export interface Holder {
  /** Undefined until it is known what the pod has. */
  idsOf(resource: string): string[] | undefined;
}

interface Resource {
  offer?: { source: DeviceSource; stop: AbortController; stopped: Promise<void> };
  /** Since when its devices have not been known. */
  lostAtMs: number | undefined;
  count: DeviceCount;
  writes: TokenBucket;
}

/** After the agent's start, the Node keeps its counts for this long while plugins register again. */
const RETURN_MS = 30_000;
/** As with the kubelet, a lost plugin's devices are unhealthy for this long, and are then dropped. */
const DROP_MS = 300_000;
/** Each change of a count costs a write of the Node's status, so a device that flaps is paced. */
const WRITES = { burst: 20, refillMs: 60_000 };
const RETRY_MS = 60_000;

/** Knows which devices there are, from plugins and from the settings, and which of them are free. */
export class DeviceManager {
  /** Published when a pod that waits for a device may now have one. */
  readonly changed = new Topic();
  readonly holders = new Set<Holder>();

  readonly #resources = new Map<string, Resource>();
  readonly #names: ResourceNames;
  readonly #wakeup = new Wakeup();
  #registration: Promise<Registration> | undefined;

  constructor(
    private readonly parts: DeviceManagerParts,
    readonly listener: { readonly socketTrouble: string | undefined },
  ) {
    this.#names = new ResourceNames(parts);
    parts.view.changed.subscribe(() => this.#resources.size > 0 && this.#wakeup.ring());
  }

  async load(): Promise<void> {
    for (const name of await this.#names.load()) this.#add(name);
    for (const [name, globs] of Object.entries(this.parts.settings.devices ?? {}))
      await this.offer(name, new (await import("./device-files.ts")).DeviceFiles(this.parts, globs));
  }

  /** Whether a resource stands for devices, though its plugin may be away. */
  manages(name: string): boolean {
    return this.#resources.has(name);
  }

  sourceOf(name: string): DeviceSource | undefined {
    return this.#resources.get(name)?.offer?.source;
  }

  /** The healthy devices that no pod holds. Undefined while that is not known. */
  free(name: string): string[] | undefined {
    const devices = this.sourceOf(name)?.devices;
    const held = [...this.holders].map((holder) => holder.idsOf(name));
    if (!devices || held.includes(undefined)) return undefined;
    const taken = new Set(held.flat());
    return [...devices].flatMap(([id, isHealthy]) => (isHealthy && !taken.has(id) ? id : []));
  }

  checkVacant(name: string): void {
    const { devices = {} } = this.parts.settings;
    if (Object.hasOwn(devices, name)) throw new Error(`limpet's own setting "devices" offers ${name}`);
    if (!this.manages(name) && this.#resources.size >= MAX_PLUGIN_RESOURCES + Object.keys(devices).length)
      throw new Error(`plugins may offer at most ${MAX_PLUGIN_RESOURCES} resources`);
  }

  /** Makes `source` the one for a resource, in place of any other. */
  async offer(name: string, source: DeviceSource): Promise<void> {
    const resource = this.#resources.get(name) ?? this.#add(name);
    const before = resource.offer;
    const stop = new AbortController();
    const detach = onAbort(this.parts.stopping, () => stop.abort());
    const changed = (): void => {
      this.changed.publish();
      this.#wakeup.ring();
    };
    const run = async (): Promise<void> => {
      before?.stop.abort();
      await Promise.all([before?.stopped, this.#names.save(this.#resources.keys())]);
      await source.run(changed, stop.signal);
    };
    // Only being stopped makes it fail.
    resource.offer = {
      source,
      stop,
      stopped: run()
        .catch(() => {})
        .finally(detach),
    };
  }

  /** Answers a plugin's call of Register. */
  async register(request: Buffer): Promise<Uint8Array> {
    return (await this.registration()).register(request);
  }

  registration(): Promise<Registration> {
    this.#registration ??= import("./registration.ts").then((it) => new it.Registration(this.parts, this));
    return this.#registration;
  }

  /** The ids of the healthy devices, by resource. */
  healthy(): [resource: string, ids: string[]][] {
    return [...this.#resources].map(([name, { offer }]) => [
      name,
      [...(offer?.source.devices ?? [])].flatMap(([id, isHealthy]) => (isHealthy ? id : [])),
    ]);
  }

  /** Reports the counts for the Node's status, whenever they may have changed. */
  async run(report: (counts: Record<string, DeviceCount>) => void, signal: AbortSignal): Promise<never> {
    const { clock } = this.parts;
    for (;;) {
      const waits = [...this.#resources].map(([name, resource]) => this.#recount(name, resource, clock.monotonicMs()));
      report(Object.fromEntries([...this.#resources].map(([name, { count }]) => [name, count])));
      if (!(await this.#names.save(this.#resources.keys()))) waits.push(RETRY_MS);
      await this.#wakeup.wait(clock, Math.ceil(Math.min(IDLE_MS, ...waits)), signal);
    }
  }

  /** Says how long to wait unless something changes. */
  #recount(name: string, resource: Resource, nowMs: number): number {
    const devices = resource.offer?.source.devices;
    resource.lostAtMs = devices ? undefined : (resource.lostAtMs ?? nowMs);
    const lostMs = nowMs - (resource.lostAtMs ?? nowMs);
    let wanted = resource.count;
    if (devices) wanted = { capacity: devices.size, allocatable: [...devices.values()].filter(Boolean).length };
    else if (lostMs >= DROP_MS) wanted = { capacity: 0, allocatable: 0 };
    else if (lostMs >= RETURN_MS || wanted.capacity !== undefined) wanted = { ...wanted, allocatable: 0 };
    if (!Bun.deepEquals(wanted, resource.count) && !resource.writes.take(nowMs)) return resource.writes.waitMs(nowMs);
    resource.count = wanted;
    if (devices) return IDLE_MS;
    if (lostMs < DROP_MS) return (lostMs < RETURN_MS ? RETURN_MS : DROP_MS) - lostMs;
    // Once the Node offers none, the name is free for an administrator to use.
    if (this.parts.view.node?.status.capacity[name] === "0") {
      resource.offer?.stop.abort();
      this.#resources.delete(name);
    }
    return IDLE_MS;
  }

  #add(name: string): Resource {
    const resource = { lostAtMs: undefined, count: {}, writes: new TokenBucket(WRITES.burst, WRITES.refillMs) };
    this.#resources.set(name, resource);
    this.#wakeup.ring();
    return resource;
  }
}
