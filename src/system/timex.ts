/** What the kernel's `struct timex` says of the clock. */

export const TIMEX_BYTES = 208;
const AT = { offset: 8, maxErrorUs: 24, estimatedErrorUs: 32, status: 40 };
const STA_PLL = 1;
const UNSYNCHRONISED_US = 16_000_000n;
/** ntpd and NTPsec write this at their start, before they have reached a server. They mean seconds. */
const NTPD_START_US = 16n;

/** Whether a time service has reached a server. BusyBox's ntpd states no error, but it steers the clock only then. */
export function showsSynchronisedClock(timex: Buffer): boolean {
  const hasSmallError = timex.readBigInt64LE(AT.maxErrorUs) < UNSYNCHRONISED_US;
  const isSteered = (timex.readInt32LE(AT.status) & STA_PLL) !== 0 && timex.readBigInt64LE(AT.offset) !== 0n;
  return isSteered || (hasSmallError && timex.readBigInt64LE(AT.estimatedErrorUs) !== NTPD_START_US);
}
