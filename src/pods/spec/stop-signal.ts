const NAMED = `ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR QUIT SEGV STKFLT STOP SYS TERM TRAP
  TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ RTMIN`;

/** In the order of their numbers in CRI, which begin at 1 and are not the kernel's. */
function signalNames(): string[] {
  return [
    ...NAMED.split(/\s+/),
    ...Array.from({ length: 15 }, (_, at) => `RTMIN+${at + 1}`),
    ...Array.from({ length: 14 }, (_, at) => `RTMAX-${14 - at}`),
    "RTMAX",
  ].map((name) => `SIG${name}`);
}

/** Undefined for a name that CRI lacks. */
export function signalNumber(name: string): number | undefined {
  return signalNames().indexOf(name) + 1 || undefined;
}

/** Undefined for 0, which a runtime gives if it does not tell. */
export function signalName(number: number): string | undefined {
  return number > 0 ? signalNames()[number - 1] : undefined;
}
