/** What an installation is given, and what it tells of itself. */
import type { Settings } from "../config/settings.ts";
import type { SettingsChange } from "../config/settings-change.ts";
import type { System } from "../system/system.ts";

export type InstallProgress =
  | {
      step:
        | "kept-previous"
        | "no-trial"
        | "trial-deferred"
        | "going-back"
        | "config-restored"
        | "timer-added"
        | "timer-refused";
    }
  | { step: "installed"; already: boolean; runsPods: boolean }
  | { step: "timer-faulty" | "not-stored"; why: string }
  | { step: "on-trial"; timeoutMs: number }
  /** `log` is the service's last lines, if they bear on it. */
  | { step: "failed"; why: string; log: string };

export type InstallOutcome =
  | "not-started"
  | "left-running"
  | "started"
  | "started-unjoined"
  | "start-failed"
  | "passed-trial"
  | "undone"
  | "undone-not-ready";

export interface InstallJob {
  system: System;
  /** Those of the config file, which the service will use. */
  settings: Settings;
  /** false only puts the files in place. */
  start: boolean;
  /** Changes nothing unless the node is Ready. */
  onlyOnTrial: boolean;
  /** How long a node on trial may take to be Ready. */
  timeoutMs: number;
  /** The config file, with the settings that were given as flags. */
  change: SettingsChange;
  report(progress: InstallProgress): void;
}
