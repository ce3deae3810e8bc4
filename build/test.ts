/**
 * `npm test [-- PATHS and flags of bun test]`. Ends with a plain count, and under CI=true fails if anything was skipped.
 */
import { join } from "node:path";
import { binary } from "../test/support/agent.ts";
import { tempDir } from "../test/support/cleanup.ts";
import { REPOSITORY } from "./compile.ts";
import { provision } from "./provision.ts";

/** Most tests wait for real programs, so a whole run takes three files at a time, the slowest first. */
const WHOLE_RUN = ["--parallel=3", "--timings=test/timings.json"];

const args = process.argv.slice(2);
if (args.every((arg) => arg === "--update-timings")) {
  await provision();
  await binary();
  args.push(...WHOLE_RUN);
}

const report = join(tempDir("report"), "junit.xml");
const runner = Bun.spawn(
  [process.execPath, "test", "--timeout=300000", "--reporter=junit", `--reporter-outfile=${report}`, ...args],
  { cwd: REPOSITORY, stdio: ["ignore", "inherit", "inherit"] },
);
process.once("exit", () => runner.kill());
const exitCode = await runner.exited;

const xml = (await Bun.file(report).exists()) ? await Bun.file(report).text() : "";
const total = (name: string): number => Number(xml.match(new RegExp(`<testsuites [^>]*\\b${name}="(\\d+)"`))?.[1] ?? 0);
const skipped = total("skipped");
const passed = total("tests") - total("failures") - skipped;
// A file that fails to load, or a crash of the runner, is a failure that the report does not count.
const failed = Math.max(total("failures"), exitCode === 0 ? 0 : 1);
const skipsRefused = skipped > 0 && process.env.CI === "true";

if (skipsRefused) console.error("With CI=true no test may be skipped.");
console.log(`${passed} passed, ${failed} failed${skipped > 0 ? `, ${skipped} skipped` : ""}`);
process.exit(failed > 0 || skipsRefused ? 1 : 0);
