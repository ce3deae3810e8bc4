import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Host } from "../host/host.ts";
import { type Grant, NO_GRANT } from "../spec/grant.ts";
import { type DeviceSource, MAX_DEVICES } from "./source.ts";

/** A watch would miss /dev/serial/by-id, which udev makes and removes with its first and last link. */
const POLL_MS = 2000;

/** One resource of the `devices` setting. Each path that matches is a device, and is its id. */
export class DeviceFiles implements DeviceSource {
  devices: Map<string, boolean> | undefined;
  /** A link may lead elsewhere once its device has been plugged in again. */
  readonly grantsLast = false;

  constructor(
    private readonly parts: { clock: Clock; host: Pick<Host, "files"> },
    private readonly globs: string[],
  ) {}

  async prefer(): Promise<string[]> {
    return [];
  }

  async preStart(): Promise<void> {}

  /** A container finds a device both under the name that matched and under the kernel's. */
  async allocate(ids: string[]): Promise<Grant> {
    const found = await this.parts.host.files.findDeviceFiles(this.globs);
    const devices = ids.flatMap((id) => {
      const hostPath = found.find(({ path }) => path === id)?.target;
      if (!hostPath) throw new Error(`${id} is unplugged`);
      return [id, hostPath].map((containerPath) => ({ containerPath, hostPath, permissions: "rw" }));
    });
    return { ...NO_GRANT, devices };
  }

  async run(changed: () => void, signal: AbortSignal): Promise<void> {
    for (;;) {
      const found = await this.parts.host.files.findDeviceFiles(this.globs).catch(() => []);
      const paths = found.map(({ path }) => path).sort();
      const devices = new Map(paths.slice(0, MAX_DEVICES).map((path) => [path, true]));
      if (!Bun.deepEquals(devices, this.devices)) {
        this.devices = devices;
        changed();
      }
      await sleep(this.parts.clock, POLL_MS, signal);
    }
  }
}
