/** `limpet upgrade`: fetches a signed release, verifies it, and installs it on trial. */
import type { KeyObject } from "node:crypto";
import { noteMissedCheck, updateHistory } from "../agent/upgrade-history.ts";
import { ConfigError } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import { openNodeClient } from "../identity/node-client.ts";
import { SELF } from "../install/files.ts";
import { causeOf } from "../install/service.ts";
import { isReady } from "../install/trial.ts";
import { hasCode, ProblemError } from "../problems/problem.ts";
import { oneLine } from "../system/errors.ts";
import { loadLibc } from "../system/libc.ts";
import type { System } from "../system/system.ts";
import { VERSION } from "../system/version.ts";
import { realNetwork } from "../transport/real-network.ts";
import { Downloader, isOutage } from "./downloader.ts";
import { downloadEnvironment, withServiceProxy } from "./proxy.ts";
import { type DownloadProgress, Release } from "./release.ts";
import { ReleaseServer } from "./release-server.ts";
import { beginUpgrade, refusePackaged, tidyUp, upgradeTo } from "./upgrader.ts";

export interface UpgradeRequest {
  folder: URL;
  keyFile: string;
  keys: KeyObject[];
  progress: DownloadProgress;
  timeoutMs: number;
  unattended: boolean;
  /** Set by `--download-only`. */
  output: string | undefined;
}

/** The dialer's remedies speak of the API server. */
function explain(error: unknown): string {
  if (!(error instanceof ProblemError)) return oneLine(causeOf(error));
  const remedy = hasCode(error, "server-untrusted")
    ? "Add the server's CA to the system's store, or use http://, since the signature protects a release either way."
    : "Check the URL and the device's link, and run it again. What has been downloaded is kept.";
  return `${error.message}. ${remedy}`;
}

async function upgrade(request: UpgradeRequest, present: string, settings: Settings, system: System): Promise<void> {
  const { folder, keys, keyFile, output, unattended, timeoutMs, progress } = request;
  const { clock, disk, stdout } = system;
  const interruption = new AbortController();
  const { signal } = interruption;
  // A trial that is interrupted must be seen to its rollback.
  for (const name of ["SIGINT", "SIGTERM"]) {
    process.on(name, () => interruption.abort(new ProblemError("connection-lost", `stopped by ${name}`)));
  }
  const network = realNetwork(clock, loadLibc());
  const client = await openNodeClient({ settings, system, network, signal });
  const env = await downloadEnvironment(system, client);
  const server = new ReleaseServer({ folder, network, clock, time: client.time, env });
  const release = await Release.read(new Downloader(server, system, signal), disk, keys, keyFile);
  const { version } = release.manifest;
  const order = Bun.semver.order(version, present);
  if (order < 0 && !unattended) {
    throw new Error(
      `the release is ${version}, which is older than ${present}. To go back, install that binary by hand.`,
    );
  }
  if (order <= 0) {
    if (!output) await tidyUp(system);
    stdout(`limpet ${present} is up to date.\n`);
    return;
  }
  stdout(`limpet ${version} is available, and its signature is good. This is ${present}.\n`);
  if (output) {
    await disk.remove(await release.fetch({ path: output, bases: [SELF], spareBytes: 0 }, progress));
    stdout(`Verified limpet ${version}, and wrote it to ${oneLine(output)}.\n`);
    return;
  }
  const outcome = await upgradeTo(release, { system, settings, client, timeoutMs, unattended, progress, signal });
  if (outcome.state === "installed") stdout(`Upgraded from ${present} to ${version}.\n`);
  else if (outcome.state === "held-back") stdout(`Not upgrading, since ${outcome.why}.\n`);
  else throw new UpgradeUndone(`the upgrade to ${version} did not succeed: ${outcome.why}.`);
}

/** The history has this one already, under its release. */
class UpgradeUndone extends Error {}

/** Resolves to why it failed, if it did. A request that cannot be read is one of the failures that the timer notes. */
export async function checkForRelease(
  readRequest: () => Promise<UpgradeRequest>,
  { installs, unattended }: { installs: boolean; unattended: boolean },
  settings: Settings,
  system: System,
): Promise<string | undefined> {
  // Nobody reads what the timer prints, so the agent reports it. Without root, or with a full disk, it is only printed.
  const remember = (fault: string | undefined): Promise<void> =>
    updateHistory(system.disk, { fault, missedChecks: undefined }).catch(() => {});
  try {
    if (installs) await refusePackaged();
    const request = await readRequest();
    const present = installs ? await beginUpgrade(system) : VERSION;
    await upgrade(request, present, settings, await withServiceProxy(system));
    if (installs) await remember(undefined);
    return undefined;
  } catch (error) {
    const text = error instanceof ConfigError ? error.message : explain(error);
    if (installs && unattended) {
      if (!isOutage(error)) await remember(error instanceof UpgradeUndone ? undefined : text);
      else if (await isReady(system, settings)) await noteMissedCheck(system.disk, text).catch(() => {});
    }
    if (error instanceof ConfigError) throw error;
    return text;
  }
}
