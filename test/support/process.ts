/** Child processes that cannot outlive the run. */
import { chmodSync } from "node:fs";
import { atExit, tempDir } from "./cleanup.ts";

// This machine may be a node itself. Below this folder, limpet finds no config, state or running agent of the machine's.
const PREFIX = tempDir("prefix");
chmodSync(PREFIX, 0o755);
process.env.LIMPET_PREFIX = PREFIX;

export interface SpawnOptions {
  cwd?: string;
  /** The whole environment. Default: this process's. */
  env?: Record<string, string | undefined>;
  stdin?: string | Uint8Array;
}

export interface RunOptions extends SpawnOptions {
  /** The command is killed after this long. Default: 2 minutes. */
  timeoutMs?: number;
}

export interface Result {
  /** 128 + the signal's number if a signal ended it. */
  exitCode: number;
  stdout: string;
  stderr: string;
  durationMs: number;
}

/** The kernel kills such a child even if this process gets SIGKILL. */
const SETPRIV = [Bun.which("setpriv") ?? "setpriv", "--pdeathsig", "KILL"];
const TETHER = Bun.spawnSync(["env", ...SETPRIV, "true"]).success ? SETPRIV : [];

/** A running program, with its output kept in memory. */
export class Child {
  stdout = "";
  stderr = "";
  /** Both streams, in order of arrival. */
  output = "";
  pid: number;
  /** The exit code, once the output is complete. */
  readonly exited: Promise<number>;
  readonly #process: Bun.Subprocess;

  constructor(command: string[], options: SpawnOptions = {}) {
    const child = Bun.spawn([...TETHER, ...command], {
      cwd: options.cwd,
      env: options.env ?? process.env,
      stdio: [options.stdin === undefined ? "ignore" : Buffer.from(options.stdin), "pipe", "pipe"],
    });
    this.#process = child;
    this.pid = child.pid;
    const forget = atExit(() => child.kill("SIGKILL"));
    const drained = Promise.all([this.#collect(child.stdout, "stdout"), this.#collect(child.stderr, "stderr")]);
    this.exited = child.exited.then(async (code) => {
      forget();
      // A grandchild may hold the pipes open for ever.
      await Promise.race([drained, new Promise((resolve) => setTimeout(resolve, 1000).unref())]);
      return code;
    });
  }

  async #collect(stream: ReadableStream<Uint8Array>, name: "stdout" | "stderr"): Promise<void> {
    const decoder = new TextDecoder();
    for await (const chunk of stream) {
      const text = decoder.decode(chunk, { stream: true });
      this[name] += text;
      this.output += text;
    }
  }

  get running(): boolean {
    return this.#process.exitCode === null && this.#process.signalCode === null;
  }

  signal(signal: NodeJS.Signals): void {
    this.#process.kill(signal);
  }

  /** Sends the signal and returns the exit code. */
  stop(signal: NodeJS.Signals = "SIGKILL"): Promise<number> {
    this.signal(signal);
    return this.exited;
  }
}

/** Runs a command to its end, whatever its exit code. */
export async function run(command: string[], options: RunOptions = {}): Promise<Result> {
  const started = performance.now();
  const child = new Child(command, options);
  const timer = setTimeout(() => child.signal("SIGKILL"), options.timeoutMs ?? 120_000);
  const exitCode = await child.exited;
  clearTimeout(timer);
  return { exitCode, stdout: child.stdout, stderr: child.stderr, durationMs: performance.now() - started };
}

/** Runs a command that must succeed, and returns its standard output. */
export async function must(command: string[], options: RunOptions = {}): Promise<string> {
  const { exitCode, stdout, stderr } = await run(command, options);
  if (exitCode === 0) return stdout;
  // What precedes nsenter only leads into a throw-away machine.
  const shown = command.slice(Math.max(0, command.indexOf("nsenter")));
  throw new Error(`${shown.join(" ")} exited with ${exitCode}:\n${stderr}${stdout}`);
}

/** An environment without the developer's proxies, kubeconfig, Bun settings or limpet. */
export function plainEnv(extra: Record<string, string | undefined> = {}): Record<string, string | undefined> {
  return { PATH: `${process.env.PATH}:/usr/sbin:/sbin`, HOME: process.env.HOME, LIMPET_PREFIX: PREFIX, ...extra };
}

export function lastLines(text: string, count = 30): string {
  return text.trimEnd().split("\n").slice(-count).join("\n");
}
