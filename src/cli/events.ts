import { parseArguments, refusePositionals } from "../config/arguments.ts";
import { SETTING_FLAGS } from "../config/settings.ts";
import type { HistoryReport } from "../history/history-file.ts";
import { readHistory } from "../report/device-state.ts";
import type { System } from "../system/system.ts";
import { aligned, type Paint, painter, wantsJson } from "./output.ts";

export const HELP = `Usage: limpet events [--output json]

Shows what has happened on this device, oldest first: boots, power cuts, outages, problems, crashes, evictions,
rotations and upgrades. It needs no cluster. With the agent stopped, it needs sudo.
`;

function render({ events }: HistoryReport, paint: Paint): string {
  if (events.length === 0) return "Nothing has happened yet.\n";
  const rows = events.map(({ time, lastTime, timeIsEstimate, count, type, reason, object, message }) => [
    `${timeIsEstimate ? "~" : ""}${time}`,
    type,
    reason,
    `${object.startsWith("Pod/") ? `${object.slice(4)}: ` : ""}${message}${count > 1 ? ` (${count} times, last at ${lastTime})` : ""}`,
  ]);
  const lines = aligned([["TIME", "TYPE", "REASON", "MESSAGE"], ...rows]).map(
    ([time, type = "", ...rest]) =>
      `${[time, type === "Warning" ? paint("yellow", type) : type, ...rest].join("  ")}\n`,
  );
  const hasEstimates = events.some(({ timeIsEstimate }) => timeIsEstimate);
  return (
    lines.join("") + (hasEstimates ? "\n~ is an estimate: the device did not know the date. The order is right.\n" : "")
  );
}

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { ...SETTING_FLAGS, output: "value" });
  refusePositionals(args);
  const json = wantsJson(args);
  const history = await readHistory(args, system);
  system.stdout(json ? `${JSON.stringify(history, null, 2)}\n` : render(history, painter(system)));
  return 0;
}
