import { dispatch } from "./cli/dispatch.ts";
import { describeWithCode, hasCode, ProblemError } from "./problems/problem.ts";
import { messageOf, oneLine } from "./system/errors.ts";
import { stopReadingAhead } from "./system/read-ahead.ts";
import { realSystem } from "./system/system.ts";

async function main(): Promise<number> {
  stopReadingAhead();
  const system = realSystem();
  // A reader that has gone, such as `head` or a restarted journal, is no reason to stop.
  for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {});
  try {
    return await dispatch(process.argv.slice(2), system);
  } catch (error) {
    const priority = system.env.JOURNAL_STREAM && !process.stderr.isTTY ? "<3>" : "";
    const text = error instanceof ProblemError ? describeWithCode(error.problem) : oneLine(messageOf(error));
    system.stderr(`${priority}limpet: ${text}\n`);
    return hasCode(error, "config-invalid", "state-unwritable") ? 2 : 1;
  }
}

const exitCode = await main();
// Exiting outright leaves no name lookup or hung read to hold the process, but what was printed must get out first.
await Promise.all([process.stdout, process.stderr].map((stream) => new Promise((done) => stream.write("", done))));
process.exit(exitCode);
