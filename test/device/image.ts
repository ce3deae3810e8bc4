/**
 * The disk, kernel and initrd of a small Debian device: systemd, cgroup v2, AppArmor, ext4 and containerd 2.
 * Packages are unpacked and none of their scripts is run, so any architecture builds on any host, in under a minute.
 */

import { chmod, copyFile, mkdir, mkdtemp, readdir, rename, rm, symlink } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { SUITES, unpackPackages } from "../support/containerd-versions.ts";
import { must, plainEnv } from "../support/process.ts";
import { cacheDir, debianPackages } from "../support/tools.ts";

export type Architecture = "amd64" | "arm64";

export interface DeviceImage {
  /** Raw ext4. Guests write to layers above it. */
  disk: string;
  kernel: string;
  initrd: string;
  /** Logs in as root. */
  sshKey: string;
  /** The guest's own, to make container images of. */
  busybox: string;
}

const SUITE = "trixie";
const PACKAGES = [
  ...["base-files", "base-passwd", "libc-bin", "bash", "dash", "coreutils", "util-linux", "mount", "grep", "sed"],
  ...["findutils", "diffutils", "procps", "kmod", "iproute2", "iptables", "nftables", "dropbear-bin", "busybox-static"],
  ...["systemd-sysv", "dbus", "apparmor", "runc", "containernetworking-plugins"],
  // It stands in for the kernel's dependency on a larger maker of initrds.
  "tiny-initramfs",
];

/** Emulation makes every unit slow, so the boot has only these. */
const EARLY_UNITS = /^systemd-(journald|journal-flush|tmpfiles-setup)\.service$/;
const MASKED_UNITS = [
  ...["modprobe@.service", "systemd-logind.service", "systemd-modules-load.service", "systemd-remount-fs.service"],
  ...["getty.target", "tmp.mount"],
];

const FILES = {
  "etc/resolv.conf": "nameserver 10.77.0.1\n",
  "etc/hosts": "127.0.0.1 localhost\n",
  "etc/shells": "/bin/sh\n/bin/bash\n",
  "etc/machine-id": "",
  "etc/dropbear/.keep": "",
  "var/log/journal/.keep": "",
  "etc/systemd/system/wire.service": `[Unit]
Before=network.target
Wants=network.target
[Service]
ExecStartPre=sh -ec 'modprobe virtio_net; ip addr replace $ADDRESS/24 dev eth0; ip link set eth0 up'
ExecStartPre=ip route replace default via 10.77.0.1
ExecStart=dropbear -F -R -s
OOMScoreAdjust=-900
`,
  "etc/containerd/config.toml": `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d" }
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options = { SystemdCgroup = true } }
`,
  "etc/cni/net.d/10-pods.conflist": JSON.stringify({
    cniVersion: "1.0.0",
    name: "pods",
    plugins: [
      { type: "bridge", bridge: "cni0", isGateway: true, ipam: { type: "host-local", subnet: "10.88.0.0/24" } },
    ],
  }),
};

const tool = (command: string[], cwd?: string): Promise<string> =>
  must(command, { env: { ...process.env, ...plainEnv() }, cwd, timeoutMs: 1_800_000 });

async function unpack(architecture: Architecture, root: string): Promise<void> {
  const mirrors = await tool(["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]);
  const [mirror] = mirrors.split("\n").filter(Boolean);
  await tool([
    ...["unshare", "--mount", "mmdebstrap", "--quiet", "--variant=extract", "--skip=check/qemu"],
    `--architectures=${architecture}`,
    `--include=linux-image-cloud-${architecture},${PACKAGES.join()}`,
    ...[SUITE, root, ...(mirror ? [mirror] : [])],
  ]);
  await unpackPackages(SUITES[2], ["containerd"], architecture, root);
  for (const unused of ["doc", "locale", "man"]) await rm(join(root, "usr/share", unused), { recursive: true });
}

/** What the packages' scripts would have done, and the device's own settings. */
async function configure(root: string, publicKey: string): Promise<void> {
  const link = async (target: string, path: string): Promise<void> => {
    await mkdir(dirname(join(root, path)), { recursive: true });
    await symlink(target, join(root, path));
  };
  for (const name of ["passwd", "group"]) {
    await copyFile(join(root, `usr/share/base-passwd/${name}.master`), join(root, "etc", name));
  }
  await debianPackages("systemd");
  await tool(["systemd-sysusers", `--root=${root}`]);
  for (const [path, text] of Object.entries({ ...FILES, "root/.ssh/authorized_keys": publicKey })) {
    await Bun.write(join(root, path), text);
  }
  await rm(join(root, "var/run"), { recursive: true, force: true });
  await link("/run", "var/run");
  await link("iptables-nft", "usr/sbin/iptables");
  await link("../wire.service", "etc/systemd/system/multi-user.target.wants/wire.service");
  const containerd = "containerd.service";
  await link(`/usr/lib/systemd/system/${containerd}`, `etc/systemd/system/multi-user.target.wants/${containerd}`);
  for (const unit of MASKED_UNITS) await link("/dev/null", `etc/systemd/system/${unit}`);
  const early = join(root, "usr/lib/systemd/system/sysinit.target.wants");
  for (const unit of await readdir(early)) if (!EARLY_UNITS.test(unit)) await rm(join(early, unit));
  await rm(join(root, "usr/lib/systemd/system-generators"), { recursive: true });
}

/** It loads the disk's driver and mounts the root, with the test's own files at /media. */
async function makeInitrd(root: string, version: string, stage: string): Promise<void> {
  const early = join(stage, "early");
  for (const folder of ["dev", "root"]) await mkdir(join(early, folder), { recursive: true });
  await copyFile(join(root, "usr/bin/busybox"), join(early, "busybox"));
  const needed = await tool(["modprobe", "-d", root, "-S", version, "-aD", "virtio_pci", "virtio_blk", "ext4"]);
  const modules = [...new Set(needed.match(/(?<=^insmod )\S+/gm))];
  for (const path of modules) await Bun.$`xzcat ${path} > ${join(early, basename(path, ".xz"))}`;
  const steps = [
    ...modules.map((path) => `insmod /${basename(path, ".xz")}`),
    "mount -t devtmpfs dev /dev",
    "mount -t ext4 /dev/vda /root",
    "mount -t ext4 -o ro /dev/vdb /root/media",
  ];
  const script = steps.map((step) => `/busybox ${step}\n`).join("");
  await Bun.write(join(early, "init"), `#!/busybox sh\n${script}exec /busybox switch_root /root /sbin/init\n`);
  await chmod(join(early, "init"), 0o755);
  await tool(["sh", "-c", "find . | cpio --quiet -o -H newc >../initrd"], early);
  await rm(early, { recursive: true });
}

async function build(architecture: Architecture, stage: string): Promise<void> {
  const root = join(stage, "root");
  await unpack(architecture, root);
  await tool(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", join(stage, "key")]);
  await configure(root, await Bun.file(join(stage, "key.pub")).text());
  await mkdir(join(root, "media"), { recursive: true });
  const [version = ""] = await readdir(join(root, "usr/lib/modules"));
  await tool(["depmod", "-b", root, version]);
  await rename(join(root, `boot/vmlinuz-${version}`), join(stage, "kernel"));
  await copyFile(join(root, "usr/bin/busybox"), join(stage, "busybox"));
  await makeInitrd(root, version, stage);
  await tool(["mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", root, join(stage, "disk"), "3G"]);
  await rm(root, { recursive: true });
}

/** Built once for each version of this file, into the cache. Needs root. */
export async function deviceImage(architecture: Architecture): Promise<DeviceImage> {
  const recipe = Bun.hash(await Bun.file(import.meta.path).bytes()).toString(16);
  const folder = join(cacheDir(), `device-${architecture}-${recipe}`);
  const file = (name: string): string => join(folder, name);
  if (!(await Bun.file(file("disk")).exists())) {
    await debianPackages(
      "mmdebstrap",
      "debian-archive-keyring",
      "e2fsprogs",
      "kmod",
      "cpio",
      "xz-utils",
      "openssh-client",
    );
    console.error(`Building the ${architecture} device, once, into ${folder}`);
    await mkdir(cacheDir(), { recursive: true });
    const stage = await mkdtemp(join(cacheDir(), ".stage-"));
    try {
      await build(architecture, stage);
      await rename(stage, folder);
    } finally {
      await rm(stage, { recursive: true, force: true });
    }
  }
  return {
    disk: file("disk"),
    kernel: file("kernel"),
    initrd: file("initrd"),
    sshKey: file("key"),
    busybox: file("busybox"),
  };
}
