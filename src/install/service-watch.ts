/** Follows the service from run to run, as systemd sees it. */
import { stat } from "node:fs/promises";
import type { System } from "../system/system.ts";
import { type Installation, readInstallation } from "./installation.ts";
import { attempt, SERVICE, unitProperties } from "./service.ts";

const PROPERTIES = [
  "InvocationID",
  "NRestarts",
  "ActiveState",
  "Job",
  "LoadState",
  "FragmentPath",
  "UnitFileState",
  "NeedDaemonReload",
  "ConditionResult",
  "AssertResult",
  "Result",
  "Restart",
  "RestartPreventExitStatus",
  "Requires",
  "Requisite",
  "BindsTo",
] as const;
type Properties = Record<(typeof PROPERTIES)[number], string>;

/** `stopped` is the operator's wish. `stuck` is a service that should run, and that systemd has given up. */
type Activity = "active" | "starting" | "stopped" | "stuck";

export interface Look {
  activity: Activity;
  /** systemd's id of the last run. */
  run: string;
  restarts: number;
  /** What that run was started from, if it began under this watch. Only then does its success prove anything. */
  startedFrom: Installation | undefined;
}

async function isTurnedOff({ LoadState, UnitFileState, FragmentPath }: Properties): Promise<boolean> {
  // systemd also calls a unit masked whose file has been cut to nothing.
  if (LoadState === "masked") return !(await stat(FragmentPath).catch(() => undefined))?.isFile();
  return LoadState === "not-found" || UnitFileState === "disabled";
}

async function activityOf(system: System, unit: Properties): Promise<Activity> {
  if (unit.ActiveState === "active") return "active";
  if (!["inactive", "failed"].includes(unit.ActiveState) || Number(unit.Job) > 0) return "starting";
  if (await isTurnedOff(unit)) return "stopped";
  // The conditions also count as unmet until the first start of a boot.
  const hasStarted = unit.ConditionResult === "yes" && unit.AssertResult === "yes" && unit.Result !== "exec-condition";
  // A stop that cuts a start short, or times out, also ends in `failed`.
  const neverGivesUp = unit.Restart === "always" && !unit.RestartPreventExitStatus;
  const isGivenUp =
    unit.ActiveState === "failed" && (!neverGivesUp || /^(start-limit-hit|resources)$/.test(unit.Result));
  if (isGivenUp || unit.LoadState !== "loaded" || !hasStarted) return "stuck";
  const required = `${unit.Requires} ${unit.Requisite} ${unit.BindsTo}`.split(" ").filter(Boolean);
  if (required.length === 0) return "stopped";
  const { exit } = await attempt(system, ["systemctl", "is-failed", "--", ...required]);
  return exit === 0 ? "stuck" : "stopped";
}

export class ServiceWatch {
  #run: string;
  #startedFrom: Installation | undefined;

  constructor(
    private readonly system: System,
    /** The id of a run from before the watch. */
    runBefore: string,
  ) {
    this.#run = runBefore;
  }

  async look(): Promise<Look> {
    const unit = await unitProperties(this.system, SERVICE, PROPERTIES);
    if (unit.InvocationID !== this.#run) {
      this.#run = unit.InvocationID;
      const isAsOnDisk = this.#run !== "" && unit.NeedDaemonReload === "no";
      this.#startedFrom = isAsOnDisk ? await readInstallation(this.system) : undefined;
    }
    return {
      activity: await activityOf(this.system, unit),
      run: this.#run,
      restarts: Number(unit.NRestarts),
      startedFrom: this.#startedFrom,
    };
  }
}
