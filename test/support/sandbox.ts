/** What every throw-away machine has: private net, mount, pid, cgroup, uts and ipc namespaces. Needs root. */
import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { atExit, tempDir } from "./cleanup.ts";
import { uniqueName } from "./cluster.ts";
import { Forwarder } from "./forwarder.ts";
import type { Network, Wire } from "./network.ts";
import { Child, lastLines, must, plainEnv, type Result, type RunOptions, run, type SpawnOptions } from "./process.ts";
import { Hopeless, until } from "./wait.ts";

export interface SandboxOptions {
  /** The host name. Default: a unique one. */
  name?: string;
  /** Without one, the machine has only loopback. */
  network?: Network;
  /** A cap on all its processes together. Default: 2 GiB. */
  memoryBytes?: number;
}

/** A program on a throw-away machine. `pid` is its id as this process sees it, and signals go straight to it. */
class Guest extends Child {
  /** nsenter must fork to enter a pid namespace, so the program is its child. */
  async locate(): Promise<this> {
    const nsenter = this.pid;
    const found = (): number => (this.running ? childOf(nsenter) : nsenter);
    this.pid = await until("the program to start", found, { intervalMs: 2 });
    return this;
  }

  override signal(signal: NodeJS.Signals): void {
    // nsenter stops along with its child.
    if (signal === "SIGCONT") super.signal(signal);
    try {
      if (this.running) process.kill(this.pid, signal);
    } catch {
      // It has just exited.
    }
  }
}

function childOf(pid: number): number {
  return Number.parseInt(readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8"), 10);
}

function cgroupMounts(): { at: string; type: string; options: string }[] {
  const mounts = readFileSync("/proc/mounts", "utf8")
    .split("\n")
    .map((line) => line.split(" "));
  return mounts
    .map(([, at = "", type = "", options = ""]) => ({ at, type, options }))
    .filter(({ type }) => /^cgroup2?$/.test(type));
}

export abstract class Sandbox {
  /** Its disk, which outlasts a power cut. */
  readonly dir = tempDir("host");
  readonly name: string;
  readonly #wire?: Wire;
  readonly #cgroups = cgroupMounts().map(({ at, type }) => ({
    path: join(at, basename(this.dir)),
    v2: type === "cgroup2",
  }));
  #running?: { init: Child; pid: number; forwarder: Forwarder };
  #cancelCleanUp?: () => void;

  protected constructor(private readonly sandboxOptions: SandboxOptions) {
    this.name = sandboxOptions.name ?? uniqueName();
    this.#wire = sandboxOptions.network?.newWire();
  }

  /** Its link, with its address, faults and byte counters. */
  get wire(): Wire {
    if (!this.#wire) throw new Error(`${this.name} was started without a network`);
    return this.#wire;
  }

  get #up(): { init: Child; pid: number; forwarder: Forwarder } {
    if (!this.#running) throw new Error(`${this.name} is off`);
    return this.#running;
  }

  /** Powers it on, again after `powerCut`. */
  abstract boot(): Promise<void>;

  /**
   * Runs a script of this folder as process 1, with the disk's path as $1 and the cgroup mounts in $CGROUPS.
   * It must create $1/booted once commands can be run beside it.
   */
  protected async startInit(script: string): Promise<void> {
    this.#createCgroups();
    const booted = join(this.dir, "booted");
    rmSync(booted, { force: true });
    const unshare = "unshare --net --mount --pid --cgroup --uts --ipc --fork --kill-child".split(" ");
    const CGROUPS = cgroupMounts()
      .map(({ at, type, options }) => `${at} ${type} ${options}`)
      .join("\n");
    const command = this.#inCgroups([...unshare, "bash", join(import.meta.dir, script), this.dir], "");
    const init = new Child(command, { env: plainEnv({ CGROUPS, NAME: this.name }), cwd: "/" });
    const probe = (): boolean => {
      if (!init.running) throw new Hopeless("its init exited");
      return existsSync(booted);
    };
    await until(`${this.name} to boot`, probe, { intervalMs: 10, explain: () => lastLines(init.output) });
    const pid = childOf(init.pid);
    this.#running = { init, pid, forwarder: new Forwarder(pid) };
    // A version 2 cgroup can hand controllers to its children only while it holds no process itself.
    for (const { path } of this.#cgroups.filter(({ v2 }) => v2)) {
      mkdirSync(join(path, "guests"), { recursive: true });
      writeFileSync(join(path, "guests/cgroup.procs"), String(init.pid));
    }
    await this.#wire?.plug(pid);
  }

  #createCgroups(): void {
    this.#cancelCleanUp = atExit(() => this.#removeCgroups());
    for (const { path } of this.#cgroups) {
      mkdirSync(path, { recursive: true });
      const set = (file: string, value: () => string): void => {
        if (existsSync(join(path, file))) writeFileSync(join(path, file), value());
      };
      for (const file of ["cpuset.cpus", "cpuset.mems"]) {
        if (existsSync(join(path, "..", file))) set(file, () => readFileSync(join(path, "..", file), "utf8"));
      }
      for (const file of ["memory.limit_in_bytes", "memory.max"]) {
        set(file, () => String(this.sandboxOptions.memoryBytes ?? 2 ** 31));
      }
    }
  }

  /** A cgroup can go only once its last process has, which takes a moment after the kill. */
  #removeCgroups(): void {
    for (let attempt = 0; attempt < 300; attempt++) {
      const left = this.#cgroups.map(({ path }) => path).filter(existsSync);
      if (left.length === 0 || Bun.spawnSync(["find", ...left, "-depth", "-type", "d", "-delete"]).success) return;
      Bun.sleepSync(50);
    }
    throw new Error(`the cgroups of ${this.name} are still busy`);
  }

  #inCgroups(command: string[], v2Leaf: string): string[] {
    const paths = this.#cgroups.map(({ path, v2 }) => (v2 ? join(path, v2Leaf) : path));
    const script = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"';
    return ["sh", "-ec", script, "-", ...paths, "--", ...command];
  }

  /** Prefixes a command so that it runs on this machine. */
  wrap(command: string[], cwd = "/"): string[] {
    const enter = ["nsenter", "-t", String(this.#up.pid), "-n", "-m", "-p", "-C", "-u", "-i", "env", "-C", cwd];
    // This machine has files of its own, so limpet may use its usual places.
    enter.push("-u", "LIMPET_PREFIX");
    return this.#inCgroups([...enter, ...command], "guests");
  }

  /** Starts a program on this machine. */
  spawn(command: string[], { cwd, ...options }: SpawnOptions = {}): Promise<Child> {
    return new Guest(this.wrap(command, cwd), { env: plainEnv(), ...options }).locate();
  }

  /** Runs a command on this machine to its end, whatever its exit code. */
  run(command: string[], { cwd, ...options }: RunOptions = {}): Promise<Result> {
    return run(this.wrap(command, cwd), { env: plainEnv(), ...options });
  }

  /** Runs a command that must succeed, and returns its output. */
  must(command: string[], { cwd, ...options }: RunOptions = {}): Promise<string> {
    return must(this.wrap(command, cwd), { env: plainEnv(), ...options });
  }

  /** Runs a script that must succeed, and returns its output, trimmed. */
  async sh(script: string): Promise<string> {
    return (await this.must(["sh", "-ec", script])).trim();
  }

  /** Where this process finds a file of the running machine. Absolute symbolic links do not resolve through it. */
  path(inside: string): string {
    return join(`/proc/${this.#up.pid}/root`, inside);
  }

  /** A loopback port of this process that leads to a port on this machine, until its next power cut. */
  expose(port: number, host = "127.0.0.1"): Promise<number> {
    return this.#up.forwarder.expose({ host, port });
  }

  /** Processes, mounts and cgroups vanish. Files stay, even those that were not synced. */
  async powerCut(): Promise<void> {
    if (!this.#running) return;
    const { init, pid, forwarder } = this.#running;
    this.#running = undefined;
    if (init.running) process.kill(pid, "SIGKILL");
    await Promise.all([init.exited, forwarder.stop()]);
    this.#removeCgroups();
    this.#cancelCleanUp?.();
  }

  async reboot(): Promise<void> {
    await this.powerCut();
    await this.boot();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.powerCut();
  }
}
