/** Runs the device's own programs, such as mount and du. */
import { withDeadline } from "../../system/async.ts";
import type { Command, Outcome } from "../../system/subprocess.ts";
import type { System } from "../../system/system.ts";
import { formatDuration } from "../../values/duration.ts";

const TIMEOUT_MS = 60_000;

/** Runs a program that must succeed within a minute, and gives its output. */
export type Tool = (argv: string[]) => Promise<string>;

export interface Programs {
  tool: Tool;
  /** What a program prints within that time, or else a minute, however it exits. */
  output(argv: string[], signal: AbortSignal, timeoutMs?: number): Promise<string>;
  /** The same with no deadline, for a program that may hang and be impossible to end. */
  wait(argv: string[]): Promise<string>;
}

export function toolPath(env: System["env"]): string {
  return env.PATH ?? "/usr/sbin:/usr/bin:/sbin:/bin";
}

export function realPrograms(
  { clock, run, env }: Pick<System, "clock" | "run" | "env">,
  stopping: AbortSignal,
): Programs {
  // The agent's own environment would hand the program systemd's notification socket.
  const commandOf = (argv: string[]): Command => ({ argv, env: { PATH: toolPath(env) }, maxOutputBytes: 64 << 10 });
  function attempt(
    argv: string[],
    parent: AbortSignal,
    timeoutMs: number,
    onStderr?: (text: string) => void,
  ): Promise<Outcome> {
    const late = (): Error => new Error(`${argv[0]} did not finish in ${formatDuration(timeoutMs)}`);
    return withDeadline(clock, timeoutMs, parent, late, (signal) => run(commandOf(argv), signal, onStderr));
  }
  const tool: Tool = async (argv) => {
    let complaint = "";
    const { exit, stdout } = await attempt(argv, stopping, TIMEOUT_MS, (text) => {
      complaint = (complaint + text).slice(0, 1000);
    });
    if (exit !== 0) throw new Error(`${argv[0]} failed: ${complaint.trim() || `exit ${exit}`}`);
    return stdout;
  };
  return {
    tool,
    output: async (argv, signal, timeoutMs = TIMEOUT_MS) => (await attempt(argv, signal, timeoutMs)).stdout,
    wait: async (argv) => (await run(commandOf(argv), stopping)).stdout,
  };
}
