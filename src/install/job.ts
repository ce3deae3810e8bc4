/** What an installation is given, and what it tells of itself. */
import type { Settings } from "../config/settings.ts";
import type { System } from "../system/system.ts";

export type Progress =
  | { step: "kept-previous" | "no-trial" | "going-back" | "config-restored" | "timer-added" | "timer-refused" }
  | { step: "installed"; already: boolean; runsPods: boolean }
  | { step: "timer-faulty"; why: string }
  | { step: "on-trial"; timeoutMs: number }
  /** `log` is the service's last lines, if they bear on it. */
  | { step: "failed"; why: string; log: string }
  | { step: "previous-installed"; itsWords: string };

export type Outcome =
  | "not-started"
  | "left-running"
  | "started"
  | "started-unjoined"
  | "start-failed"
  | "upgraded"
  | "undone"
  | "undone-not-ready";

export interface Job {
  system: System;
  /** Those of the config file, which the service will use. */
  settings: Settings;
  /** false only puts the files in place. */
  start: boolean;
  /** Changes nothing unless a failure could be undone. */
  onlyOnTrial: boolean;
  /** How long an upgraded node may take to be Ready. */
  timeoutMs: number;
  /** Writes the settings that were given as flags to the config file, and says whether it changed. */
  storeSettings?(): Promise<boolean>;
  report(progress: Progress): void;
}
