/** All that the device's uplink carries: limpet's own traffic, image pulls, the pods' and the system's. */
import type { Disk } from "../system/disk.ts";
import { defaultInterface } from "../system/routes.ts";
import { MonthlyProjection } from "./monthly-projection.ts";

/** The sum of the bytes received and sent, by interface, from the text of /proc/net/dev. */
function parseCounters(text: string): Map<string, number> {
  const lines = [...text.matchAll(/^\s*([^\s:]+):\s*(\d+)(?:\s+\d+){7}\s+(\d+)/gm)];
  return new Map(lines.map(([, name = "", received, sent]) => [name, Number(received) + Number(sent)]));
}

export class UplinkUse {
  readonly #projection = new MonthlyProjection();
  /** `bytes` were sent and received since the first sample. */
  #last: { counters: Map<string, number>; name: string; bytes: number } | undefined;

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
    const now = counters.get(name) ?? 0;
    const before = this.#last ? (this.#last.counters.get(name) ?? 0) : now;
    // A modem that dials again starts its counters again.
    const bytes = (this.#last?.bytes ?? 0) + (now >= before ? now - before : now);
    this.#last = { counters, name, bytes };
    this.#projection.add({ atMs, bytes });
  }

  /** Null while it is too early to say. */
  projection(): { interface: string; projectedPerMonth: number } | null {
    const projectedPerMonth = this.#projection.bytesPerMonth();
    return this.#last && projectedPerMonth !== null ? { interface: this.#last.name, projectedPerMonth } : null;
  }
}
