import type { EventSink } from "../../kube/events.ts";
import type { LabelSource } from "../../node/own-labels.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { sleep, Topic } from "../../system/async.ts";
import type { System } from "../../system/system.ts";
import { VERSION } from "../../system/version.ts";
import type { Contribution, Core } from "../feature.ts";
import { failureOf, readHistory } from "../upgrade-history.ts";

const READ_EVERY_MS = 15_000;

/** Tells the cluster what `limpet upgrade` could not do, since nobody is at the device to see it. */
class UpgradeWatch implements LabelSource {
  readonly changed = new Topic();
  /** Undefined until the history has been read. */
  #failedVersion: string | null | undefined;

  constructor(
    private readonly parts: { system: Pick<System, "clock" | "disk">; problems: ProblemBoard; events: EventSink },
    private readonly nodeName: string,
  ) {}

  labels(): Record<string, string | null> {
    return this.#failedVersion === undefined ? {} : { "limpet/failed-upgrade": this.#failedVersion };
  }

  async run(signal: AbortSignal): Promise<never> {
    const { system, problems, events } = this.parts;
    let recorded: string | undefined;
    for (;;) {
      const { release, fault } = await readHistory(system.disk);
      const failure = release && Bun.semver.order(release.version, VERSION) > 0 ? failureOf(release) : undefined;
      const undone = failure && `the upgrade to ${release?.version} failed, and is not tried again: ${failure}`;
      const stopped = fault && `the last check for an upgrade failed: ${fault}`;
      problems.report("upgrade", undone ? problem("upgrade-failed", undone) : undefined);
      problems.report("upgrade check", stopped ? problem("upgrade-check-failed", stopped) : undefined);
      const message = stopped || undone;
      if (message && message !== recorded) {
        events.record({ kind: "Node", name: this.nodeName, uid: this.nodeName }, "Warning", "UpgradeFailed", message);
      }
      recorded = message;
      this.#failedVersion = (failure && release?.version) || null;
      this.changed.publish();
      await sleep(system.clock, READ_EVERY_MS, signal);
    }
  }
}

export async function start({ settings, system, problems, events, loops }: Core): Promise<Contribution> {
  const watch = new UpgradeWatch({ system, problems, events }, settings.nodeName);
  loops.start("upgrade-watch", (signal) => watch.run(signal));
  return { labels: watch };
}
