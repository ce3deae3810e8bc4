/** All that the device's uplink carries: limpet's own traffic, image pulls, the pods' and the system's. */
import type { Disk } from "../system/disk.ts";
import { defaultInterface } from "../system/routes.ts";

export interface UplinkBytes {
  interface: string;
  /** Sent and received, during `spanMs`. */
  bytes: number;
  spanMs: number;
}

/** The sum of the bytes received and sent, by interface, from the text of /proc/net/dev. */
function parseCounters(text: string): Map<string, number> {
  const lines = [...text.matchAll(/^\s*([^\s:]+):\s*(\d+)(?:\s+\d+){7}\s+(\d+)/gm)];
  return new Map(lines.map(([, name = "", received, sent]) => [name, Number(received) + Number(sent)]));
}

export class UplinkUse {
  /** From the first sample to the last. */
  used: UplinkBytes | undefined;
  #last: { counters: Map<string, number>; atMs: number } | undefined;

  constructor(private readonly disk: Pick<Disk, "read">) {}

  /** The uplink is the interface with the default route, or else the busiest. */
  async sample(atMs: number): Promise<void> {
    const read = async (name: string): Promise<string> =>
      (await this.disk.read(`/proc/net/${name}`, 1 << 20).catch(() => "")).toString();
    const counters = parseCounters(await read("dev"));
    counters.delete("lo");
    if (counters.size === 0) return;
    const [busiest] = [...counters].reduce((most, each) => (each[1] > most[1] ? each : most));
    const name = defaultInterface(await read("route"), await read("ipv6_route")) ?? busiest;
    const last = this.#last;
    this.#last = { counters, atMs };
    if (!last) return;
    const [before, now] = [last.counters.get(name) ?? 0, counters.get(name) ?? 0];
    // A modem that dials again starts its counters again.
    const bytes = (this.used?.bytes ?? 0) + (now >= before ? now - before : now);
    this.used = { interface: name, bytes, spanMs: (this.used?.spanMs ?? 0) + atMs - last.atMs };
  }
}
