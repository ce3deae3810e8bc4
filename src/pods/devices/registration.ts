/** Answers Register, by which a device plugin makes itself known. It is loaded at the first call. */

import { TokenBucket } from "../../system/backoff.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { quote } from "../../values/invalid.ts";
import { checkExtendedResource } from "../../values/labels.ts";
import { Plugin, type PluginParts } from "./plugin.ts";
import { RegisterRequest } from "./plugin-api.ts";
import type { DeviceSource } from "./source.ts";

interface Resources {
  /** Throws if no plugin may offer it. */
  checkVacant(name: string): void;
  offer(name: string, source: DeviceSource): Promise<void>;
  sourceOf(name: string): DeviceSource | undefined;
}

interface Endpoint {
  allowance: TokenBucket;
  /** What it last offered. */
  resource?: string;
}

const PER_ENDPOINT = { burst: 10, refillMs: 5000 };
const MAX_ENDPOINTS = 64;

export class Registration {
  /** The one that called longest ago is first. */
  readonly #endpoints = new Map<string, Endpoint>();
  readonly #warnings = new TokenBucket(10, 600_000);
  #connecting = 0;

  constructor(
    private readonly parts: PluginParts & { log: Log; stopping: AbortSignal },
    private readonly resources: Resources,
  ) {}

  async register(request: Buffer): Promise<Uint8Array> {
    const { clock, log } = this.parts;
    try {
      await this.#register(RegisterRequest.decode(request));
      return new Uint8Array();
    } catch (error) {
      if (this.#warnings.take(clock.monotonicMs()))
        log.warn("a device plugin cannot register", { cause: messageOf(error) });
      throw error;
    }
  }

  async #register({ version, endpoint, resourceName }: ReturnType<typeof RegisterRequest.decode>): Promise<void> {
    const { clock, log, stopping } = this.parts;
    if (version !== "v1beta1") throw new Error(`the API version ${quote(version)} is not supported. Use v1beta1`);
    if (!/^[^/\0]{1,100}$/.test(endpoint) || endpoint === "kubelet.sock")
      throw new Error(`the endpoint ${quote(endpoint)} is not the name of a socket beside kubelet.sock`);
    checkExtendedResource(resourceName);
    this.resources.checkVacant(resourceName);
    const known = this.#endpoint(endpoint);
    if (this.#connecting >= MAX_ENDPOINTS || !known.allowance.take(clock.monotonicMs()))
      throw new Error(`${quote(endpoint)} registers too often. Try again in a few seconds`);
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

  #endpoint(name: string): Endpoint {
    const known = this.#endpoints.get(name) ?? {
      allowance: new TokenBucket(PER_ENDPOINT.burst, PER_ENDPOINT.refillMs),
    };
    this.#endpoints.delete(name);
    const [oldest = ""] = this.#endpoints.set(name, known).keys();
    if (this.#endpoints.size > MAX_ENDPOINTS) this.#endpoints.delete(oldest);
    return known;
  }
}
