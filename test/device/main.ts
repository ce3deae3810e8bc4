/** `npm run device`: limpet on whole virtual devices with 256 MiB, one at a time. */
import { createHash, randomInt } from "node:crypto";
import { readFlags, refuse, wholeNumber } from "../support/flags.ts";
import { isRoot } from "../support/tools.ts";
import { arm64 } from "./stories/arm64.ts";
import { clock } from "./stories/clock.ts";
import { containers } from "./stories/containers.ts";
import { host } from "./stories/host.ts";
import { limits } from "./stories/limits.ts";
import { network } from "./stories/network.ts";
import { plugin } from "./stories/plugin.ts";
import { power } from "./stories/power.ts";
import { release } from "./stories/release.ts";
import { rollout } from "./stories/rollout.ts";
import { short } from "./stories/short.ts";
import { shutdown } from "./stories/shutdown.ts";
import { upgrade } from "./stories/upgrade.ts";
import { Story } from "./story.ts";

const STORIES: Record<string, (story: Story) => Promise<void>> = {
  short,
  limits,
  containers,
  host,
  network,
  plugin,
  upgrade,
  release,
  power,
  rollout,
  shutdown,
  clock,
  arm64,
};
const USAGE = `Usage: npm run device -- [--only ${Object.keys(STORIES).join()}] [--cuts 2] [--seed N]`;

const flags = readFlags({ only: { type: "string" }, cuts: { type: "string" }, seed: { type: "string" } }, USAGE);
const chosen = (flags.only?.split(",") ?? Object.keys(STORIES)).map((name) => ({
  name,
  tell: Object.hasOwn(STORIES, name)
    ? STORIES[name]
    : refuse(`--only: ${JSON.stringify(name)} is not a story\n${USAGE}`),
}));
const cuts = wholeNumber("--cuts", flags.cuts ?? "2");
const seed = wholeNumber("--seed", flags.seed ?? String(randomInt(1, 1e9)));
if (!isRoot) refuse("npm run device needs root, for its network and its disk.");

let failed = 0;
for (const { name, tell } of chosen) {
  console.log(`${name} (--seed ${seed})`);
  let draws = 0;
  const random = (): number =>
    createHash("sha256").update(`${seed} ${name} ${draws++}`).digest().readUInt32BE() / 2 ** 32;
  await using story = new Story(random, cuts);
  try {
    await tell?.(story);
  } catch (error) {
    failed++;
    console.error(error, `\n${await story.logs()}`);
  }
}
console.log(`${chosen.length - failed} passed, ${failed} failed`);
process.exit(failed > 0 ? 1 : 0);
