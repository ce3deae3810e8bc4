import { expect, test } from "bun:test";
import { mkdir, rm } from "node:fs/promises";
import { LastGoodConfig } from "../../../src/agent/last-good-config.ts";
import { parseArguments } from "../../../src/config/arguments.ts";
import { damageIn } from "../../../src/config/damage.ts";
import { SETTING_FLAGS } from "../../../src/config/settings.ts";
import { realSystem } from "../../../src/system/system.ts";
import { tempDir } from "../../support/cleanup.ts";

const GOOD = `# The harbour's sensors
metered: true
nodeLabels: {site: harbour}
staticPodPath: /etc/manifests
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
maxPods: 25
logging: {format: json}
`;

/** A device with a pod, which has been Ready with `GOOD` and one drop-in. */
async function device() {
  const dir = tempDir();
  const [config, dropIn] = [`${dir}/config.yaml`, `${dir}/conf.d/10.conf`];
  await Bun.write(config, GOOD);
  await Bun.write(dropIn, "podsPerCore: 12\n");
  await mkdir(`${dir}/checkpoint/pod`, { recursive: true });
  const open = (flags = [], env = {}) =>
    new LastGoodConfig(
      parseArguments(
        [`--config=${config}`, `--config-dir=${dir}/conf.d`, `--root-dir=${dir}`, ...flags],
        SETTING_FLAGS,
      ),
      {
        ...realSystem(),
        env: { LIMPET_LAST_GOOD_CONFIG: `${dir}/good.yaml`, ...env },
      },
    );
  const first = open([], { HTTPS_PROXY: "http://old", VAULT_ADDR: "https://old", INVOCATION_ID: "1" });
  await first.start(async () => {});
  await first.store();
  return { dir, config, dropIn, open, start: () => open().start(async (setup) => setup) };
}

test("wherever the file is cut, the settings of the pods stay", async () => {
  const { config, start } = await device();
  const accepted = [];
  for (let length = 0; length < GOOD.length; length++) {
    await Bun.write(config, GOOD.slice(0, length));
    const { settings, refusal } = await start();
    expect(settings).toMatchObject({
      staticPodPath: "/etc/manifests",
      maxPods: 25,
      containerRuntimeEndpoint: "/run/containerd/containerd.sock",
    });
    if (!refusal) accepted.push(GOOD.slice(length));
  }
  expect(accepted).toEqual(["logging: {format: json}\n", "\n"]);
});

test.each([
  ["a value", GOOD.replace("harbour}", "quay}")],
  ["its comment", GOOD.replace("sensors", "cameras")],
  ["a removed line", GOOD.replace("metered: true\n", "")],
  ["a new line", GOOD.replace("maxPods", "podsPerCore: 3\n# As many as fit\nmaxPods")],
])("a file that differs by %s is used whole, and not once a cut has taken a setting of the pods", async (_, edited) => {
  const { config, start } = await device();
  for (let length = 0; length < edited.length; length++) {
    await Bun.write(config, edited.slice(0, length));
    expect((await start()).settings).toMatchObject({ staticPodPath: "/etc/manifests", maxPods: 25 });
  }
  await Bun.write(config, edited);
  expect((await start()).refusal).toBeUndefined();
});

test("thresholds of eviction that a cut has taken are missed only where pods run", () => {
  const damage = (head) =>
    damageIn(
      { path: "file", bytes: Buffer.from(head) },
      Buffer.from(`${head}evictionHard:\n  memory.available: 1Mi\n`),
    );
  expect(damage(GOOD)?.message).toContain("has lost evictionHard");
  expect(damage("metered: true\n")).toBeUndefined();
});

test("a shortened file is believed once it ends with three dots, as the remedy says", async () => {
  const { config, start } = await device();
  const shortened = GOOD.slice(0, GOOD.indexOf("maxPods"));
  await Bun.write(config, shortened);
  expect((await start()).refusal.remedy).toContain('add "..." as its last line');
  await Bun.write(config, `${shortened}...\n`);
  expect((await start()).refusal).toBeUndefined();
});

test.each([
  ["one newline", "\n", "empty"],
  ["another comment", "# later\n", "empty"],
  ["other settings and no runtime", "maxPods: 3\n", "holds pods"],
])("a file of %s is refused", async (_, text, why) => {
  const { config, start } = await device();
  await Bun.write(config, text);
  expect(await start()).toMatchObject({
    settings: { maxPods: 25 },
    refusal: { message: expect.stringContaining(why) },
  });
});

test("a runtime that is set to nothing is meant", async () => {
  const { config, start } = await device();
  await Bun.write(config, 'containerRuntimeEndpoint: ""\n');
  const { settings, refusal } = await start();
  expect([settings.containerRuntimeEndpoint, refusal]).toEqual([undefined, undefined]);
});

test.each(["podsPerCore: 1", "podsPerCoer: 3\n", ""])(
  "a drop-in that becomes %j gives way to the last good one",
  async (text) => {
    const { dropIn, start } = await device();
    await Bun.write(dropIn, text);
    expect(await start()).toMatchObject({ settings: { podsPerCore: 12 }, refusal: { code: "config-invalid" } });
  },
);

test("a drop-in may be removed", async () => {
  const { dropIn, start } = await device();
  await rm(dropIn);
  expect((await start()).settings.podsPerCore).toBe(0);
});

test("a failed trial brings back the last good flags and proxy", async () => {
  const config = (await device()).open(["--hostname-override=typo"], { https_proxy: "http://new" });
  expect((await config.start(async (setup) => setup)).settings.nodeName).toBe("typo");
  config.failTrial("no answer");
  const { settings, env, refusal } = await config.start(async (setup) => setup);
  expect([settings.hostnameOverride, env.HTTPS_PROXY, env.https_proxy]).toEqual([undefined, "http://old", undefined]);
  expect(refusal.message).toContain("no answer");
});

test("a changed variable is on trial, and what systemd tells each run is not", async () => {
  const { open } = await device();
  const fallbackWith = async (VAULT_ADDR) => {
    const config = open([], { HTTPS_PROXY: "http://old", VAULT_ADDR, INVOCATION_ID: "2" });
    await config.start(async () => {});
    return config.fallback();
  };
  expect(await fallbackWith("https://old")).toBeUndefined();
  expect((await fallbackWith("https://typo")).env).toMatchObject({ VAULT_ADDR: "https://old", INVOCATION_ID: "2" });
});
