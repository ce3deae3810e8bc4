import { resolve } from "node:path";
import type { Decoded } from "../../cri/codec.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { sleep } from "../../system/async.ts";
import { TokenBucket } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { noteGarbage } from "../../system/garbage.ts";
import type { Host, PluginChannel } from "../host/host.ts";
import type { Grant } from "../spec/grant.ts";
import * as api from "./plugin-api.ts";
import { type DeviceSource, MAX_DEVICES, PLUGIN_FOLDER } from "./source.ts";

export interface PluginParts {
  clock: Clock;
  problems: ProblemBoard;
  host: Pick<Host, "pluginSockets">;
}

const SERVICE = "/v1beta1.DevicePlugin/";
const NOTHING = new Uint8Array();
/** The kubelet takes messages of this size. */
const LIMITS = { messageBytes: 4 << 20, rate: { burstBytes: 16 << 20, bytesPerSecond: 256 << 10 } };
const MAX_ID_LENGTH = 256;
const CALL_TIMEOUT_MS = 30_000;
/** A plugin may register a moment before it listens. */
const CONNECT = { forMs: 10_000, everyMs: 250 };
/** A list counts once, and once more for each `bytes` of it. */
const LIST_RATE = { burst: 200, refillMs: 100, bytes: 64 << 10 };
const FIRST_PAUSE_MS = 30_000;
/** Earlier faults no longer count against a plugin that has listed its devices for this long. */
const STEADY_MS = 600_000;

/** The connection to one device plugin. */
export class Plugin implements DeviceSource {
  devices: Map<string, boolean> | undefined;
  readonly grantsLast = true;
  readonly #channel: PluginChannel;
  #options: Decoded<typeof api.Options> = api.Options.zero();

  constructor(
    private readonly parts: PluginParts,
    private readonly resource: string,
    readonly endpoint: string,
  ) {
    this.#channel = parts.host.pluginSockets.dial(resolve(PLUGIN_FOLDER, endpoint), LIMITS);
  }

  /** If it succeeds, the caller owes a call of `run`, which closes the connection at its end. */
  async connect(signal: AbortSignal): Promise<void> {
    const { clock } = this.parts;
    for (const untilMs = clock.monotonicMs() + CONNECT.forMs; ; await sleep(clock, CONNECT.everyMs, signal)) {
      try {
        const reply = await this.#channel.call(`${SERVICE}GetDevicePluginOptions`, NOTHING, CONNECT.forMs, signal);
        this.#options = api.Options.decode(reply);
        return;
      } catch (error) {
        this.#channel.close();
        if (!hasGrpcStatus(error, GRPC.unavailable) || clock.monotonicMs() >= untilMs) throw error;
      }
    }
  }

  async prefer(available: string[], required: string[], count: number, signal: AbortSignal): Promise<string[]> {
    if (!this.#options.hasPreferredAllocation) return [];
    const request = api.PreferenceRequest.encode({ containers: [{ available, required, count }] });
    return (await this.#call("GetPreferredAllocation", request, api.IdsByContainer, signal)).containers[0]?.ids ?? [];
  }

  async allocate(ids: string[], signal: AbortSignal): Promise<Grant> {
    const request = api.IdsByContainer.encode({ containers: [{ ids }] });
    const [grant] = (await this.#call("Allocate", request, api.AllocateReply, signal)).containers;
    if (!grant) throw new Error("the plugin's answer to Allocate is empty");
    return grant;
  }

  async preStart(ids: string[], signal: AbortSignal): Promise<void> {
    if (this.#options.preStartRequired)
      await this.#call("PreStartContainer", api.DeviceIds.encode({ ids }), { decode: () => {} }, signal);
  }

  /** A plugin that has gone registers again by itself. One that was cut off would not, so it is called again. */
  async run(changed: () => void, signal: AbortSignal): Promise<void> {
    const { clock } = this.parts;
    try {
      for (let pauseMs = FIRST_PAUSE_MS; ; pauseMs *= 2) {
        const sinceMs = clock.monotonicMs();
        const cancel = clock.after(
          CALL_TIMEOUT_MS,
          () => this.devices || this.#report("it has not listed its devices"),
        );
        const [outcome] = await Promise.allSettled([this.#follow(changed, signal)]);
        cancel();
        if (this.devices && clock.monotonicMs() - sinceMs >= STEADY_MS) pauseMs = FIRST_PAUSE_MS;
        this.#channel.close();
        this.devices = undefined;
        changed();
        if (outcome.status === "fulfilled" || signal.aborted || hasGrpcStatus(outcome.reason, GRPC.unavailable)) return;
        this.#report(messageOf(outcome.reason));
        await sleep(clock, pauseMs, signal);
      }
    } finally {
      this.#report(undefined);
    }
  }

  #follow(changed: () => void, signal: AbortSignal): Promise<void> {
    const allowance = new TokenBucket(LIST_RATE.burst, LIST_RATE.refillMs);
    const take = (message: Buffer): void => {
      for (let counted = 0; counted <= message.length / LIST_RATE.bytes; counted++)
        if (!allowance.take(this.parts.clock.monotonicMs())) throw new Error("it sends its list too often");
      const { devices: listed } = api.DeviceList.decode(message);
      noteGarbage(8 * message.length);
      if (listed.length > MAX_DEVICES) throw new Error(`it lists over ${MAX_DEVICES} devices`);
      if (listed.some(({ id }) => id === "" || id.length > MAX_ID_LENGTH))
        throw new Error(`a device's id is empty, or over ${MAX_ID_LENGTH} characters`);
      const devices = new Map(listed.map(({ id, health }) => [id, health === "Healthy"]));
      if (Bun.deepEquals(devices, this.devices)) return;
      this.devices = devices;
      this.#report(undefined);
      changed();
    };
    return this.#channel.stream(`${SERVICE}ListAndWatch`, NOTHING, take, signal);
  }

  async #call<T>(
    method: string,
    request: Uint8Array,
    reply: { decode(bytes: Uint8Array): T },
    signal: AbortSignal,
  ): Promise<T> {
    try {
      return reply.decode(await this.#channel.call(SERVICE + method, request, CALL_TIMEOUT_MS, signal));
    } catch (error) {
      throw new Error(`the plugin's ${method} failed: ${messageOf(error).slice(0, 500)}`);
    }
  }

  #report(fault: string | undefined): void {
    const message = `the device plugin of ${this.resource}, at ${this.endpoint}, is of no use: ${fault?.slice(0, 500)}`;
    this.parts.problems.report(
      `device plugin ${this.resource}`,
      fault === undefined ? fault : problem("device-plugin-failing", message),
    );
  }
}
