/** The counters of /proc/net/dev, in the order of their columns. */
const COLUMNS = {
  rxBytes: 0,
  rxPackets: 1,
  rxErrors: 2,
  rxDropped: 3,
  txBytes: 8,
  txPackets: 9,
  txErrors: 10,
  txDropped: 11,
};

export type InterfaceCounter = keyof typeof COLUMNS;
export type InterfaceStats = { name: string } & Record<InterfaceCounter, number>;

export function parseNetDev(text: string): InterfaceStats[] {
  return [...text.matchAll(/^ *([^\s:]+): *(\d.*)$/gm)].map(([, name = "", figures = ""]) => {
    const columns = figures.split(/ +/);
    const counters = Object.entries(COLUMNS).map(([counter, at]) => [counter, Number(columns[at])]);
    return { name, ...Object.fromEntries(counters) };
  });
}
