/** The released limpet, for tests of upgrades, rollbacks and stored files. */
import { mkdir, mkdtemp, rename, rm } from "node:fs/promises";
import { join } from "node:path";
import { REPOSITORY } from "../../build/compile.ts";
import { must, run } from "./process.ts";
import { cacheDir } from "./tools.ts";

/** Version 0.1.0. */
const RELEASED_COMMIT = "9790ecb7118e8cbe4629ece4f1aac4b52a66e885";

/** The path of its binary, which is built once, from this repository's history and by its own build script. */
export async function releasedBinary(): Promise<string> {
  const binary = join(cacheDir(), `released-${RELEASED_COMMIT.slice(0, 7)}-${process.arch}`, "limpet");
  if (await Bun.file(binary).exists()) return binary;
  if ((await run(["git", "cat-file", "-e", RELEASED_COMMIT], { cwd: REPOSITORY })).exitCode !== 0) {
    throw new Error(`this clone lacks the released commit ${RELEASED_COMMIT}. Run: git fetch --unshallow`);
  }
  await mkdir(join(binary, ".."), { recursive: true });
  const stage = await mkdtemp(join(binary, "../.stage-"));
  try {
    await must(["git", "archive", "--output", join(stage, "source.tar"), RELEASED_COMMIT], { cwd: REPOSITORY });
    await must(["tar", "-xf", "source.tar"], { cwd: stage });
    await must(["sh", "build/bootstrap.sh", "build/compile.ts"], { cwd: stage, timeoutMs: 600_000 });
    await rename(join(stage, "dist/limpet"), binary);
  } finally {
    await rm(stage, { recursive: true, force: true });
  }
  return binary;
}
