const NAMED = `ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR QUIT SEGV STKFLT STOP SYS TERM TRAP
  TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ RTMIN`;

/** A signal's number in CRI, which is not the kernel's. Undefined for a name that CRI lacks. */
export function signalNumber(name: string): number | undefined {
  const names = [
    ...NAMED.split(/\s+/),
    ...Array.from({ length: 15 }, (_, at) => `RTMIN+${at + 1}`),
    ...Array.from({ length: 14 }, (_, at) => `RTMAX-${14 - at}`),
    "RTMAX",
  ];
  return names.findIndex((each) => `SIG${each}` === name) + 1 || undefined;
}
