import { beforeAll, describe, expect, test } from "bun:test";
import { copyFile, readdir, readFile, symlink } from "node:fs/promises";
import { join } from "node:path";
import { compile, REPOSITORY } from "../../../build/compile.ts";
import { buildDeb } from "../../../build/deb.ts";
import { ARM64_CALL } from "../../../build/no-reserve.ts";
import { version } from "../../../package.json";
import { Agent, limpet } from "../../support/agent.ts";
import { nodePath } from "../../support/api.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Cluster, sharedCluster } from "../../support/cluster.ts";
import { libstdcxxForMusl } from "../../support/musl.ts";
import { Network } from "../../support/network.ts";
import { must, run } from "../../support/process.ts";
import { RELEASE_PUBLIC_KEY, WebServer } from "../../support/releases.ts";
import { Renewals } from "../../support/renewals.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { DEBIAN_PACKAGES, debianPackages, GO_ARCH, lacksRoot } from "../../support/tools.ts";

const RELEASE = join(REPOSITORY, "dist/release");
const LONG = { timeoutMs: 1_200_000 };
const cluster = await sharedCluster();

/** Starts a device with that program, and returns its Node once the Lease has been renewed. */
async function registers(command, options = {}) {
  await using agent = await Agent.start(cluster, { command, flags: ["--node-lease-duration-seconds=8"], ...options });
  await agent.untilReady();
  using renewals = await Renewals.record(cluster.api, agent.name);
  await renewals.next(1, { explain: () => agent.log });
  return await cluster.api.get(nodePath(agent.name));
}

test("the binary ignores .env and bunfig.toml in its working folder", async () => {
  const cwd = tempDir("cwd");
  await Bun.write(join(cwd, "bunfig.toml"), 'preload = ["./preload.js"]\n');
  await Bun.write(join(cwd, "preload.js"), 'console.log("preloaded"); process.exit(7);');
  await Bun.write(join(cwd, ".env"), "FROM_DOTENV=yes\n");
  expect(await limpet(["--version"], { cwd })).toMatchObject({
    exitCode: 0,
    stdout: expect.not.stringContaining("preloaded"),
  });

  // A credential plugin inherits the agent's environment, and so shows it.
  const exec = {
    apiVersion: "client.authentication.k8s.io/v1",
    interactiveMode: "Never",
    command: "sh",
    args: ["-c", `env >${cwd}/seen`],
  };
  const device = await Agent.prepare(cluster, {
    cwd,
    env: { FROM_OUTSIDE: "yes" },
    kubeconfig: cluster.kubeconfig({ exec }),
  });
  await device.run(["--once"]);
  expect((await Bun.file(join(cwd, "seen")).text()).match(/^FROM_\w+/gm)).toEqual(["FROM_OUTSIDE"]);
});

test("the agent reserves no mapping that a device with 128 MiB would refuse", async () => {
  await using agent = await Agent.start(cluster);
  await agent.untilReady();
  const smaps = await Bun.file(`/proc/${agent.process.pid}/smaps`).text();
  const mappings = [...smaps.matchAll(/^Size: +(\d+)[\s\S]*?^VmFlags:(.*)/gm)];
  const reservedKib = mappings.filter(([, , flags]) => flags.includes(" ac")).map(([, size]) => Number(size));
  expect(Math.max(...reservedKib)).toBeWithin(1, 100 << 10);
});

describe("npm run release", () => {
  const release = (...flags) =>
    run(["sh", "build/bootstrap.sh", "build/release.ts", ...flags], { cwd: REPOSITORY, ...LONG });

  beforeAll(async () => {
    const { exitCode, stderr } = await release();
    if (exitCode !== 0) throw new Error(stderr);
  }, LONG.timeoutMs);

  test("makes a binary for each platform, two images and two packages, all listed in SHA256SUMS", async () => {
    const loaders = {
      "limpet-linux-arm64": "/lib/ld-linux-aarch64.so.1",
      "limpet-linux-arm64-musl": "/lib/ld-musl-aarch64.so.1",
      "limpet-linux-x64": "/lib64/ld-linux-x86-64.so.2",
      "limpet-linux-x64-musl": "/lib/ld-musl-x86_64.so.1",
    };
    const images = ["limpet-image-linux-arm64.tar", "limpet-image-linux-x64.tar"];
    const files = [...images, ...Object.keys(loaders), `limpet_${version}_amd64.deb`, `limpet_${version}_arm64.deb`];
    expect((await readdir(RELEASE)).sort()).toEqual(["SHA256SUMS", ...files]);
    const checked = await must(["sha256sum", "--check", "--strict", "SHA256SUMS"], {
      cwd: RELEASE,
      env: { ...process.env, LC_ALL: "C" },
    });
    expect(checked).toBe(files.map((file) => `${file}: OK\n`).join(""));
    for (const [file, loader] of Object.entries(loaders)) {
      expect(await Bun.file(join(RELEASE, file)).slice(0, 4096).text()).toContain(loader);
    }
  });

  describe.skipIf(lacksRoot("the arm64 and musl binaries, and the Debian package"))("as root", () => {
    test("the arm64 binary keeps a Node Ready on an emulated Cortex-A53", async () => {
      await debianPackages(...DEBIAN_PACKAGES.release);
      const emulator = ["qemu-aarch64-static", "-cpu", "cortex-a53", "-L", "/usr/aarch64-linux-gnu"];
      const node = await registers([...emulator, join(RELEASE, "limpet-linux-arm64")]);
      expect([node.status.nodeInfo.architecture, node.metadata.labels["kubernetes.io/arch"]]).toEqual([
        "arm64",
        "arm64",
      ]);
    }, 240_000);

    test("the arm64 binary is machine code, made fit for a small device", async () => {
      const patched = Buffer.from(ARM64_CALL.before + ARM64_CALL.to, "hex");
      expect((await readFile(join(RELEASE, "limpet-linux-arm64"))).includes(patched)).toBe(true);
    });

    test.if(process.arch === "x64")(
      "the x64 binary keeps a Node Ready on an emulated Atom, which has no AVX",
      async () => {
        await debianPackages(...DEBIAN_PACKAGES.release);
        const node = await registers(["qemu-x86_64-static", "-cpu", "Denverton", join(RELEASE, "limpet-linux-x64")]);
        expect(node.status.nodeInfo.architecture).toBe("amd64");
      },
      240_000,
    );

    test("the musl binary keeps a Node Ready", async () => {
      await debianPackages(...DEBIAN_PACKAGES.release);
      const musl = join(RELEASE, `limpet-linux-${process.arch}-musl`);
      const node = await registers([musl], { env: { LD_LIBRARY_PATH: await libstdcxxForMusl(musl) } });
      expect(node.status.nodeInfo.architecture).toBe(GO_ARCH);
    });

    test("the Debian package installs, registers a Node, upgrades, and keeps the identity until it is purged", async () => {
      await using network = await Network.create();
      await using own = await Cluster.start({ network });
      await using box = await SystemdBox.start({ network });
      const newer = await buildDeb(join(RELEASE, `limpet-linux-${process.arch}`), "99.0.0", GO_ARCH, tempDir("deb"));
      await box.copy(join(RELEASE, `limpet_${version}_${GO_ARCH}.deb`), "/root/limpet.deb");
      await box.copy(newer, "/root/newer.deb");
      // The box has the C library, but no record of it.
      await box.write("/var/lib/dpkg/status", await must(["dpkg-query", "--status", "libc6"]));
      const ready = () =>
        box.sh("/usr/bin/limpet wait --ready --timeout=60s; systemctl show --value -p MainPID limpet");

      await box.sh("dpkg --install /root/limpet.deb");
      await box.must(["/usr/bin/limpet", ...own.joinArgs()]);
      const first = await ready();
      await own.api.untilReady(box.name);
      expect(
        await box.sh(
          "dpkg --verify limpet; ls /usr/local/bin/limpet /etc/systemd/system/limpet.service 2>/dev/null || true",
        ),
      ).toBe("");

      await box.write("/etc/limpet/release.pub", RELEASE_PUBLIC_KEY);
      await box.sh("echo 'upgrade: {from: http://127.0.0.1:1/, key: release.pub}' >>/etc/limpet/config.yaml");
      expect(await box.run(["/usr/bin/limpet", "upgrade"])).toMatchObject({
        exitCode: 1,
        stderr: expect.stringContaining("Run: sudo dpkg -i"),
      });

      expect(await box.sh("dpkg --install /root/newer.deb 2>&1")).toContain("upgrade it with dpkg");
      expect(await box.sh("find /etc/systemd -name 'limpet-upgrade*'")).toBe("");
      expect(await ready()).not.toBe(first);

      await box.sh("dpkg --remove limpet");
      expect(await box.show("limpet", "MainPID")).toBe("0");
      await box.sh("dpkg --install /root/newer.deb");
      await ready();

      await box.sh("dpkg --purge limpet");
      expect(await box.sh("find /etc /var/lib /usr/bin /usr/lib/systemd -path '*limpet*'")).toBe(
        "/etc/limpet\n/etc/limpet/release.pub",
      );
    }, 240_000);
  });

  test.if(process.arch === "x64")(
    "--sign and --previous make a delta that the earlier version takes, as the manual says",
    async () => {
      const cwd = tempDir("releases");
      const sh = (script) => must(["sh", "-ec", script], { cwd });
      await sh(
        "openssl genpkey -algorithm ed25519 -out release.key; openssl pkey -in release.key -pubout -out release.pub",
      );
      const earlier = await compile({ outfile: join(cwd, "earlier/limpet-linux-x64"), version: "0.1.9" });
      const npm = (...flags) =>
        run(["sh", join(REPOSITORY, "build/bootstrap.sh"), "build/release.ts", "--only", "linux-x64", ...flags], {
          env: { ...process.env, INIT_CWD: cwd },
          ...LONG,
        });

      await symlink(RELEASE, join(cwd, "latest"));
      await copyFile(join(cwd, "release.key"), join(RELEASE, "release.key"));
      for (const flags of [["--sign=latest/release.key"], ["--sign=release.key", "--previous=latest"]]) {
        expect(await npm(...flags)).toMatchObject({
          exitCode: 2,
          stderr: expect.stringContaining("about to be replaced"),
        });
      }

      await Bun.write(join(cwd, "earlier/release.json"), JSON.stringify({ version }));
      expect(await npm("--sign", "release.key", "--previous", "earlier", "--rollout", "10")).toMatchObject({
        exitCode: 0,
        stderr: expect.stringContaining('Raise "version"'),
      });
      const [, widen] = /To widen a rollout[^`]*```sh\n([^`]*)/.exec(
        await Bun.file(join(REPOSITORY, "docs/upgrades.md")).text(),
      );
      await sh(`mkdir served; cp latest/*.delta latest/release.json* served; HOME=$PWD; cd served\n${widen}`);
      const served = await readdir(join(cwd, "served"));
      const files = Object.fromEntries(
        await Promise.all(served.map(async (name) => [name, await readFile(join(cwd, "served", name))])),
      );
      expect(JSON.parse(files["release.json"])).toMatchObject({ version, rolloutPercent: 50 });
      using server = await WebServer.start(files);
      await must([earlier, "upgrade", "--from", server.url, "--key", "release.pub", "--download-only", "got"], { cwd });
      await sh("cmp got latest/limpet-linux-x64");
      expect(server.downloads.map(({ sentBytes }) => sentBytes < 1_500_000)).toEqual([true]);
    },
    LONG.timeoutMs,
  );

  test("--only makes only that platform's files, and refuses an unknown one", async () => {
    expect(await release("--only", "linux-armv7")).toMatchObject({
      exitCode: 2,
      stderr: expect.stringContaining("linux-arm64"),
    });
    expect((await release("--only", "linux-x64")).exitCode).toBe(0);
    expect((await readdir(RELEASE)).sort()).toEqual([
      "SHA256SUMS",
      "limpet-image-linux-x64.tar",
      "limpet-linux-x64",
      `limpet_${version}_amd64.deb`,
    ]);
  });
});

describe.skipIf(!Bun.which("npm"))("installed by npm outside the checkout, limpet registers a Node", () => {
  let source;

  /** A repository of the working tree as it is now, with nothing built or installed. */
  beforeAll(async () => {
    source = tempDir("source");
    await must(["cp", "-r", "src", "build", "package.json", "bun.lock", "tsconfig.json", ".gitignore", source], {
      cwd: REPOSITORY,
    });
    await must(
      ["sh", "-ec", "git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm test"],
      { cwd: source },
    );
  });

  async function install(spec) {
    const prefix = tempDir("prefix");
    await must(["npm", "install", "--global", "--prefix", prefix, spec], { cwd: prefix, ...LONG });
    // The binary needs neither Node nor Bun.
    return registers([join(prefix, "bin/limpet")], { cwd: prefix, env: { PATH: "/nonexistent" } });
  }

  test(
    "from the npm pack tarball",
    async () => {
      const folder = tempDir("pack");
      await must(["npm", "pack", "--pack-destination", folder], { cwd: source, ...LONG });
      expect((await install(join(folder, `limpet-${version}.tgz`))).status.nodeInfo.kubeletVersion).toEndWith(version);
      expect(await readdir(source)).not.toContain("package-lock.json");
    },
    LONG.timeoutMs,
  );

  test(
    "from a git URL",
    async () => {
      expect((await install(`git+file://${source}`)).status.nodeInfo.kubeletVersion).toEndWith(version);
    },
    LONG.timeoutMs,
  );
});
