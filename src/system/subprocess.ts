import { writeFileSync } from "node:fs";
import { abortable } from "./async.ts";

export interface Command {
  /** The program and its arguments. No shell reads them. */
  argv: string[];
  env?: Record<string, string | undefined>;
  /** Its standard input. */
  input?: string;
  /** The most that is read from standard output. */
  maxOutputBytes: number;
}

export interface Outcome {
  /** The exit code, or the name of the signal that ended it. */
  exit: number | string;
  stdout: string;
  /** It wrote more than `maxOutputBytes`, and was ended for it. */
  overflowed: boolean;
}

/**
 * Runs a program to its end. An abort ends its whole process group and rejects.
 * `onStderr` gets standard error as it comes, so that a caller still has it after an abort.
 */
export type Run = (command: Command, signal: AbortSignal, onStderr?: (text: string) => void) => Promise<Outcome>;

/** How long a child that the program left behind may hold its pipes open. */
const PIPE_GRACE_MS = 250;

export async function runProgram(
  command: Command,
  signal: AbortSignal,
  onStderr?: (text: string) => void,
): Promise<Outcome> {
  signal.throwIfAborted();
  const [program = "", ...args] = command.argv;
  // As in Go, the program is looked for on our own PATH, though `env` may give it another.
  const child = Bun.spawn([Bun.which(program) ?? program, ...args], {
    env: command.env,
    stdin: command.input === undefined ? "ignore" : Buffer.from(command.input),
    stdout: "pipe",
    stderr: "pipe",
    detached: true,
  });
  const killGroup = (): void => {
    try {
      process.kill(-child.pid, "SIGKILL");
    } catch {
      // The group is already empty.
    }
  };
  const stdout = child.stdout.getReader();
  const stderr = child.stderr.getReader();
  const chunks: Uint8Array[] = [];
  let size = 0;
  const readStdout = async (): Promise<void> => {
    for (let part = await stdout.read(); !part.done; part = await stdout.read()) {
      size += part.value.length;
      if (size > command.maxOutputBytes) return killGroup();
      chunks.push(part.value);
    }
  };
  const readStderr = async (): Promise<void> => {
    const decoder = new TextDecoder();
    for (let part = await stderr.read(); !part.done; part = await stderr.read()) {
      onStderr?.(decoder.decode(part.value, { stream: true }));
    }
  };
  const drained = Promise.allSettled([readStdout(), readStderr()]);
  try {
    await abortable(child.exited, signal);
    await Promise.race([drained, Bun.sleep(PIPE_GRACE_MS)]);
  } catch (error) {
    killGroup();
    throw error;
  } finally {
    void Promise.allSettled([stdout.cancel(), stderr.cancel()]);
  }
  return {
    exit: child.signalCode ?? child.exitCode ?? 0,
    stdout: Buffer.concat(chunks).toString(),
    overflowed: size > command.maxOutputBytes,
  };
}

/** systemd kills all that is in a service's cgroup when the service ends. It goes by one of these hierarchies. */
function leaveService(pid: number): void {
  for (const hierarchy of ["", "/unified", "/systemd"]) {
    try {
      writeFileSync(`/sys/fs/cgroup${hierarchy}/cgroup.procs`, `${pid}`, { flag: "r+" });
    } catch {
      // The device has another layout.
    }
  }
}

/** Keeps a descriptor open in another process, until the result is called or the time is up. */
export function holdOpen(fd: number, timeoutMs: number): () => void {
  try {
    const argv = [Bun.which("sleep") ?? "/bin/sleep", `${Math.ceil(timeoutMs / 1000)}`];
    const holder = Bun.spawn(argv, { env: {}, stdio: [fd, "ignore", "ignore"], detached: true });
    holder.unref();
    if (process.env.INVOCATION_ID) leaveService(holder.pid);
    return () => holder.kill("SIGKILL");
  } catch {
    // A device that is out of processes is still served, only without this guard.
    return () => {};
  }
}
