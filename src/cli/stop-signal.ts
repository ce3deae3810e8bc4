/** Longer than an orderly stop, and short of the 2 s that limpet promises. */
const LAST_RESORT_MS = 1500;

export interface StopSignal {
  /** Aborts on the signal, which also ends any plugin that is running. */
  signal: AbortSignal;
  /** Gives the signal's name. */
  stopped: Promise<string>;
  stop(): void;
  /** `work` is done before `signal` aborts. It must limit its own time. */
  beforeStop(work: () => Promise<void>): void;
  /** The last resort waits for `work`, which must limit its own time too. */
  beforeExit(work: Promise<unknown>): void;
}

/** Waits for SIGTERM or SIGINT. If the command is then stuck, on a hung disk say, the process exits all the same. */
export function untilStopped(exitCode = 0, ...alsoBy: string[]): StopSignal {
  const controller = new AbortController();
  const { promise, resolve } = Promise.withResolvers<string>();
  let first: (() => Promise<void>) | undefined;
  let last: Promise<unknown> = Promise.resolve();
  for (const name of ["SIGTERM", "SIGINT", ...alsoBy]) {
    process.once(name, async () => {
      if (first) await Promise.allSettled([first()]);
      controller.abort(new Error(`stopped by ${name}`));
      resolve(name);
      setTimeout(() => last.finally(() => process.exit(exitCode)), LAST_RESORT_MS);
    });
  }
  return {
    signal: controller.signal,
    stopped: promise,
    stop: (): void => controller.abort(new Error("finished")),
    beforeStop: (work): void => {
      first = work;
    },
    beforeExit: (work): void => {
      last = work;
    },
  };
}
