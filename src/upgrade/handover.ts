/** Runs a verified binary's own `install`, and tells a version that failed from a trial that was unlucky. */
import type { Settings } from "../config/settings.ts";
import type { NodeClient } from "../identity/node-client.ts";
import { BINARY, isSameFile } from "../install/files.ts";
import { isRollbackArmed, rollBack } from "../install/rollback.ts";
import { attempt, mainPid, SERVICE, systemctl } from "../install/service.ts";
import { becomesReady } from "../install/trial.ts";
import { CALL_TIMEOUT_MS } from "../kube/api.ts";
import { onAbort, scoped, sleep } from "../system/async.ts";
import { oneLine, reasonOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { anonymous } from "../transport/access.ts";
import { DATE_REQUEST } from "../transport/clock-diagnosis.ts";

export interface Handover {
  system: System;
  settings: Settings;
  client: NodeClient;
  /** The verified binary. */
  path: string;
  timeoutMs: number;
  onlyOnTrial: boolean;
  /** Ends the trial, which is then undone. */
  signal: AbortSignal;
}

export type Verdict = { state: "installed" } | { state: "lost" | "failed"; why: string };

const PROBE_EVERY_MS = 15_000;
/** For copying binaries and restarting the service, besides the trial and the wait after a rollback. */
const SLACK_MS = 600_000;

/** This version is known to work, so what it cannot reach is no fault of the one on trial. Resolves at an outage. */
async function untilOutage({ system, client }: Handover, signal: AbortSignal): Promise<void> {
  for (let waitMs = 3000; ; waitMs = PROBE_EVERY_MS) {
    await sleep(system.clock, waitMs, signal);
    const profile = await client.files.kubeconfig.load().catch(() => undefined);
    if (!profile) continue;
    const reply = await client.link
      .tryOut(anonymous(profile.endpoint), CALL_TIMEOUT_MS, signal, (session, own) => session.send(DATE_REQUEST, own))
      .catch(() => signal.throwIfAborted());
    if (!reply || reply.status >= 500) return;
  }
}

/** Resolves to the exit code, or to what else ended it. */
async function runInstall({ system, path, timeoutMs, onlyOnTrial, signal }: Handover): Promise<number | string> {
  const argv = [path, "install", `--timeout=${timeoutMs}ms`, ...(onlyOnTrial ? ["--only-on-trial"] : [])];
  try {
    const child = Bun.spawn(argv, { env: system.env, stdio: ["ignore", "inherit", "inherit"] });
    const undo = [
      onAbort(signal, () => child.kill("SIGTERM")),
      system.clock.after(2 * timeoutMs + SLACK_MS, () => child.kill("SIGKILL")),
    ];
    await child.exited;
    for (const step of undo) step();
    return child.signalCode ?? child.exitCode ?? 0;
  } catch (error) {
    return reasonOf(error);
  }
}

/** A binary that cannot start, as one for a newer C library, ends with the same code as an install that is turned away. */
async function whyItDoesNotRun({ system, path }: Handover): Promise<string | undefined> {
  const outcome = await attempt(system, [path, "--help"]).catch(() => undefined);
  if (outcome?.exit !== 1) return undefined;
  return `it does not run on this device: ${oneLine(outcome.stderr.trim().slice(0, 300)) || "it ends with 1"}`;
}

export async function handOver(handover: Handover): Promise<Verdict> {
  const { system, settings, path, timeoutMs, signal } = handover;
  const why = await whyItDoesNotRun(handover);
  if (why) return { state: "failed", why };
  const pidBefore = await mainPid(system);
  let sawOutage = false;
  const exit = await scoped(new AbortController().signal, (own) => {
    untilOutage(handover, own).then(
      () => {
        sawOutage = true;
      },
      () => {},
    );
    return runInstall(handover);
  });
  if (await isRollbackArmed()) {
    // It died in the middle of its trial.
    await rollBack(system);
    await systemctl(system, "restart", SERVICE);
  }
  if (await isSameFile(path, BINARY)) {
    return exit === 0 ? { state: "installed" } : { state: "failed", why: "its service did not start" };
  }
  const lost = (why: string): Verdict => ({ state: "lost", why });
  if (signal.aborted) return lost("the trial was interrupted");
  if (exit === 2) return { state: "failed", why: "it refuses this device's config" };
  // The kernel sends that when memory runs out, which a pod may have caused.
  if (exit === "SIGKILL") return lost("its installer was killed");
  if (exit !== 1) return { state: "failed", why: `its installer ended with: ${exit}` };
  if ((await mainPid(system)) === pidBefore) return lost("its trial could not begin");
  if (sawOutage) return lost("the API server could not be reached during its trial");
  if (!(await becomesReady(system, settings, Math.min(timeoutMs, 10_000), signal))) {
    return lost("the node is not Ready with the previous version either");
  }
  return { state: "failed", why: "the node was not Ready with it, though the API server could be reached" };
}
