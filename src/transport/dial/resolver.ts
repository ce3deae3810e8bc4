import { ProblemError } from "../../problems/problem.ts";
import { withDeadline } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { codeOf, reasonOf } from "../../system/errors.ts";
import { formatDuration } from "../../values/duration.ts";
import type { Network } from "../network.ts";

export type LookUp = (host: string) => Promise<string[]>;

/** Asks the system's resolver, past Bun's own cache, so that each dial sees a changed address. */
export async function lookUpHost(host: string): Promise<string[]> {
  return (await Bun.dns.lookup(host, { backend: "system", socketType: "tcp" })).map((entry) => entry.address);
}

/** If the name server is down, the addresses from last time are still worth a try: TLS decides whom to trust. */
export function rememberingResolver(clock: Clock, lookUp: LookUp): Network["resolve"] {
  const lastResolved = new Map<string, string[]>();
  return async (host, timeoutMs, signal): Promise<string[]> => {
    try {
      const late = (): Error => new Error(`no answer in ${formatDuration(timeoutMs)}`);
      const addresses = [...new Set(await withDeadline(clock, timeoutMs, signal, late, () => lookUp(host)))];
      if (addresses.length === 0) throw new Error("it has no address");
      lastResolved.set(host, addresses);
      return addresses;
    } catch (error) {
      signal.throwIfAborted();
      const last = lastResolved.get(host);
      if (last) return last;
      const reason = codeOf(error)?.endsWith("ENOTFOUND") ? "no such name" : reasonOf(error);
      throw new ProblemError("dns-failed", `cannot resolve ${host}: ${reason}`);
    }
  };
}
