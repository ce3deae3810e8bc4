import { describe, expect, spyOn, test } from "bun:test";
import * as fs from "node:fs/promises";
import { mkdir, readdir, readFile, readlink, rm, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { RealCgroups } from "../../../../src/pods/host/cgroups.ts";
import { cgroupPath, type ProjectedFile } from "../../../../src/pods/host/host.ts";
import { checkHostPath } from "../../../../src/pods/host/host-paths.ts";
import { bindSubPath } from "../../../../src/pods/host/mounts.ts";
import { giveToGroup } from "../../../../src/pods/host/ownership.ts";
import { project } from "../../../../src/pods/host/projection.ts";
import { removeTree } from "../../../../src/pods/host/removal.ts";
import { realHost } from "../../../../src/pods/real-host.ts";
import { realSystem } from "../../../../src/system/system.ts";
import { tempDir } from "../../../support/cleanup.ts";

const file = (path: string, text?: string): ProjectedFile => ({
  path,
  data: text,
  mode: 0o644,
});
const visible = async (volume: string): Promise<string[]> =>
  (await readdir(volume)).filter((name) => !name.startsWith("..")).sort();

describe("a projected volume", () => {
  test("is swapped whole, keeps a file that cannot be had, and is not rewritten for nothing", async () => {
    const volume = tempDir("volume");
    await project(volume, [file("old", "1"), file("token", "t")], undefined);
    await project(volume, [file("a/b", "2"), file("token"), file("never")], undefined);
    const version = await readlink(join(volume, "..data"));
    expect((await readdir(volume)).sort()).toEqual([version, "..data", "a", "token"]);
    expect([await readFile(join(volume, "a/b"), "utf8"), await readFile(join(volume, "token"), "utf8")]).toEqual([
      "2",
      "t",
    ]);
    await project(volume, [file("a/b", "2"), file("token", "t")], undefined);
    expect(await readlink(join(volume, "..data"))).toBe(version);
  });

  test("is mended after a power cut that lost its files", async () => {
    const volume = tempDir("volume");
    await project(volume, [file("a", "1")], undefined);
    await rm(join(volume, await readlink(join(volume, "..data"))), { recursive: true });
    await symlink("..gone", join(volume, "..data_tmp"));
    await project(volume, [file("a", "1")], undefined);
    expect([await readFile(join(volume, "a"), "utf8"), (await readdir(volume)).length]).toEqual(["1", 3]);
  });

  test.each(["../x", "/x", "a/../../x", "..data", "./..data/x", ".", ""])(
    "refuses the path %j, and stays as it was",
    async (path) => {
      const parent = tempDir("volume");
      const volume = join(parent, "v");
      await mkdir(volume);
      await project(volume, [file("a", "1")], undefined);
      await expect(project(volume, [file(path, "2")], undefined)).rejects.toThrow('".."');
      expect([await readdir(parent), await visible(volume)]).toEqual([["v"], ["a"]]);
    },
  );
});

describe("a subPath", () => {
  async function bind(subPath: string): Promise<string> {
    const top = tempDir("subpath");
    const volume = join(top, "volume");
    for (const folder of ["outside", "volume/real"]) await mkdir(join(top, folder), { recursive: true });
    const links = { in: "real", up: "..", out: join(top, "outside"), dangling: join(top, "outside/new") };
    for (const [name, target] of Object.entries(links)) await symlink(target, join(volume, name));
    let mounted = "";
    const mount = async (argv: string[]): Promise<string> => {
      if (argv.includes("--bind")) mounted = await readlink(argv.at(-2) ?? "");
      return "";
    };
    try {
      await bindSubPath(mount, volume, subPath, join(top, "target"));
      return mounted.replace(/^.*\/volume/, "");
    } finally {
      expect(await readdir(join(top, "outside"))).toEqual([]);
    }
  }

  test("is made if it is missing, and may pass through a link within its volume", async () => {
    expect([await bind("new/er"), await bind("in/new"), await bind(".")]).toEqual(["/new/er", "/real/new", ""]);
  });

  test.each(["../outside", "/outside", "up/outside", "out", "out/new", "dangling", "dangling/new"])(
    "%s is refused",
    async (subPath) => {
      await expect(bind(subPath)).rejects.toThrow(/must be relative|leads/);
    },
  );
});

test("nothing is removed through a mount that reads of the mount table skip", async () => {
  const folder = await fs.realpath(tempDir("pod"));
  const data = join(folder, "subpath/data");
  await Bun.write(data, "kept");
  const line = (point: string): string => `1 1 0:1 / ${point} rw - ext4 disk rw\n`;
  const skipping = [line("/first"), line("/second")];
  const reads = spyOn(fs, "readFile").mockImplementation(async () => skipping.pop() ?? line(join(folder, "subpath")));
  const busy = (): Promise<string> => Promise.reject(new Error("umount failed"));
  await expect(removeTree(busy, folder).finally(() => reads.mockRestore())).rejects.toThrow("cannot unmount");
  expect(await readFile(data, "utf8")).toBe("kept");
});

test("fsGroup reaches files whose names are not UTF-8", async () => {
  const volume = tempDir("volume");
  const folder = Buffer.from(join(volume, "caf\xe9"), "latin1");
  const name = Buffer.concat([folder, Buffer.from("/menü")]);
  await mkdir(folder, { mode: 0o700 });
  await writeFile(name, "", { mode: 0o600 });
  await giveToGroup(volume, process.getgid(), false, new AbortController().signal);
  expect([(await fs.stat(folder)).mode & 0o7777, (await fs.stat(name)).mode & 0o7777]).toEqual([0o2770, 0o660]);
});

test("fsGroup passes over a file that takes no owner, and is not done while the disk fails on one", async () => {
  const volume = tempDir("volume");
  await writeFile(join(volume, "data"), "", { mode: 0o600 });
  const give = (): Promise<void> => giveToGroup(volume, process.getgid(), true, new AbortController().signal);
  const giveDespite = (code: string): Promise<void> => {
    const chown = spyOn(fs, "chown").mockRejectedValueOnce(Object.assign(new Error(code), { code }));
    return give().finally(() => chown.mockRestore());
  };
  for (const code of ["ENOSPC", "EDQUOT", "EIO"]) await expect(giveDespite(code)).rejects.toThrow("fsGroup");
  await give();
  expect((await fs.stat(join(volume, "data"))).mode & 0o777).toBe(0o660);
  for (const path of [volume, join(volume, "data")]) await fs.chmod(path, 0o700);
  await giveDespite("EPERM");
  expect((await fs.stat(volume)).mode & 0o7777).toBe(0o2770);
});

test("a hostPath is checked against its type, and made only if that says so", async () => {
  const top = tempDir("hostpath");
  await expect(checkHostPath(join(top, "a/b"), "Directory")).rejects.toThrow("is not a directory");
  await checkHostPath(join(top, "a/b"), "DirectoryOrCreate");
  await checkHostPath(join(top, "a/f"), "FileOrCreate");
  await expect(checkHostPath(join(top, "a/f"), "DirectoryOrCreate")).rejects.toThrow("is not a directory");
  expect((await readdir(join(top, "a"))).sort()).toEqual(["b", "f"]);
});

describe("on cgroup v2, a pod's limits", () => {
  const names = ["kubepods", "burstable", "poda-b"];
  const limits = { cpuShares: 1024, cpuQuotaUs: 50_000, memoryBytes: 1 << 20, pids: 0 };
  async function unified(): Promise<string> {
    const root = tempDir("cgroup");
    await writeFile(join(root, "cgroup.controllers"), "");
    return root;
  }

  test("go into the files that the kernel has, and a missing controller is an error", async () => {
    const root = await unified();
    const folder = join(root, ...names);
    for (const name of ["cpu.weight", "cpu.max"]) await Bun.write(join(folder, name), "a long old value");
    await expect(new RealCgroups(async () => "", root).limit({ driver: "cgroupfs", names }, limits)).rejects.toThrow(
      "memory.max",
    );
    expect([
      await readFile(join(folder, "cpu.weight"), "utf8"),
      await readFile(join(folder, "cpu.max"), "utf8"),
    ]).toEqual(["39", "50000"]);
  });

  test("go to systemd as properties of a slice", async () => {
    const commands: string[] = [];
    await new RealCgroups(async (argv) => String(commands.push(argv.join(" "))), await unified()).limit(
      { driver: "systemd", names },
      limits,
    );
    expect(cgroupPath({ driver: "systemd", names })).toBe(
      "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice",
    );
    expect(commands).toEqual([
      "systemctl set-property --runtime -- kubepods-burstable-poda_b.slice CPUWeight=39 CPUQuota=50% MemoryMax=1048576 TasksMax=infinity",
    ]);
  });
});

test("a cgroup's memory is read without the cache that is asked for, on version 1 with that of its children", async () => {
  const [unified, split] = [tempDir("cgroup"), tempDir("cgroup")];
  await Bun.write(join(unified, "cgroup.controllers"), "memory");
  await Bun.write(join(unified, "kubepods/memory.current"), "1000\n");
  await Bun.write(join(unified, "kubepods/memory.stat"), "inactive_file 20\nactive_file 300\n");
  await Bun.write(join(split, "memory/kubepods/memory.usage_in_bytes"), "1000\n");
  await Bun.write(
    join(split, "memory/kubepods/memory.stat"),
    "inactive_file 1\nactive_file 2\ntotal_inactive_file 20\ntotal_active_file 300\n",
  );
  for (const root of [unified, split]) {
    const cgroups = new RealCgroups(async () => "", root);
    const all = { driver: "cgroupfs", names: ["kubepods"] };
    expect([await cgroups.workingSetBytes(all), await cgroups.unreclaimableBytes(all)]).toEqual([980, 680]);
  }
});

test("a folder has no size, so an empty one among the manifests is not taken for an empty file", async () => {
  const folder = tempDir("manifests");
  await writeFile(join(folder, "empty"), "");
  const host = realHost(realSystem(), new AbortController().signal);
  expect([await host.files.sizeOf(join(folder, "empty")), await host.files.sizeOf(folder)]).toEqual([0, undefined]);
});

test("inodes are counted without following a link", async () => {
  const folder = tempDir("inodes");
  await mkdir(join(folder, "a/b"), { recursive: true });
  await writeFile(join(folder, "a/b/c"), "");
  await symlink("/usr", join(folder, "link"));
  const { signal } = new AbortController();
  expect(await realHost(realSystem(), signal).files.usedInodes([folder, join(folder, "none")], signal)).toBe(5);
});

test("pods' cgroups are listed by the same names under either driver", async () => {
  const root = tempDir("cgroups");
  await mkdir(join(root, "pids/kubepods/burstable/pod1-2"), { recursive: true });
  await mkdir(join(root, "cpu/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod3_4.slice"), {
    recursive: true,
  });
  const list = (driver): Promise<string[]> =>
    new RealCgroups(async () => "", root).list({ driver, names: ["kubepods", "burstable"] });
  expect([await list("cgroupfs"), await list("systemd")]).toEqual([["pod1-2"], ["pod3-4"]]);
});

test("a pod's cgroup goes with the empty ones that a killed runtime left in it, and stays around one in use", async () => {
  const root = tempDir("cgroups");
  for (const path of ["cpu/kubepods/pod1/left/below", "pids/kubepods/pod1/left", "pids/kubepods/pod1/used"])
    await mkdir(join(root, path), { recursive: true });
  // A plain folder that holds a file refuses to go, as a cgroup that holds a process does.
  await writeFile(join(root, "pids/kubepods/pod1/used/process"), "");
  const removing = new RealCgroups(async () => "", root).remove({ driver: "cgroupfs", names: ["kubepods", "pod1"] });
  await expect(removing).rejects.toThrow("pids/kubepods/pod1 is still in use");
  expect([await readdir(join(root, "cpu/kubepods")), await readdir(join(root, "pids/kubepods/pod1"))]).toEqual([
    [],
    ["used"],
  ]);
});

test("a cgroup's processes are counted on a kernel that has no pids controller", async () => {
  const root = tempDir("cgroups");
  for (const name of ["cpu", "memory"]) await Bun.write(join(root, name, "kubepods/pod1/main/cgroup.procs"), "7\n8\n");
  const pod = { driver: "cgroupfs", names: ["kubepods", "pod1"] };
  expect(await new RealCgroups(async () => "", root).countProcesses(pod)).toBe(2);
});
