import { expect, test } from "bun:test";
import { dirname, join } from "node:path";
import { REPOSITORY } from "../../../build/compile.ts";
import { FEATURES } from "../../../src/agent/features.ts";
import { parseArguments } from "../../../src/config/arguments.ts";
import { loadSettings, SETTING_FLAGS } from "../../../src/config/settings.ts";
import { realSystem } from "../../../src/system/system.ts";
import { tempDir } from "../../support/cleanup.ts";

const RUNTIME = "--container-runtime-endpoint=/run/cri.sock";

/** The files that an agent with those flags loads at its start. */
async function loadedWith(...flags) {
  const folder = tempDir();
  await Bun.write(join(folder, "config.yaml"), "");
  const args = parseArguments([`--config=${folder}/config.yaml`, `--root-dir=${folder}`, ...flags], SETTING_FLAGS);
  const settings = await loadSettings(args, realSystem());
  const features = FEATURES.filter(({ enabled }) => enabled(settings)).map(
    ({ name }) => `src/agent/features/${name}.ts`,
  );
  const files = new Set(["src/main.ts", "src/agent/supervisor.ts", ...features]);
  const transpiler = new Bun.Transpiler({ loader: "ts" });
  for (const file of files) {
    for (const { kind, path } of transpiler.scanImports(await Bun.file(join(REPOSITORY, file)).text())) {
      if (kind === "import-statement" && /^\..*\.ts$/.test(path)) files.add(join(dirname(file), path));
    }
  }
  return [...files].sort();
}

test("without a runtime, the only code for pods that is loaded is what turns them away", async () => {
  const files = await loadedWith();
  expect(files.filter((file) => /^src\/(pods|cri|server|grpc|gateway)\//.test(file))).toEqual([
    "src/pods/admission/rejections.ts",
    "src/pods/no-runtime.ts",
    "src/pods/pod-api.ts",
  ]);
});

test.each([
  ["--pod-network=device", "src/network/rules.ts"],
  ["--gateway=a/b:1", "src/gateway/device/client.ts"],
  ["--ca-config-map=a/b", "src/identity/trust/ca-follower.ts"],
])("only %s loads %s", async (flag, file) => {
  expect(await loadedWith(RUNTIME)).not.toContain(file);
  expect(await loadedWith(RUNTIME, flag)).toContain(file);
});

test("with a runtime, the code for HTTP, monitoring, devices and claims waits for its first use", async () => {
  const files = await loadedWith(RUNTIME);
  const later = /front-end|monitoring\/|stats\/|device-manager|volumes\/claim\.|server-connection|persistent-volume/;
  expect(files).toEqual(expect.arrayContaining(["src/pods/pods.ts", "src/server/node-api.ts"]));
  expect(files.filter((file) => later.test(file))).toEqual([]);
});
