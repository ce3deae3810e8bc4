export interface UntilOptions {
  /** Default: 3 min, since the machine may be busy. */
  timeoutMs?: number;
  intervalMs?: number;
  /** More for the failure message, such as a log. */
  explain?: () => string | Promise<string>;
}

/** Thrown by a probe to end `until` at once, when waiting longer cannot help. */
export class Hopeless extends Error {}

type Truthy<T> = Exclude<T, false | 0 | "" | null | undefined>;

/**
 * Polls until `probe` returns something truthy, and returns that. A probe that throws is tried again.
 * `what` completes "waited for ...": `await until("the Node to be Ready", () => api.isReady(name))`.
 */
export async function until<T>(
  what: string,
  probe: () => T | Promise<T>,
  options: UntilOptions = {},
): Promise<Truthy<T>> {
  const { timeoutMs = 180_000, intervalMs = 100 } = options;
  const started = performance.now();
  let last: string;
  for (;;) {
    try {
      const value = await probe();
      if (value) return value as Truthy<T>;
      last = `got ${Bun.inspect(value)}`;
    } catch (error) {
      last = String(error);
      if (error instanceof Hopeless) break;
    }
    if (performance.now() - started > timeoutMs) break;
    await Bun.sleep(intervalMs);
  }
  const seconds = ((performance.now() - started) / 1000).toFixed(1);
  throw new Error(`waited ${seconds} s for ${what}; last ${last}\n${(await options.explain?.()) ?? ""}`);
}
