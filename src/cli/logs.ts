import { join } from "node:path";
import { type Arguments, isOn, lastUse, parseArguments, refusePositionals } from "../config/arguments.ts";
import { ConfigError, checked } from "../config/config-error.ts";
import { integer } from "../config/scalars.ts";
import { SETTING_FLAGS } from "../config/settings.ts";
import { deviceSettings } from "../install/device-settings.ts";
import { attemptsIn, chooseContainer, findPodLogs, type KnownPod, PodList, stateOf } from "../report/container-log.ts";
import { askAgent } from "../report/device-state.ts";
import { readLog } from "../server/logs/reader.ts";
import { codeOf, messageOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";

export const HELP = `Usage: sudo limpet logs [NAMESPACE/]POD [-c NAME] [-f] [--previous] [--tail N]

Prints a container's log from this device's disk. It needs no cluster, no runtime and no running agent.

  -c, --container NAME  Which container (the pod's first)
  -f, --follow          Go on until the container ends
  -p, --previous        The run before, such as the one that crashed
  --tail N              Only the last N lines
  --timestamps          Begin each line with its time, by the device's clock

\`limpet status\` lists the pods.
`;

const LOG_FLAGS = {
  container: "value",
  follow: "switch",
  previous: "switch",
  tail: "value",
  timestamps: "switch",
} as const;
const RECHECK_MS = 1000;

async function knownPods(args: Arguments, system: System): Promise<KnownPod[]> {
  const answer = await askAgent(args, system, (agent) => agent.read("/pods", PodList, 2000)).catch(() => undefined);
  return answer?.report.items ?? [];
}

async function print(args: Arguments, wanted: string, system: System): Promise<void> {
  const tail = checked("--tail", integer(-1, 2 ** 31 - 1), lastUse(args, "tail") ?? "-1");
  const [follows, previous, timestamps] = [isOn(args, "follow"), isOn(args, "previous"), isOn(args, "timestamps")];
  const { podLogsDir } = await deviceSettings(args, system);
  const pods = await knownPods(args, system);
  const pod = await findPodLogs(podLogsDir, wanted, pods);
  const own = (all: KnownPod[]): KnownPod | undefined => all.find(({ metadata }) => metadata.uid === pod.uid);
  const container = await chooseContainer(pod, lastUse(args, "container"), own(pods));
  const folder = join(pod.folder, container);
  const [newest, before] = await attemptsIn(folder);
  // As for kubectl, the previous run of a container that waits to restart is its last one.
  const attempt = previous && stateOf(own(pods), container) !== "waiting" ? before : newest;
  if (attempt === undefined)
    throw new Error(`the container ${container} of ${pod.name} has no ${previous ? "previous " : ""}log`);

  let isRunning = follows && !previous;
  const watch = async (): Promise<void> => {
    while (isRunning) {
      await Bun.sleep(RECHECK_MS);
      const state = stateOf(own(await knownPods(args, system)), container) ?? "running";
      isRunning = state === "running" && (await attemptsIn(folder).catch(() => []))[0] === attempt;
    }
  };
  void watch();
  const followWhile = isRunning ? (): boolean => isRunning : undefined;
  const query = {
    tailLines: tail < 0 ? undefined : tail,
    limitBytes: undefined,
    sinceMs: undefined,
    timestamps,
    followWhile,
  };
  for await (const text of readLog(join(folder, `${attempt}.log`), query, system.clock, new AbortController().signal)) {
    // A reader such as `head` may have had enough.
    if (await new Promise((failed) => process.stdout.write(text, "latin1", failed))) return;
  }
}

export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { ...SETTING_FLAGS, ...LOG_FLAGS });
  refusePositionals(args, 1);
  const [wanted] = args.positionals;
  if (!wanted) throw new ConfigError("logs", "it needs a pod, as POD or NAMESPACE/POD", "`limpet status` lists them.");
  await print(args, wanted, system).catch((error: unknown) => {
    throw codeOf(error) === "EACCES" ? new Error(`${messageOf(error)}. Use sudo.`) : error;
  });
  return 0;
}
