/** Each agent says under /run how it was started, so that `status`, `wait` and `--once` need not be given its flags. */
import { chmod, mkdir, stat } from "node:fs/promises";
import { join, resolve } from "node:path";
import * as v from "valibot";
import { StateFile } from "../system/state-file.ts";
import type { System } from "../system/system.ts";
import { type Arguments, lastUse } from "./arguments.ts";
import { OPTIONS } from "./options.ts";
import { placesOf } from "./places.ts";
import { loadSettings, SETTING_FLAGS, type Settings } from "./settings.ts";

export const StoredFlags = v.array(v.tuple([v.string(), v.array(v.string())]));

const AgentRecord = v.object({
  version: v.literal(1),
  pid: v.pipe(v.number(), v.integer()),
  /** Tells the agent from a later process with the same id. */
  commandLine: v.string(),
  invokedAs: v.optional(v.string()),
  flags: StoredFlags,
  /** Absent until the agent has started. The config file may have been edited since. */
  health: v.optional(v.object({ healthzBindAddress: v.pipe(v.string(), v.ip()), healthzPort: v.number() })),
});
type AgentRecord = v.InferOutput<typeof AgentRecord>;

export type HealthAddress = Pick<Settings, "healthzBindAddress" | "healthzPort">;

interface FoundAgent extends AgentRecord {
  isRunning: boolean;
  /** Settings name programs to run, so those of another unprivileged user are never taken. */
  isTrusted: boolean;
}

const PATH_FLAGS = ["config", "config-dir", ...[...OPTIONS.values()].flatMap((it) => (it.kind.isPath ? it.flag : []))];

async function readOfProcess({ disk }: System, pid: number, name: string): Promise<string> {
  return (await disk.read(`/proc/${pid}/${name}`, 1 << 20).catch(() => "")).toString();
}

/** The flags, so that they mean the same in any working folder. */
export function portableFlags(args: Arguments): [flag: string, uses: string[]][] {
  return [...args.flags].map(([flag, uses]) => [
    flag,
    PATH_FLAGS.includes(flag) ? uses.map((path) => path && resolve(path)) : uses,
  ]);
}

/** An agent that may write to no such folder is simply not found, and commands then need its flags. */
export async function announceAgent(args: Arguments, system: System, health?: HealthAddress): Promise<void> {
  const record: AgentRecord = {
    version: 1,
    pid: process.pid,
    commandLine: await readOfProcess(system, process.pid, "cmdline"),
    invokedAs: system.invokedAs,
    flags: portableFlags(args),
    health: health && { healthzBindAddress: health.healthzBindAddress, healthzPort: health.healthzPort },
  };
  const rootDir = lastUse(args, "root-dir");
  const name = `agent${rootDir ? `-${Bun.hash(resolve(rootDir)).toString(16)}` : ""}.json`;
  for (const folder of placesOf(system.env).runFolders) {
    try {
      await mkdir(folder, { recursive: true });
      await new StateFile(system.disk, join(folder, name), AgentRecord).write(record);
      // Anyone may read a process's flags, and ask for its status.
      return await chmod(join(folder, name), 0o644);
    } catch {
      // The next folder is for an agent that is not root.
    }
  }
}

async function readAgent(system: System, path: string): Promise<FoundAgent | undefined> {
  const record = await new StateFile(system.disk, path, AgentRecord).read();
  if (!record) return undefined;
  const { uid } = await stat(path);
  const isRunning = (await readOfProcess(system, record.pid, "cmdline")) === record.commandLine;
  return { ...record, isRunning, isTrusted: uid === 0 || uid === process.getuid?.() };
}

export function namesSettings(args: Arguments): boolean {
  return [...args.flags.keys()].some((flag) => Object.hasOwn(SETTING_FLAGS, flag));
}

/** The device's own agent. A setting given to the command says which agent is meant, and then none is looked for. */
export async function findAgent(args: Arguments, system: System): Promise<FoundAgent | undefined> {
  if (namesSettings(args)) return undefined;
  const { disk } = system;
  const { runFolders, rootDir, configFile } = placesOf(system.env);
  const agents: FoundAgent[] = [];
  for (const folder of runFolders) {
    for (const name of await disk.list(folder).catch(() => [])) {
      const agent = await readAgent(system, join(folder, name)).catch(() => undefined);
      if (agent) agents.push(agent);
    }
  }
  const running = agents.filter(({ isRunning }) => isRunning);
  const isKubelet = ({ invokedAs }: FoundAgent): boolean => invokedAs === "kubelet";
  const hasDefaultRoot = ({ flags }: FoundAgent): boolean =>
    (new Map(flags).get("root-dir")?.at(-1) ?? rootDir) === rootDir;
  // Only the kubelet's unit knows the flags of an agent that keeps exiting, so its last ones count.
  const own = running.find((it) => isKubelet(it) || hasDefaultRoot(it)) ?? agents.find(isKubelet);
  if (own || running.length !== 1) return own;
  // An agent with a state folder of its own may run beside a service that is stopped.
  const paths = await Promise.allSettled([stat(rootDir), stat(configFile)]);
  return paths.some(({ status }) => status === "fulfilled") ? undefined : running[0];
}

export async function healthAddressOf(args: Arguments, system: System): Promise<HealthAddress> {
  const agent = await findAgent(args, system);
  return (agent?.isRunning && agent.health) || (await loadAgentSettings(args, system)).settings;
}

/** Empty unless this process may read it, as root may. */
export async function environmentOf(system: System, pid: number): Promise<System["env"]> {
  const entries = (await readOfProcess(system, pid, "environ")).split("\0").filter(Boolean);
  return Object.fromEntries(entries.map((entry) => entry.split(/=(.*)/s, 2)));
}

/** The agent's environment may name its proxy, or hold what its credential plugin needs. */
export async function loadAgentSettings(
  args: Arguments,
  system: System,
): Promise<{ settings: Settings; env: System["env"] }> {
  const agent = await findAgent(args, system);
  if (!agent?.isTrusted) return { settings: await loadSettings(args, system), env: system.env };
  const agentArgs = { flags: new Map(agent.flags), positionals: [] };
  const env = agent.isRunning ? await environmentOf(system, agent.pid) : {};
  return {
    settings: await loadSettings(agentArgs, { ...system, invokedAs: agent.invokedAs }),
    env: Object.keys(env).length > 0 ? env : system.env,
  };
}
