import { expect, test } from "bun:test";
import { dirname, join } from "node:path";
import { REPOSITORY } from "../../../build/compile.ts";

const WORKLOAD_CODE = /^src\/(pods|cri|server|grpc|gateway\/device)\//;
/** The only ways in. The first is taken when a runtime is set, and the others by `--once` and `limpet gateway`. */
const GATES = [
  "src/agent/start-workloads.ts > src/agent/start-pods.ts",
  "src/cli/once.ts > src/cri/client.ts",
  "src/doctor/diagnosis.ts > src/doctor/host-checks.ts",
  "src/doctor/diagnosis.ts > src/doctor/gateway-check.ts",
  "src/cli/gateway.ts > src/gateway/cluster/gateway.ts",
];

/** The workload code that src/main.ts leads to by any import, static or dynamic, but for the dynamic ones that are closed. */
async function reachable(closed: (gate: string) => boolean): Promise<string[]> {
  const transpiler = new Bun.Transpiler({ loader: "ts" });
  const files = new Set(["src/main.ts"]);
  for (const file of files) {
    for (const { kind, path } of transpiler.scanImports(await Bun.file(join(REPOSITORY, file)).text())) {
      const target = join(dirname(file), path);
      const isClosed = kind === "dynamic-import" && closed(`${file} > ${target}`);
      if (/^\..*\.ts$/.test(path) && !isClosed) files.add(target);
    }
  }
  return [...files].filter((file) => WORKLOAD_CODE.test(file)).sort();
}

test("with a runtime, the code for monitoring, devices, claims and a shutdown waits for its first use", async () => {
  const files = await reachable((gate) => !/> src\/(cli\/run|agent\/start-pods|server\/server)\.ts$/.test(gate));
  const later =
    /monitoring\/|stats\/|devices\/(?!devices|source)|volumes\/claim\.|server-connection|persistent-volume|ownership|file-systems|shutdown/;
  expect(files).toEqual(expect.arrayContaining(["src/pods/pods.ts", "src/server/routes.ts"]));
  expect(files.filter((file) => later.test(file))).toEqual([]);
});

test("without a runtime, the only code for pods that can be loaded is what turns them away", async () => {
  expect(await reachable((gate) => GATES.includes(gate))).toEqual([
    "src/pods/admission/rejections.ts",
    "src/pods/no-runtime.ts",
    "src/pods/pod-api.ts",
  ]);
  expect(await reachable(() => false)).toContain("src/server/server.ts");
});
