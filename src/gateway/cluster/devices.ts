/** Every device that has a port, by its Node's name. */

import { HttpError } from "../../http/http-error.ts";
import { onAbort, Slots } from "../../system/async.ts";
import { messageOf, reasonOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { REFUSALS } from "../protocol.ts";
import { Device, type DeviceParts } from "./device.ts";
import type { NodeIndex } from "./nodes.ts";
import type { PortRange, PortTable } from "./port-table.ts";

export interface DevicesParts extends DeviceParts {
  table: PortTable;
  range: PortRange;
  index: NodeIndex;
  log: Log;
  signal: AbortSignal;
}

export class Devices {
  readonly #byName = new Map<string, Device>();
  readonly #assigning = new Slots(1);

  constructor(private readonly parts: DevicesParts) {
    parts.index.keyChanged.subscribe((name) => {
      for (const device of name === undefined ? this.#byName.values() : [this.#byName.get(name)]) {
        if (device && device.key !== parts.index.nodes?.get(device.name)?.key) device.disconnect();
      }
    });
    onAbort(parts.signal, () => {
      for (const device of this.#byName.values()) device.close();
    });
  }

  get waiting(): number {
    return this.#byName.values().reduce((sum, device) => sum + Number(device.isWaiting), 0);
  }

  find(name: string): Device | undefined {
    return this.#byName.get(name);
  }

  /** Their devices then come again. */
  disconnectAll(): void {
    for (const device of this.#byName.values()) device.disconnect();
  }

  /** Opens the ports that the table has. One that cannot be opened is tried again when its device comes. */
  async restore(): Promise<void> {
    const { table, log } = this.parts;
    for (const [port, name] of table.assigned()) {
      if (this.#byName.has(name)) continue;
      await this.#reopen(name, port).catch((error) => log.warn(messageOf(error), { node: name }));
    }
  }

  /** The node's device, with a port that is open and stored. `signal` gives up the wait for a turn. */
  async withPort(name: string, signal: AbortSignal): Promise<Device> {
    const known = this.#byName.get(name);
    if (known) return known;
    const release = await this.#assigning.take(signal);
    try {
      return this.#byName.get(name) ?? (await this.#assign(name));
    } finally {
      release();
    }
  }

  async #open(name: string, port: number): Promise<Device> {
    const device = new Device(this.parts, name, port);
    await device.listen();
    return device;
  }

  async #reopen(name: string, port: number): Promise<Device> {
    const device = await this.#open(name, port).catch((error: unknown) => {
      throw new HttpError(REFUSALS.noPort, `the gateway cannot listen on this node's port ${port}: ${reasonOf(error)}`);
    });
    this.#byName.set(name, device);
    return device;
  }

  async #assign(name: string): Promise<Device> {
    const { table, range, index, log, signal } = this.parts;
    const stored = table.assigned().find(([, owner]) => owner === name);
    if (stored) return this.#reopen(name, stored[0]);
    for (const port of table.candidates(name, index.nodes ?? new Map())) {
      const former = this.#byName.values().find((each) => each.port === port);
      former?.close();
      this.#byName.delete(former?.name ?? "");
      // Another program may have that port.
      const device = await this.#open(name, port).catch(() => undefined);
      if (!device) continue;
      const isOurs = await table.assign(port, name, signal).catch((error: unknown) => {
        device.close();
        log.warn("cannot store a port", { node: name, cause: messageOf(error) });
        throw new HttpError(REFUSALS.noPort, `the gateway cannot store a port: ${messageOf(error)}`);
      });
      if (isOurs) {
        log.info("port assigned", { node: name, port });
        this.#byName.set(name, device);
        return device;
      }
      device.close();
    }
    throw new HttpError(REFUSALS.noPort, `the gateway has no free port from ${range.first} to ${range.last}`);
  }
}
