/** Runs the compiled binary. */
import { mkdir, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { stringify } from "yaml";
import { compile } from "../../build/compile.ts";
import type { Json } from "./api.ts";
import { tempDir } from "./cleanup.ts";
import { type Cluster, uniqueName } from "./cluster.ts";
import { freePort } from "./ports.ts";
import { Child, lastLines, plainEnv, type Result, type RunOptions, run } from "./process.ts";
import type { Sandbox } from "./sandbox.ts";
import { Hopeless, until } from "./wait.ts";

let compiled: Promise<string> | undefined;

/** The binary under test: LIMPET_BINARY if that is set, else dist/limpet, brought up to date. */
export function binary(): Promise<string> {
  compiled ??= process.env.LIMPET_BINARY ? Promise.resolve(resolve(process.env.LIMPET_BINARY)) : compile();
  return compiled;
}

/** Runs `limpet ARGS` to its end. `env` adds to a plain environment. */
export async function limpet(args: string[], options: RunOptions = {}): Promise<Result> {
  return run([await binary(), ...args], { ...options, env: plainEnv(options.env) });
}

export interface AgentOptions {
  /** Default: a unique one. */
  name?: string;
  /** The URL to reach the cluster by, such as a relay's. */
  server?: string;
  /** The text of ROOT/kubeconfig, or false for no file. Default: one with a new certificate for the node. */
  kubeconfig?: string | false;
  /** The contents of a config file. */
  config?: Json;
  flags?: string[];
  env?: Record<string, string | undefined>;
  cwd?: string;
  /** What to run in place of the binary under test, such as an emulator and its arguments. */
  command?: string[];
  /** Default: a new temporary folder. */
  rootDir?: string;
  /** Where to run; see `Host.startAgent`. */
  machine?: Sandbox;
}

/** One device: a root folder, a name and a health port. Its agent can be started and stopped repeatedly. */
export class Agent {
  readonly rootDir: string;
  readonly kubeconfigFile: string;
  readonly configFile: string;
  #child?: Child;
  #exposedPort?: Promise<number>;

  private constructor(
    readonly name: string,
    readonly healthPort: number,
    private readonly cluster: Cluster | undefined,
    private readonly options: AgentOptions,
  ) {
    this.rootDir = options.rootDir ?? tempDir("agent");
    this.kubeconfigFile = join(this.rootDir, "kubeconfig");
    this.configFile = join(this.rootDir, "config.yaml");
  }

  /** Writes the device's files and starts nothing. */
  static async prepare(cluster: Cluster | undefined, options: AgentOptions = {}): Promise<Agent> {
    const agent = new Agent(options.name ?? uniqueName(), await freePort(), cluster, options);
    await mkdir(agent.rootDir, { recursive: true, mode: 0o700 });
    const kubeconfig = options.kubeconfig ?? (await cluster?.nodeKubeconfig(agent.name, { server: options.server }));
    if (kubeconfig) await writeFile(agent.kubeconfigFile, kubeconfig, { mode: 0o600 });
    if (options.config) await writeFile(agent.configFile, stringify(options.config));
    return agent;
  }

  /** `await using agent = await Agent.start(cluster)`; then usually `await agent.untilReady()`. */
  static async start(cluster: Cluster | undefined, options: AgentOptions = {}): Promise<Agent> {
    return (await Agent.prepare(cluster, options)).start();
  }

  /** The flags that make a command act on this device. */
  get flags(): string[] {
    return [
      `--root-dir=${this.rootDir}`,
      `--hostname-override=${this.name}`,
      `--healthz-port=${this.healthPort}`,
      ...(this.options.config ? [`--config=${this.configFile}`] : []),
      ...(this.options.flags ?? []),
    ];
  }

  async #command(args: string[]): Promise<string[]> {
    return [...(this.options.command ?? [await binary()]), ...args];
  }

  async start(extraFlags: string[] = []): Promise<this> {
    const { env, cwd, machine } = this.options;
    const command = await this.#command([...this.flags, ...extraFlags]);
    const options = { env: plainEnv(env), cwd };
    this.#child = machine ? await machine.spawn(command, options) : new Child(command, options);
    this.#exposedPort = undefined;
    return this;
  }

  /** Runs a command for this device to its end: `run(["--once"])`, `run(["status"])`, `run(cluster.joinArgs())`. */
  async run(args: string[], options: RunOptions = {}): Promise<Result> {
    const env = plainEnv({ ...this.options.env, ...options.env });
    const command = await this.#command([...args, ...this.flags]);
    const settings = { cwd: this.options.cwd, ...options, env };
    return this.options.machine?.run(command, settings) ?? run(command, settings);
  }

  /** The latest process, for its `pid`, `exited` and `signal`. */
  get process(): Child {
    if (!this.#child) throw new Error(`${this.name} was never started`);
    return this.#child;
  }

  /** All that the latest process has printed. */
  get log(): string {
    return this.#child?.output ?? "";
  }

  /** Requests a health route. */
  async get(path: string, init?: RequestInit): Promise<{ status: number; text: string }> {
    this.#exposedPort ??= this.options.machine?.expose(this.healthPort);
    const url = `http://127.0.0.1:${(await this.#exposedPort) ?? this.healthPort}${path}`;
    const response = await fetch(url, { signal: AbortSignal.timeout(10_000), keepalive: false, ...init });
    return { status: response.status, text: await response.text() };
  }

  async status(): Promise<Json> {
    return JSON.parse((await this.get("/status")).text);
  }

  /** Like `until`, but gives up when the agent exits, and shows its log on failure. */
  until<T>(what: string, probe: () => T | Promise<T>, timeoutMs?: number): ReturnType<typeof until<T>> {
    const guarded = async (): Promise<T> => {
      if (!this.process.running) throw new Hopeless(`the agent exited with ${await this.process.exited}`);
      return probe();
    };
    return until(what, guarded, { timeoutMs, explain: () => `The log of ${this.name}:\n${lastLines(this.log)}` });
  }

  async untilHealthy(): Promise<void> {
    await this.until("/healthz to pass", async () => (await this.get("/healthz")).status === 200);
  }

  /** Waits until both the agent and the cluster say that the Node is Ready. */
  async untilReady(): Promise<void> {
    await this.until("/readyz to pass", async () => (await this.get("/readyz")).status === 200);
    await this.until("the Node to be Ready", () => this.cluster?.api.isReady(this.name) ?? true);
  }

  async untilLogged(pattern: RegExp | string): Promise<void> {
    await this.until(`${pattern} in the log`, () =>
      typeof pattern === "string" ? this.log.includes(pattern) : pattern.test(this.log),
    );
  }

  /** Waits until /status lists a problem with that code, and returns it. */
  untilProblem(code: string): Promise<Json> {
    return this.until(`the problem ${code}`, async () =>
      (await this.status()).problems.find((each: Json) => each.code === code),
    );
  }

  /** Returns the exit code. */
  async stop(signal: NodeJS.Signals = "SIGTERM"): Promise<number | undefined> {
    return this.#child?.stop(signal);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.stop("SIGKILL");
  }
}
