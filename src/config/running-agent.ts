/** Lets `status`, `wait` and `--once` take the flags of the device's agent, as when it runs in the kubelet's place. */
import { basename, resolve } from "node:path";
import type { System } from "../system/system.ts";
import { type Arguments, parseArguments } from "./arguments.ts";
import { DEFAULT_ROOT, OPTIONS } from "./options.ts";
import { DEFAULT_CONFIG_FILE, loadSettings, SETTING_FLAGS, type Settings } from "./settings.ts";

interface Started {
  invokedAs: string;
  args: Arguments;
  env: System["env"];
}

const PATH_FLAGS = ["config", "config-dir", ...[...OPTIONS.values()].flatMap((it) => (it.kind.isPath ? it.flag : []))];

/** Throws if the process has gone, or is not an agent. */
async function agentAt(pid: string, { disk }: System): Promise<Started | undefined> {
  const text = async (name: string): Promise<string> => (await disk.read(`/proc/${pid}/${name}`, 1 << 20)).toString();
  const list = async (name: string): Promise<string[]> => (await text(name)).split("\0").slice(0, -1);
  const [program = "", ...words] = await list("cmdline");
  const invokedAs = basename(program);
  if (invokedAs !== "kubelet" && invokedAs !== "limpet") return undefined;
  // Settings name programs to run, so another user's are never taken.
  const uid = Number(/^Uid:\s+(\d+)/m.exec(await text("status"))?.[1]);
  if (uid !== 0 && uid !== process.getuid?.()) return undefined;
  // One in a container has other files, and may be anybody's.
  if ((await disk.readlink(`/proc/${pid}/ns/mnt`)) !== (await disk.readlink("/proc/self/ns/mnt"))) return undefined;
  // The real kubelet has that name too.
  const [exe, own] = [`/proc/${pid}/exe`, "/proc/self/exe"];
  if (!basename(await disk.readlink(exe)).startsWith("limpet") && Bun.file(exe).size !== Bun.file(own).size)
    return undefined;
  const args = parseArguments(words, SETTING_FLAGS);
  if (args.positionals.length > 0) return undefined;
  const cwd = await disk.readlink(`/proc/${pid}/cwd`);
  for (const [flag, uses] of args.flags) {
    if (!PATH_FLAGS.includes(flag)) continue;
    const absolute = uses.map((path) => path && resolve(cwd, path));
    args.flags.set(flag, absolute);
  }
  const env = Object.fromEntries((await list("environ")).map((entry) => entry.split(/=(.*)/s, 2)));
  return { invokedAs, args, env };
}

async function findAgent(system: System): Promise<Started | undefined> {
  const { disk } = system;
  const others: Started[] = [];
  for (const pid of await disk.list("/proc").catch(() => [])) {
    if (!/^\d+$/.test(pid) || Number(pid) === process.pid) continue;
    const agent = await agentAt(pid, system).catch(() => undefined);
    if (!agent) continue;
    if (agent.invokedAs === "kubelet" || !agent.args.flags.has("root-dir")) return agent;
    others.push(agent);
  }
  // With a state folder of its own, it may be one of several that run beside the service.
  const mayHaveService = await Promise.any([disk.list(DEFAULT_ROOT), disk.read(DEFAULT_CONFIG_FILE, 1 << 20)]).then(
    () => others[0]?.args.flags.get("root-dir")?.at(-1) !== DEFAULT_ROOT,
    () => false,
  );
  return others.length === 1 && !mayHaveService ? others[0] : undefined;
}

/**
 * A setting given to the command says which agent is meant, and then no other is looked for. The agent's environment
 * may name its proxy, or hold what its credential plugin needs.
 */
export async function loadAgentSettings(
  args: Arguments,
  system: System,
): Promise<{ settings: Settings; env: System["env"] }> {
  const isNamed = [...args.flags.keys()].some((flag) => Object.hasOwn(SETTING_FLAGS, flag));
  const agent = isNamed ? undefined : await findAgent(system);
  if (!agent) return { settings: await loadSettings(args, system), env: system.env };
  return { settings: await loadSettings(agent.args, { ...system, invokedAs: agent.invokedAs }), env: agent.env };
}
