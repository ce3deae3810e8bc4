/** Answers Register, by which a device plugin makes itself known. It is loaded at the first call. */

import { problem } from "../../problems/problem.ts";
import { sleep } from "../../system/async.ts";
import { TokenBucket } from "../../system/backoff.ts";
import { BoundedMap } from "../../system/bounded-map.ts";
import type { Cancel } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { quote } from "../../values/invalid.ts";
import { checkExtendedResource } from "../../values/labels.ts";
import { Plugin, type PluginParts } from "./plugin.ts";
import { RegisterRequest } from "./plugin-api.ts";
import { type DeviceSource, MAX_PLUGIN_RESOURCES } from "./source.ts";

interface Resources {
  /** Throws if no plugin may offer it. */
  checkVacant(name: string): void;
  offer(name: string, source: DeviceSource): Promise<void>;
  sourceOf(name: string): DeviceSource | undefined;
}

type PluginInfo = ReturnType<typeof RegisterRequest.decode>;

/** A socket or a resource that a registration has named. */
interface Named {
  allowance: TokenBucket;
  /** What a socket last offered. */
  resource?: string;
}

const PER_NAME = { burst: 10, refillMs: 5000 };
const MAX_NAMES = 4 * MAX_PLUGIN_RESOURCES;
/** A plugin that tries again the moment it is refused would otherwise take a whole CPU. */
const REFUSAL_MS = 1000;
/** A plugin that was refused may have gone for good, so the problem ends by itself. Most try again sooner. */
const SHOW_REFUSAL_MS = 600_000;

export class Registration {
  /** Only a resource's name has a slash. */
  readonly #named = new BoundedMap<string, Named>(MAX_NAMES);
  /** The last refusal, while it is shown. */
  #refused: { resource: string | undefined; stopTimer: Cancel } | undefined;
  #connecting = 0;

  constructor(
    private readonly parts: PluginParts & { log: Log; stopping: AbortSignal },
    private readonly resources: Resources,
  ) {}

  async register(request: Buffer): Promise<Uint8Array> {
    await this.admit(() => {
      const decoded = RegisterRequest.decode(request);
      if (!/^[^/\0]{1,100}$/.test(decoded.endpoint) || decoded.endpoint === "kubelet.sock")
        throw new Error(`the endpoint ${quote(decoded.endpoint)} is not the name of a socket beside kubelet.sock`);
      return decoded;
    });
    return new Uint8Array();
  }

  /** Takes a plugin up, or shows why not and throws. `read` gives what the plugin has said of itself. */
  async admit(read: () => PluginInfo): Promise<void> {
    const { clock, problems, stopping } = this.parts;
    let resource: string | undefined;
    try {
      const decoded = read();
      resource = decoded.resourceName;
      await this.#register(decoded);
      if (this.#refused?.resource === resource) this.#clearRefusal();
    } catch (error) {
      this.#refused?.stopTimer();
      this.#refused = { resource, stopTimer: clock.after(SHOW_REFUSAL_MS, () => this.#clearRefusal()) };
      const message = `a device plugin cannot register: ${messageOf(error)}`;
      problems.report("plugin registration", problem("device-plugin-failing", message));
      await sleep(clock, REFUSAL_MS, stopping);
      throw error;
    }
  }

  #clearRefusal(): void {
    this.#refused?.stopTimer();
    this.#refused = undefined;
    this.parts.problems.report("plugin registration", undefined);
  }

  async #register({ version, endpoint, resourceName }: PluginInfo): Promise<void> {
    const { log, stopping } = this.parts;
    if (version !== "v1beta1") throw new Error(`the API version ${quote(version)} is not supported. Use v1beta1`);
    checkExtendedResource(resourceName);
    this.resources.checkVacant(resourceName);
    // Some plugins give their socket a new name each time.
    this.#takeTurn(resourceName);
    const known = this.#takeTurn(endpoint);
    if (this.#connecting >= MAX_PLUGIN_RESOURCES) throw new Error("too many plugins are registering. Try again soon");
    // No call names its resource, so one socket can serve only one.
    const before = known.resource === resourceName ? undefined : this.resources.sourceOf(known.resource ?? "");
    if (before instanceof Plugin && before.endpoint === endpoint && before.devices)
      throw new Error(`${quote(endpoint)} already serves ${known.resource}`);
    const plugin = new Plugin(this.parts, resourceName, endpoint);
    this.#connecting++;
    await plugin.connect(stopping).finally(() => this.#connecting--);
    known.resource = resourceName;
    await this.resources.offer(resourceName, plugin);
    log.debug("a device plugin has registered", { resource: resourceName, endpoint });
  }

  #takeTurn(name: string): Named {
    const known = this.#named.get(name) ?? { allowance: new TokenBucket(PER_NAME.burst, PER_NAME.refillMs) };
    this.#named.set(name, known);
    if (known.allowance.take(this.parts.clock.monotonicMs())) return known;
    throw new Error(`${quote(name)} registers too often. Try again in a few seconds`);
  }
}
