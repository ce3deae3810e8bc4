import type { KeyObject } from "node:crypto";
import { basename } from "node:path";
import type { Random } from "./backoff.ts";
import { type Clock, realClock } from "./clock.ts";
import { type Disk, realDisk } from "./disk.ts";
import { generateKey } from "./keys.ts";
import { type Machine, realMachine } from "./machine.ts";
import { type Run, runProgram } from "./subprocess.ts";

/** Everything outside the process, other than the network. A simulation passes its own. */
export interface System {
  clock: Clock;
  /** For jitter. Never for keys. */
  random: Random;
  /** A new P-256 private key. */
  generateKey(): KeyObject;
  disk: Disk;
  machine: Machine;
  run: Run;
  env: Record<string, string | undefined>;
  /** The name that the program was started by, such as `kubelet` through a link. */
  invokedAs?: string;
  stdout(text: string): void;
  stderr(text: string): void;
  /**
   * For after each stage of the start. What lasts then fills the place of that stage's garbage, and pins no further pages.
   * It takes a few milliseconds.
   */
  collectGarbage(): void;
}

export function realSystem(): System {
  const disk = realDisk();
  return {
    clock: realClock(),
    random: Math.random,
    generateKey,
    disk,
    machine: realMachine(disk),
    run: runProgram,
    env: process.env,
    invokedAs: basename(process.argv0),
    stdout: (text: string): void => void process.stdout.write(text),
    stderr: (text: string): void => void process.stderr.write(text),
    collectGarbage: () => void Bun.gc(true),
  };
}
