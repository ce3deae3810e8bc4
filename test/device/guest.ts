/** A whole device under QEMU's software emulation, on a `Network`. It has its own kernel, clock and disk. Needs root. */
import { copyFile, mkdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { tempDir } from "../support/cleanup.ts";
import { uniqueName } from "../support/cluster.ts";
import { BUSYBOX, buildImage, imageArchive, PAUSE } from "../support/images.ts";
import type { Network, Wire } from "../support/network.ts";
import { Child, lastLines, must, plainEnv, type Result, run } from "../support/process.ts";
import { debianPackages } from "../support/tools.ts";
import { Hopeless, until } from "../support/wait.ts";
import { type Architecture, type DeviceImage, deviceImage } from "./image.ts";

export interface GuestOptions {
  architecture: Architecture;
  /** Files of this machine, by the name that they get in the guest's /media. */
  media: Record<string, string>;
}

export interface BootOptions {
  /** What the clock starts at. Default: now. */
  date?: Date;
  kernelArguments?: string;
}

const MEMORY_MIB = 256;
/** Emulation is slow, and slower on a busy machine. */
export const PATIENCE_MS = 300_000;

const MACHINES = {
  amd64: { qemu: "qemu-system-x86_64", debian: "qemu-system-x86", board: "q35", cpu: "Nehalem", console: "ttyS0" },
  arm64: {
    qemu: "qemu-system-aarch64",
    debian: "qemu-system-arm",
    board: "virt",
    cpu: "cortex-a53",
    console: "ttyAMA0",
  },
};
/** These only save time. */
const QUICK = "quiet mitigations=off nokaslr nowatchdog audit=0 init_on_alloc=0 cryptomgr.notests";
const SSH_OPTIONS = ["BatchMode=yes", "LogLevel=error", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"];

const tool = (command: string[]): Promise<string> => must(command, { env: plainEnv() });

export class Guest {
  readonly name = uniqueName("device");
  readonly address: string;
  readonly #dir = tempDir("guest");
  readonly #tap: string;
  readonly #wire: Wire;
  #on: { qemu: Child; ssh?: Child } | undefined;

  private constructor(
    readonly network: Network,
    private readonly architecture: Architecture,
    private readonly image: DeviceImage,
  ) {
    this.#wire = network.newWire();
    const { name, address } = this.#wire;
    this.#tap = name;
    this.address = address;
  }

  /** It is on, with containerd and the busybox and pause images, and without limpet. */
  static async start(network: Network, options: GuestOptions, boot: BootOptions = {}): Promise<Guest> {
    const { architecture } = options;
    await debianPackages(MACHINES[architecture].debian, "qemu-utils", "busybox-static");
    const guest = new Guest(network, architecture, await deviceImage(architecture));
    await guest.#makeDisks(options.media);
    await network.sh(`ip tuntap add ${guest.#tap} mode tap; ip link set ${guest.#tap} master br0 up`);
    await guest.boot(boot);
    await guest.sh("systemctl start containerd; for f in /media/*.tar; do ctr -n k8s.io images import $f; done; sync");
    return guest;
  }

  #file(name: string): string {
    return join(this.#dir, name);
  }

  async #makeDisks(files: Record<string, string>): Promise<void> {
    const { architecture, image } = this;
    const media = this.#file("media");
    await mkdir(media);
    for (const [name, path] of Object.entries(files)) await copyFile(path, join(media, name));
    for (const [name, Cmd] of [[BUSYBOX, ["sh"]] as const, [PAUSE, ["sleep", "2147483647"]] as const]) {
      const built = await buildImage({ config: { Cmd }, base: { architecture, busybox: image.busybox } });
      await Bun.write(join(media, `${encodeURIComponent(name)}.tar`), await imageArchive(name, built));
    }
    await tool(["mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", media, this.#file("media.img"), "512M"]);
    await rm(media, { recursive: true });
    await tool(["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", image.disk, this.#file("disk")]);
  }

  /**
   * The disk's write cache is a fresh qcow2 layer. QEMU keeps that layer's index in memory until the guest asks for a
   * flush, so killing QEMU loses what was not flushed, as well as all that the guest's kernel held.
   */
  async #emptyWriteCache(): Promise<void> {
    const cache = this.#file("cache");
    if (await Bun.file(cache).exists()) await tool(["qemu-img", "commit", "-q", "-d", cache]);
    const over = ["-F", "qcow2", "-b", this.#file("disk")];
    await tool(["qemu-img", "create", "-q", "-f", "qcow2", "-o", "cluster_size=4096", ...over, cache]);
  }

  #qemuCommand({ date, kernelArguments = "" }: BootOptions): string[] {
    const { qemu, board, cpu, console } = MACHINES[this.architecture];
    const identity = `systemd.hostname=${this.name} systemd.setenv=ADDRESS=${this.address}`;
    // systemd would move a clock that is behind up to the date of its own build.
    const clock = date ? `systemd.clock_usec=${date.getTime()}000` : "";
    const mac = `02:00:00:77:02:${Number(this.address.split(".")[3]).toString(16).padStart(2, "0")}`;
    return [
      ...[qemu, "-accel", "tcg", "-M", board, "-cpu", cpu, "-m", String(MEMORY_MIB)],
      ...["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"],
      ...["-rtc", `base=${date?.toISOString().slice(0, 19) ?? "utc"}`],
      ...["-kernel", this.image.kernel, "-initrd", this.image.initrd],
      ...["-append", `console=${console} ${QUICK} ${identity} ${clock} ${kernelArguments}`],
      ...["-drive", `file=${this.#file("cache")},format=qcow2,if=virtio,l2-cache-size=8M`],
      ...["-drive", `file=${this.#file("media.img")},format=raw,if=virtio,readonly=on`],
      ...["-device", "virtio-rng-pci", "-device", `virtio-net-pci,netdev=wire,romfile=,mac=${mac}`],
      ...["-netdev", `tap,id=wire,ifname=${this.#tap},script=no,downscript=no`],
    ];
  }

  #ssh(...args: string[]): string[] {
    const options = SSH_OPTIONS.flatMap((option) => ["-o", option]);
    const login = ["-F", "none", "-i", this.image.sshKey, "-S", this.#file("ssh"), `root@${this.address}`];
    return this.network.wrap(["ssh", ...options, ...login, ...args]);
  }

  /** Returns once commands can be run. */
  async boot(options: BootOptions = {}): Promise<void> {
    await this.#emptyWriteCache();
    await rm(this.#file("ssh"), { force: true });
    const on: { qemu: Child; ssh?: Child } = { qemu: new Child(this.network.wrap(this.#qemuCommand(options))) };
    this.#on = on;
    // All commands share one connection, since a key exchange takes the guest seconds.
    const connected = async (): Promise<boolean> => {
      if (!on.qemu.running) throw new Hopeless("QEMU exited");
      if (on.ssh?.stderr.includes("Permission denied")) throw new Hopeless(on.ssh.stderr);
      if (!on.ssh?.running) on.ssh = new Child(this.#ssh("-M", "-N", "-o", "KexAlgorithms=curve25519-sha256"));
      return (await run(this.#ssh("-O", "check"))).exitCode === 0;
    };
    const explain = (): string => lastLines(on.qemu.output);
    await until(`${this.name} to boot`, connected, { timeoutMs: PATIENCE_MS, intervalMs: 500, explain });
  }

  async cutPower(): Promise<void> {
    await this.#on?.qemu.stop();
    await this.#on?.ssh?.stop();
    this.#on = undefined;
  }

  /** Returns once the device is off. After a reboot too, `boot` turns it on again. */
  async shutDown(command: "poweroff" | "reboot"): Promise<void> {
    const qemu = this.#on?.qemu;
    this.spawn(`systemctl ${command}`);
    await until(`${this.name} to go down`, () => !qemu?.running, {
      timeoutMs: PATIENCE_MS,
      explain: () => lastLines(qemu?.output ?? ""),
    });
    await this.cutPower();
  }

  /** Offline, every packet is dropped but those of the harness's own SSH. */
  async setOnline(isOnline: boolean): Promise<void> {
    if (isOnline) return this.#wire.heal();
    for (const rule of ["tcp sport 22 accept", "tcp dport 22 accept", "drop"]) await this.#wire.filter(rule);
  }

  /** Starts a script as root. */
  spawn(script: string): Child {
    const path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
    return new Child(this.#ssh("sh"), { stdin: `export ${path}; set -e; {\n${script}\n} </dev/null` });
  }

  /** Runs a script to its end, whatever its exit code. */
  async run(script: string): Promise<Omit<Result, "durationMs">> {
    const child = this.spawn(script);
    const timer = setTimeout(() => child.signal("SIGKILL"), PATIENCE_MS);
    const exitCode = await child.exited.finally(() => clearTimeout(timer));
    return { exitCode, stdout: child.stdout, stderr: child.stderr };
  }

  /** Runs a script that must succeed, and returns its output, trimmed. */
  async sh(script: string): Promise<string> {
    const { exitCode, stdout, stderr } = await this.run(script);
    if (exitCode !== 0) throw new Error(`${script}\nexited with ${exitCode}:\n${stdout}${stderr}`);
    return stdout.trim();
  }

  /** For a failure's message. */
  async logs(): Promise<string> {
    if (!this.#on) return "The device is off.";
    const { stdout } = await this.run(
      "journalctl --no-pager -o short-monotonic -n 60 -u limpet -u limpet-guard -u limpet-rollback -u limpet-upgrade",
    );
    return `${lastLines(this.#on.qemu.output, 10)}\n${stdout}`;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.cutPower();
  }
}
