import { constants, open } from "node:fs/promises";
import { resolve } from "node:path";
import { lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { SETTING_FLAGS } from "../config/settings.ts";
import { gatherReport } from "../report/report.ts";
import { oneLine, reasonOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatTime } from "../values/time.ts";
import { untilStopped } from "./stop-signal.ts";

export const HELP = `Usage: sudo limpet report [--file PATH]

Writes one archive for whoever must find a fault: the status, the history, the result of --once, the settings, versions
and the agent's recent log. It holds no key, token, password, Secret, environment value or container's log.

  --file PATH  Where to write it (limpet-report-TIME.tar.gz, in this folder)
`;

const { O_CREAT, O_NOFOLLOW, O_WRONLY } = constants;

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { ...SETTING_FLAGS, file: "value" });
  refusePositionals(args);
  const path = resolve(
    lastUse(args, "file") ?? `limpet-report-${formatTime(system.clock.wallMs()).replace(/[-:]/g, "")}.tar.gz`,
  );
  // Opened first, so that a bad path is told before the checks' long wait. Root may be writing in /tmp, so no link is followed.
  await using file = await open(path, O_WRONLY | O_CREAT | O_NOFOLLOW, 0o600).catch((error: unknown) => {
    throw new ConfigError("--file", `cannot write ${path}: ${reasonOf(error)}`, "Give another path.");
  });
  const { signal, stop } = untilStopped(1, "SIGHUP");
  const files = await gatherReport(args, system, signal).finally(stop);
  const entries = Object.entries(files).map(([name, text]) => [`limpet-report/${name}`, text]);
  const archive = await new Bun.Archive(Object.fromEntries(entries), { compress: "gzip" }).bytes();
  await file.truncate();
  await file.writeFile(archive);
  await file.sync();
  // Whoever ran sudo will want to copy it off the device.
  const { SUDO_UID, SUDO_GID } = system.env;
  if (SUDO_UID && SUDO_GID) await file.chown(Number(SUDO_UID), Number(SUDO_GID)).catch(() => {});
  system.stdout(`Wrote ${oneLine(path)}\n`);
  return 0;
}
