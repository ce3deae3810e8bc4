import { type Problem, problem } from "../problems/problem.ts";
import type { Clock } from "../system/clock.ts";
import { API_SERVICE } from "./service.ts";

/** How long after its last caller a Service stays a problem. */
const REMEMBERED_MS = 600_000;
const MAX_SHOWN = 10;

/** The Services that a caller has tried while they led nowhere. */
export class UnservedServices {
  readonly #triedAtMs = new Map<string, number>();

  constructor(private readonly clock: Clock) {}

  noteTried(service: string): void {
    this.#triedAtMs.set(service, this.clock.monotonicMs());
  }

  forgetServed(isUnserved: (service: string) => boolean): void {
    for (const [service, atMs] of this.#triedAtMs)
      if (!isUnserved(service) || this.clock.monotonicMs() - atMs > REMEMBERED_MS) this.#triedAtMs.delete(service);
  }

  problems(): Problem[] {
    const problemOf = (service: string): Problem =>
      service === API_SERVICE
        ? problem(
            "service-unreachable",
            `the Service ${service} was called, and its address cannot lead to the API server from this device`,
            "Have the caller use the variables KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT, and the device's proxy if it has one.",
          )
        : problem(
            "service-unreachable",
            `the Service ${service} was called, and has no ready pod on this device and no external address`,
          );
    return [...this.#triedAtMs.keys()].sort().slice(0, MAX_SHOWN).map(problemOf);
  }
}
