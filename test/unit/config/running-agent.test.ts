import { expect, test } from "bun:test";
import { chown, mkdir, readFile } from "node:fs/promises";
import { resolve } from "node:path";
import { NO_ARGUMENTS, parseArguments } from "../../../src/config/arguments.ts";
import { announceAgent, healthAddressOf, loadAgentSettings } from "../../../src/config/running-agent.ts";
import { SETTING_FLAGS } from "../../../src/config/settings.ts";
import { realSystem } from "../../../src/system/system.ts";
import { tempDir } from "../../support/cleanup.ts";
import { lacksRoot } from "../../support/tools.ts";

/** A device on which this process has announced itself once for each command line. */
async function device(...commands) {
  const prefix = tempDir("prefix");
  const system = { ...realSystem(), env: { LIMPET_PREFIX: prefix } };
  for (const command of commands) {
    const [invokedAs, ...flags] = command.split(" ");
    const health = { healthzBindAddress: "127.0.0.2", healthzPort: 7 };
    await announceAgent(parseArguments(flags, SETTING_FLAGS), { ...system, invokedAs }, health);
  }
  const found = () => loadAgentSettings(NO_ARGUMENTS, system);
  return { prefix, system, found, rootDir: async () => (await found()).settings.rootDir.replace(prefix, "") };
}

test("a command takes the agent's flags, with relative paths from the agent's folder", async () => {
  const { found } = await device("limpet --kubeconfig=kubelet.conf --resolv-conf=");
  expect((await found()).settings).toMatchObject({ kubeconfig: resolve("kubelet.conf"), resolvConf: "" });
});

test("a command takes the agent's environment", async () => {
  expect((await (await device("limpet")).found()).env.PATH).toBe(process.env.PATH);
});

test("an agent with a state folder of its own is taken only if the device has no other", async () => {
  const [first, second] = ["limpet --root-dir=/a", "limpet --root-dir=/b"];
  const alone = await device(first);
  expect(await alone.rootDir()).toBe("/a");
  await mkdir(`${alone.prefix}/var/lib/limpet`, { recursive: true });
  expect(await alone.rootDir()).toBe("/var/lib/limpet");
  expect(await (await device(first, second)).rootDir()).toBe("/var/lib/limpet");
  expect(await (await device(first, "kubelet --root-dir=/k")).rootDir()).toBe("/k");
});

test("the record of an agent that has gone is passed over", async () => {
  const { prefix, found } = await device("limpet --max-pods=7");
  const path = `${prefix}/run/limpet/agent.json`;
  await Bun.write(path, JSON.stringify({ ...JSON.parse(await readFile(path, "utf8")), commandLine: "other" }));
  expect((await found()).settings.maxPods).toBe(110);
});

test.skipIf(lacksRoot("another user's files"))("the flags of another unprivileged user are not taken", async () => {
  const { prefix, found } = await device("limpet --max-pods=7");
  await chown(`${prefix}/run/limpet/agent.json`, 65534, 65534);
  expect((await found()).settings.maxPods).toBe(110);
});

test("the running agent's health port is found though the config file has a mistake", async () => {
  const { prefix, system } = await device("limpet");
  await Bun.write(`${prefix}/etc/limpet/config.yaml`, "meterd: true\n");
  expect(await healthAddressOf(NO_ARGUMENTS, system)).toEqual({ healthzBindAddress: "127.0.0.2", healthzPort: 7 });
});
