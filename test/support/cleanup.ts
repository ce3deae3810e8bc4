/** Whatever the harness starts or creates is undone at the end of the run, also on Ctrl-C. */
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { constants, tmpdir } from "node:os";
import { join } from "node:path";

const pending = new Set<() => void>();
let hooked = false;

/** Registers a synchronous step for the end of the run; the newest runs first. The result cancels it. */
export function atExit(step: () => void): () => void {
  if (!hooked) {
    hooked = true;
    process.on("exit", cleanUp);
    for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
      process.on(signal, () => process.exit(128 + constants.signals[signal]));
    }
  }
  pending.add(step);
  return () => void pending.delete(step);
}

export function cleanUp(): void {
  for (const step of [...pending].reverse()) {
    pending.delete(step);
    try {
      step();
    } catch (error) {
      console.error(`clean-up failed: ${error}`);
    }
  }
}

/** A new private folder, removed at the end of the run unless LIMPET_KEEP_FILES is set. */
export function tempDir(label = "test"): string {
  const dir = mkdtempSync(join(tmpdir(), `limpet-${label}-`));
  if (process.env.LIMPET_KEEP_FILES) return dir;
  atExit(() => {
    // Run as root with a runtime set, an agent makes its folder of pods a shared mount.
    if (readFileSync("/proc/self/mounts", "utf8").includes(` ${dir}/pods `)) Bun.spawnSync(["umount", `${dir}/pods`]);
    rmSync(dir, { recursive: true, force: true, maxRetries: 5 });
  });
  return dir;
}
