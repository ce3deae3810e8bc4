import type { Settings } from "../config/settings.ts";
import type { NodeClient } from "../identity/node-client.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import type { Clock } from "../system/clock.ts";
import type { Log } from "../system/log.ts";
import { formatTime } from "../values/time.ts";

export interface TimekeepingParts {
  settings: Pick<Settings, "setClock">;
  client: Pick<NodeClient, "time" | "timeFile">;
  clock: Clock;
  problems: ProblemBoard;
  log: Log;
}

/** Acts on the API server's verified date: stores it for the next boot and, with `--set-clock`, sets the clock to it. */
export function keepTime({ settings, client: { time, timeFile }, clock, problems, log }: TimekeepingParts): void {
  let hasSetClock = false;

  function setClock(): void {
    const [fromMs, toMs] = [clock.wallMs(), time.nowMs()];
    hasSetClock = true;
    if (clock.set(toMs)) {
      problems.report("set clock", undefined);
      log.info("set the clock to the API server's", { from: formatTime(fromMs), to: formatTime(toMs) });
    } else problems.report("set clock", problem("clock-not-set", "setClock is on, but limpet may not set the clock"));
  }

  time.heard.subscribe(({ confirmed }) => {
    if (confirmed) void timeFile.update(time.confirmedMs).then(() => problems.report("time file", timeFile.problem));
    if (!settings.setClock) return;
    if (!time.skewMs() || time.believedClockMs() !== undefined) problems.report("set clock", undefined);
    // Pods are waiting for the first step. After it, one odd reply must not move the clock.
    else if (confirmed || !hasSetClock) setClock();
  });
}
