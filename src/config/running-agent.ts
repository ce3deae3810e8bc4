/** Lets `status`, `wait` and `--once` take the flags of the device's agent, as when it runs in the kubelet's place. */
import { basename } from "node:path";
import type { System } from "../system/system.ts";
import { type Arguments, parseArguments } from "./arguments.ts";
import { loadSettings, SETTING_FLAGS, type Settings } from "./settings.ts";

interface Started {
  invokedAs: string;
  args: Arguments;
}

/** Throws if the process has gone, or is not an agent. */
async function agentAt(pid: string, { disk }: System): Promise<Started | undefined> {
  const text = async (name: string): Promise<string> => (await disk.read(`/proc/${pid}/${name}`, 64 << 10)).toString();
  const [program = "", ...words] = (await text("cmdline")).split("\0").slice(0, -1);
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
  // With a state folder of its own, it is one of any number that someone has started by hand.
  const isTheDevices = invokedAs === "kubelet" || !args.flags.has("root-dir");
  return isTheDevices && args.positionals.length === 0 ? { invokedAs, args } : undefined;
}

/** A setting given to the command says which agent is meant, and then no other is looked for. */
export async function loadAgentSettings(args: Arguments, system: System): Promise<Settings> {
  if ([...args.flags.keys()].some((flag) => Object.hasOwn(SETTING_FLAGS, flag))) return loadSettings(args, system);
  for (const pid of await system.disk.list("/proc").catch(() => [])) {
    if (!/^\d+$/.test(pid) || Number(pid) === process.pid) continue;
    const agent = await agentAt(pid, system).catch(() => undefined);
    if (agent) return loadSettings(agent.args, { ...system, invokedAs: agent.invokedAs });
  }
  return loadSettings(args, system);
}
