import { FEATURES } from "../agent/features.ts";
import type { Settings } from "../config/settings.ts";
import { LocalAgent } from "../health/local-agent.ts";
import { clientCertificateManager } from "../identity/certificates/renew-client.ts";
import { checkIdentityFiles } from "../identity/files.ts";
import { type NodeClient, openNodeClient } from "../identity/node-client.ts";
import { CordonMemory } from "../node/cordon-memory.ts";
import { NodeObserver } from "../node/observer.ts";
import type { RuntimeReport } from "../node/runtime.ts";
import { ProblemBoard } from "../problems/board.ts";
import {
  CHECK_TIMEOUT_MS,
  type Check,
  Checklist,
  type CheckResult,
  type Finding,
  raise,
  skip,
} from "../problems/checklist.ts";
import type { Problem } from "../problems/problem.ts";
import { silentLog } from "../system/log.ts";
import type { System } from "../system/system.ts";
import type { Network } from "../transport/network.ts";
import { DialChecks } from "./dial-checks.ts";
import { checkEndpoints } from "./endpoint-check.ts";
import { IdentityChecks } from "./identity-checks.ts";
import { NodeChecks } from "./node-checks.ts";
import { checkStateFolders } from "./state-check.ts";
import { checkVersion } from "./version-check.ts";

export interface DiagnosisParts {
  settings: Settings;
  system: System;
  network: Network;
  write: boolean;
  /** With `write`, takes the root folder or throws. Without, says whether an agent has it. */
  inspectRoot(): Promise<{ agentRunning: boolean }>;
}

/** In the order that they run, after `config`. */
export const CHECK_NAMES = [
  ...["state-folder", "credential", "dns", "proxy", "tcp", "tls", "clock", "authentication", "permissions", "version"],
  ...["registration", "status", "lease", "watch"],
];

/** Gets the first certificate for real, with the agent's own loop. */
async function bootstrap(client: NodeClient, settings: Settings, system: System, signal: AbortSignal): Promise<void> {
  const problems = new ProblemBoard(system.clock, silentLog());
  const certificateManager = clientCertificateManager(client, settings, system, problems, silentLog());
  certificateManager.run(signal).catch(() => {});
  while (!client.credentials.active || !client.credentials.available.isKubeconfigUsable) {
    const [found] = problems.list();
    if (found) raise(found);
    await client.credentials.changed.next(system.clock, 100, signal);
  }
}

async function twinsNoticed(settings: Settings): Promise<Pick<Problem, "message">[]> {
  try {
    return (await new LocalAgent(settings).status(1000)).report.problems.filter(
      ({ code }) => code === "node-name-in-use",
    );
  } catch {
    return [];
  }
}

/** Walks the chain from the state folder to the watch. Throws a `ConfigError` for a mistake in a file. */
export async function diagnose(parts: DiagnosisParts, signal: AbortSignal): Promise<CheckResult[]> {
  const { settings, system, network, write } = parts;
  const { clock } = system;
  const list = new Checklist(clock, signal);
  const dial = new DialChecks(clock);
  const client = await openNodeClient({ settings, system, network, signal, onStep: dial.onStep });
  const who = new IdentityChecks(client, settings.nodeName, clock, signal);
  const { link } = client;
  const features = await Promise.all(FEATURES.filter(({ enabled }) => enabled(settings)).map(({ load }) => load()));
  let runtime: RuntimeReport | undefined;
  const route = { link, kubeconfig: client.files.kubeconfig };
  const observer = new NodeObserver(settings, system, await system.machine.facts(), route, () => runtime);
  let agentRunning = false;

  const state = await list.run("state-folder", async () => {
    const finding = await checkStateFolders(settings, client.files.store.folder, system);
    ({ agentRunning } = await parts.inspectRoot());
    return { ...finding, detail: `${finding.detail}; ${agentRunning ? "an" : "no"} agent runs on it` };
  });
  if (state.status !== "fail") await checkIdentityFiles(client.files, settings);

  // One check at a time: on a slow device, one that starts programs would make another miss its deadline.
  const device: CheckResult[] = [];
  for (const it of features) device.push(...((await it.checkDevice?.(list, settings, system, agentRunning)) ?? []));
  runtime = runtimeReport(device.find(({ name }) => name === "runtime"));
  const node = new NodeChecks({
    settings,
    clock,
    observer,
    write,
    channel: link,
    nowMs: client.time.nowMs,
    cordoned: (await CordonMemory.load(system.disk, settings.rootDir, settings.nodeName)).cordoned,
    agentProblems: async () => (agentRunning ? twinsNoticed(settings) : undefined),
  });
  const asNode =
    (check: Check): Check =>
    async (own) => {
      if (who.bootstrapping && !write) return skip("the device has no certificate yet");
      if (who.bootstrapping) await bootstrap(client, settings, system, own);
      who.becomeNode();
      return check(own);
    };

  // The node's plugin and the bootstrap credential's each have a limit of their own.
  const credential = await list.chain(
    { credential: (own) => who.credential(own) },
    state.status === "fail" ? state.name : undefined,
    CHECK_TIMEOUT_MS + 2 * settings.execTimeout,
  );
  const context = { settings, system, client, write, agentRunning };
  const nodeChecks = [node.checks(), ...features.map((it) => it.clusterChecks?.(context) ?? {})];
  const rest = await list.chain(
    {
      ...(settings.apiServers.length > 0 && { endpoints: (own) => checkEndpoints(who.target(), clock, own) }),
      ...dial.checks(() => who.target()),
      clock: async (): Promise<Finding> => dial.finding("clock") ?? who.checkClock(),
      authentication: () => who.authentication(),
      permissions: (own) => who.permissions(own),
      version: (own) => checkVersion(who.api, observer.version, own),
      ...Object.fromEntries(nodeChecks.flatMap(Object.entries).map(([name, check]) => [name, asNode(check)])),
    },
    [state, ...credential].find(({ status }) => status === "fail")?.name,
  );
  return [state, ...credential, ...rest, ...device];
}

function runtimeReport(check: CheckResult | undefined): RuntimeReport | undefined {
  if (!check) return undefined;
  const condition = check.problem
    ? ({ state: "not-ready", message: check.problem.message } as const)
    : ({ state: "ready" } as const);
  return { condition, version: undefined, servingPort: undefined };
}
