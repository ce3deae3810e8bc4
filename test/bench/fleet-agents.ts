/** `fleet-agents.ts FOLDER`: runs, in this one process, a whole agent for each root folder in FOLDER. */
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { createAgent } from "../../src/agent/agent.ts";
import { parseArguments } from "../../src/config/arguments.ts";
import { loadSettings, SETTING_FLAGS } from "../../src/config/settings.ts";
import { silentLog } from "../../src/system/log.ts";
import { realSystem } from "../../src/system/system.ts";
import { realNetwork } from "../../src/transport/real-network.ts";

const folder = process.argv[2] ?? "";
const names = await readdir(folder);
for (const name of names) {
  // The heap is the whole fleet's, so collecting it for each agent would be slow.
  const system = { ...realSystem(), collectGarbage() {} };
  const flags = [`--root-dir=${join(folder, name)}`, `--hostname-override=${name}`];
  const agent = await createAgent({
    system,
    settings: await loadSettings(parseArguments(flags, SETTING_FLAGS), system),
    network: realNetwork(system.clock, undefined),
    log: silentLog(),
    signal: new AbortController().signal,
    features: [],
  });
  await agent.start();
  // Real devices start at unrelated times, so their heartbeats fill the whole interval.
  await Bun.sleep(10_000 / names.length);
}
