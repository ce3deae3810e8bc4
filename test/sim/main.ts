/** `npm run sim`: many seeds, one seed with its transcript, or one long life. */
import { formatDuration } from "../../src/values/duration.ts";
import { readFlags, wholeNumber } from "../support/flags.ts";
import { CA_BOUNDS, runCaRotations } from "./identity/ca-rotation.ts";
import { BOUNDS } from "./invariants.ts";
import { type Outcome, runSchedule } from "./schedule.ts";
import { runTransfers, type TransferOutcome } from "./transfers.ts";
import { DAY } from "./world/time.ts";

const USAGE = `npm run sim                    1000 seeds of half an hour each
npm run sim -- --seeds 50000   more of them; --from N starts at another
npm run sim -- --seed 17       one seed, with its transcript
npm run sim -- --year          one device for a year; --days N for another span, --seed N for another device
npm run sim -- --transfers      large objects over slow links; it takes --seeds, --from and --seed
npm run sim -- --ca-rotation    changes of the cluster's CA, an hour each; it takes them too`;

const number = { type: "string" } as const;
const flags = readFlags(
  {
    seed: number,
    seeds: number,
    from: number,
    days: number,
    year: { type: "boolean" },
    transfers: { type: "boolean" },
    "ca-rotation": { type: "boolean" },
  },
  USAGE,
);
const count = (name: "seed" | "seeds" | "from" | "days"): number | undefined =>
  flags[name] === undefined ? undefined : wholeNumber(`--${name}`, flags[name]);
const days = flags.year ? 365 : count("days");
const first = count("seed") ?? count("from") ?? 1;
const seeds = count("seeds") ?? (flags.seed || days ? 1 : 1000);

if (flags.transfers) {
  const results: TransferOutcome[] = [];
  for (let seed = first; seed < first + seeds; seed++) {
    await runTransfers(seed, seeds === 1 ? { onNote: console.log } : {}).then(
      (result) => results.push(result),
      tellFailure,
    );
  }
  const worst = (key: keyof TransferOutcome): number => Math.max(0, ...results.map((result) => result[key]));
  console.log(`${results.length} of ${seeds} passed in ${formatDuration(performance.now())}`);
  console.log(`most bytes spent for each one needed: ${worst("worstMultiple").toFixed(2)}`);
  console.log(`longest gap between renewals: ${formatDuration(worst("longestGapMs"))}`);
  process.exit(results.length === seeds ? 0 : 1);
}

function tellFailure(error: Error): void {
  const lines = error.message.split("\n");
  console.error(seeds === 1 && days ? error.message : `${lines[0]}\n  ${lines.at(-1)}`);
}

const outcomes: Outcome[] = [];
let shownDays = 0;

for (let seed = first; seed < first + seeds; seed++) {
  await (flags["ca-rotation"] ? runCaRotations : runSchedule)({
    seed,
    spanMs: days && days * DAY,
    options: seeds === 1 && !days ? { onNote: console.log } : {},
    afterStorm({ time }): void {
      if (time.elapsedMs < (shownDays + 30) * DAY) return;
      shownDays += 30;
      console.log(`day ${shownDays}`);
    },
  }).then((outcome) => outcomes.push(outcome), tellFailure);
}

const sum = (of: (outcome: Outcome) => number): number => outcomes.reduce((total, each) => total + of(each), 0);
const most = (of: (outcome: Outcome) => number): number => outcomes.reduce((top, each) => Math.max(top, of(each)), 0);
console.log(`${outcomes.length} of ${seeds} passed in ${formatDuration(performance.now())}`);
console.log(`${formatDuration(sum((each) => each.elapsedMs))} simulated, with ${sum((each) => each.storms)} storms`);
console.log(`slowest return to Ready: ${formatDuration(most((each) => each.slowestReadyMs))}`);
for (const [what, bound] of Object.entries({ ...BOUNDS, ...(flags["ca-rotation"] && CA_BOUNDS) })) {
  console.log(`most ${what}: ${most(({ peaks }) => peaks[what as keyof typeof BOUNDS] ?? 0)} (bound ${bound})`);
}
if (seeds === 1) console.log(`digest of the transcript: ${outcomes[0]?.digest.toString(16) ?? "none"}`);
process.exit(outcomes.length === seeds ? 0 : 1);
