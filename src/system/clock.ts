import { uptime } from "node:os";
import { loadLibc } from "./libc.ts";

export type Cancel = () => void;

/** All the time that limpet knows. Nothing else reads a clock or sets a timer, so the agent can run in simulated time. */
export interface Clock {
  /** Never steps, and stops during suspend. Timers run on it. */
  monotonicMs(): number;
  /** What the device believes the date is. It may be wrong, and may step either way. */
  wallMs(): number;
  /** Never steps, and counts suspend. Its resolution is one second. */
  uptimeMs(): number;
  after(delayMs: number, action: () => void): Cancel;
  /** Whether the kernel says that a time service keeps `wallMs` right. False where it cannot be asked. */
  isSynchronised(): boolean;
  /** Steps the whole system's clock. False if that is not permitted. */
  set(wallMs: number): boolean;
}

/** A longer delay would overflow the runtime's timer and fire at once. */
const MAX_TIMER_MS = 2 ** 31 - 1;

export function realClock(): Clock {
  return {
    isSynchronised: (): boolean => loadLibc()?.isClockSynchronised() ?? false,
    set: (wallMs: number): boolean => loadLibc()?.setClock(wallMs) ?? false,
    monotonicMs: (): number => performance.now(),
    wallMs: (): number => Date.now(),
    uptimeMs: (): number => uptime() * 1000,
    after(delayMs: number, action: () => void): Cancel {
      const timer = setTimeout(action, Math.min(Math.max(0, delayMs), MAX_TIMER_MS));
      return (): void => clearTimeout(timer);
    },
  };
}
