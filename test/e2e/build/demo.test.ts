import { expect, test } from "bun:test";
import { readdir } from "node:fs/promises";
import { REPOSITORY } from "../../../build/compile.ts";
import { binary } from "../../support/agent.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Child, must, run } from "../../support/process.ts";
import { program } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

/** The demo keeps its files under TMPDIR, and every process that it starts names one of them. */
async function start(...args) {
  const TMPDIR = tempDir("demo");
  const env = { ...process.env, TMPDIR, LIMPET_BINARY: await binary(), LIMPET_KEEP_FILES: "" };
  const demo = new Child(["sh", "build/bootstrap.sh", "build/demo.ts", ...args], { cwd: REPOSITORY, env });
  const processes = async () => (await run(["sh", "-c", "cat /proc/[0-9]*/cmdline"])).stdout.includes(TMPDIR);
  return { demo, processes, files: () => readdir(TMPDIR) };
}

test.concurrent("the demo shows a recovery and a rotation, exits 0 and leaves nothing behind", async () => {
  const { demo, processes, files } = await start();
  const exitCode = await demo.exited;
  expect(demo.output).toMatch(
    /demo-device +Ready[\s\S]*Recovered [\d.]+ s after[\s\S]*Approved,Issued[\s\S]*demo-device +Ready/,
  );
  expect([exitCode, await processes(), await files()]).toEqual([0, false, []]);
}, 240_000);

test.concurrent("with --keep, kubectl can use the cluster until Ctrl-C cleans it up", async () => {
  const { demo, processes, files } = await start("--keep");
  await until("the instructions", () => demo.stdout.includes("Ctrl-C") || !demo.running, { timeoutMs: 200_000 });
  expect(demo.output).toContain("export KUBECONFIG=");
  const kubeconfig = demo.stdout.match(/export KUBECONFIG=(\S+)/)[1];
  const nodes = await must([
    await program("kubectl"),
    "--kubeconfig",
    kubeconfig,
    "--cache-dir",
    tempDir(),
    "get",
    "nodes",
  ]);
  expect([nodes, await processes()]).toEqual([expect.stringMatching(/demo-device +Ready/), true]);
  expect(await demo.stop("SIGINT")).toBe(0);
  await until("its processes to end", async () => !(await processes()));
  expect(await files()).toEqual([]);
}, 240_000);
