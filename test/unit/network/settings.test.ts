import { expect, test } from "bun:test";
import { join } from "node:path";
import { parseArguments } from "../../../src/config/arguments.ts";
import { loadSettings, SETTING_FLAGS } from "../../../src/config/settings.ts";
import { realSystem } from "../../../src/system/system.ts";
import { tempDir } from "../../support/cleanup.ts";

async function settingsWith(...flags) {
  const folder = tempDir();
  await Bun.write(join(folder, "config.yaml"), "containerRuntimeEndpoint: /run/cri.sock");
  const args = parseArguments([`--config=${folder}/config.yaml`, `--root-dir=${folder}`, ...flags], SETTING_FLAGS);
  return loadSettings(args, realSystem());
}

test.each([
  [[], ["172.16.213.1"]],
  [["--cluster-dns=10.96.0.10"], ["10.96.0.10"]],
  [["--cluster-dns=10.96.0.10", "--pod-cidr=FD00:7:0::9/64"], ["fd00:7::1"]],
])("with %j pods get a name server that they can reach", async (flags, expected) => {
  expect((await settingsWith("--pod-network=device", ...flags)).clusterDNS).toEqual(expected);
});

test.each([
  ["10.0.0.0", "not a range"],
  ["10.0.0.0/31", "too large or too small"],
  ["127.0.0.0/24", "reserved"],
  ["10.1.0.0/24,10.2.0.0/24", "two ranges of one family"],
])("--pod-cidr=%s is refused", async (range, why) => {
  await expect(settingsWith("--pod-network=device", `--pod-cidr=${range}`)).rejects.toThrow(why);
});

test.each(["10.0.0.0", "{ a: b }"])(
  "a kubelet's podCIDR: %s is warned of under cni, and refused under device",
  async (range) => {
    const file = join(tempDir(), "kubelet.yaml");
    await Bun.write(file, `kind: KubeletConfiguration\npodCIDR: ${range}`);
    expect((await settingsWith(`--config=${file}`)).notHonoured).toEqual([
      expect.stringContaining("podCIDR has no effect"),
    ]);
    await expect(settingsWith(`--config=${file}`, "--pod-network=device")).rejects.toThrow(`${file}: podCIDR`);
  },
);

test.each(["10.1.0.0/24", "10.1.0.0"])("--pod-cidr=%s with no effect is warned of", async (range) => {
  expect((await settingsWith(`--pod-cidr=${range}`)).notHonoured).toEqual([
    expect.stringContaining("--pod-cidr has no effect"),
  ]);
});
