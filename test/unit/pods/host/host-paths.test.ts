import { expect, test } from "bun:test";
import { mkdir, realpath, symlink } from "node:fs/promises";
import { join } from "node:path";
import { missingMount } from "../../../../src/pods/host/host-paths.ts";
import { tempDir } from "../../../support/cleanup.ts";

test("a path is on a missing disk if fstab lists a mount point above it that is not mounted", async () => {
  const top = await realpath(tempDir("fstab"));
  const disk = join(top, "my disk");
  await mkdir(disk);
  await symlink(disk, join(top, "link"));
  const fstab = join(top, "fstab");
  const lines = [
    `# /dev/sdb1 ${top} ext4 defaults`,
    "/dev/root / ext4 defaults 0 1",
    "proc /proc proc defaults",
    "/swap none swap sw",
    `  UUID=1\t${top}/my\\040disk/\text4\tnofail`,
  ];
  await Bun.write(fstab, lines.join("\r\n"));
  for (const path of [disk, `${disk}/not/yet`, `${top}/link/data`]) expect(await missingMount(path, top)).toBe(disk);
  for (const path of [top, `${disk}2`, "/proc/sys"]) expect(await missingMount(path, top)).toBeUndefined();
  expect(await missingMount(disk, join(top, "none"))).toBeUndefined();
});

test("a path is on a missing disk if an enabled mount unit above it is not mounted", async () => {
  const top = await realpath(tempDir("units"));
  const unitOf = (path) => `${path.slice(1).replaceAll("-", "\\x2d").replaceAll("/", "-")}.mount`;
  for (const unit of [`local-fs.target.wants/${unitOf(`${top}/usb-disk`)}`, unitOf(`${top}/disabled`)])
    await Bun.write(join(top, "systemd/system", unit), "");
  expect(await missingMount(`${top}/usb-disk/data`, top)).toBe(`${top}/usb-disk`);
  expect(await missingMount(`${top}/disabled/data`, top)).toBeUndefined();
});
