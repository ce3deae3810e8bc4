import { readFile, writeFile } from "node:fs/promises";

const FILE = "/proc/self/oom_score_adj";
/** The kubelet's: lower than any pod's. */
const USUAL = -999;

/**
 * Makes this process the last that the kernel kills for memory. With no `score`, one that a service manager has set
 * stays. Only root may lower it, and the agent runs all the same if the kernel refuses.
 */
export async function adjustOomScore(score: number | undefined): Promise<void> {
  try {
    if (score !== undefined || Number(await readFile(FILE, "utf8")) === 0)
      await writeFile(FILE, String(score ?? USUAL));
  } catch {}
}
