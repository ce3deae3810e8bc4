/** Longer than an orderly stop, and short of the 2 s that limpet promises. */
const LAST_RESORT_MS = 1500;

/**
 * Aborts on SIGTERM or SIGINT, which also ends any plugin that is running. `stopped` gives the signal's name.
 * If the command is then stuck, on a hung disk say, the process exits with `exitCode` all the same.
 * What is given to `beforeStop` is done first, and must limit its own time.
 */
export function untilStopped(
  exitCode = 0,
  ...alsoBy: string[]
): { signal: AbortSignal; stopped: Promise<string>; stop(): void; beforeStop(work: () => Promise<void>): void } {
  const controller = new AbortController();
  const { promise, resolve } = Promise.withResolvers<string>();
  let first: (() => Promise<void>) | undefined;
  for (const name of ["SIGTERM", "SIGINT", ...alsoBy]) {
    process.once(name, async () => {
      if (first) await Promise.allSettled([first()]);
      controller.abort(new Error(`stopped by ${name}`));
      resolve(name);
      setTimeout(() => process.exit(exitCode), LAST_RESORT_MS);
    });
  }
  return {
    signal: controller.signal,
    stopped: promise,
    stop: (): void => controller.abort(new Error("finished")),
    beforeStop: (work): void => {
      first = work;
    },
  };
}
