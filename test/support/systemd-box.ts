/**
 * A throw-away device with the real systemd as process 1, and journald. Needs root.
 * Its root is empty but for a copy-on-write view of this machine's /usr, so anything may be installed on it.
 */
import { copyFile, mkdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { Containerd, type ContainerdOptions } from "./containerd.ts";
import { plainEnv, type Result, type RunOptions } from "./process.ts";
import { Sandbox, type SandboxOptions } from "./sandbox.ts";
import { DEBIAN_PACKAGES, debianPackages } from "./tools.ts";
import { until } from "./wait.ts";

export interface BoxOptions extends SandboxOptions, ContainerdOptions {
  /** true adds containerd.service. */
  runtime?: boolean;
}

const EARLY = "[Unit]\nDefaultDependencies=no\n";
const UNITS = {
  "sysinit.target": "[Unit]\nWants=systemd-journald.service\nAfter=systemd-journald.service",
  "basic.target": "[Unit]\nRequires=sysinit.target\nAfter=sysinit.target",
  "multi-user.target": "[Unit]\nRequires=basic.target\nAfter=basic.target\nWants=containerd.service",
  "systemd-journald.socket": `${EARLY}[Socket]
    ListenDatagram=/run/systemd/journal/socket
    ListenStream=/run/systemd/journal/stdout
    SocketMode=0666
    PassCredentials=yes`,
  "systemd-journald.service": `${EARLY}Requires=systemd-journald.socket
    After=systemd-journald.socket
    [Service]
    Type=notify
    ExecStart=/lib/systemd/systemd-journald
    StandardOutput=null`,
};

export class SystemdBox extends Sandbox {
  readonly containerd = new Containerd(this);

  private constructor(private readonly options: BoxOptions) {
    super(options);
  }

  static async start(options: BoxOptions = {}): Promise<SystemdBox> {
    await debianPackages(...DEBIAN_PACKAGES.network, ...DEBIAN_PACKAGES.systemd);
    const box = new SystemdBox(options);
    const units: Record<string, string> = { ...UNITS };
    if (options.runtime) {
      await box.containerd.configure(options);
      units["containerd.service"] = `[Service]
        Type=notify
        ExecStart=${box.containerd.command.join(" ")}
        Delegate=yes
        KillMode=process
        Restart=always`;
    }
    for (const [name, text] of Object.entries(units)) await Bun.write(join(box.dir, "units", name), `${text}\n`);
    await Bun.write(
      join(box.dir, "root/etc/systemd/journald.conf"),
      "[Journal]\nReadKMsg=no\nAudit=no\nSystemMaxUse=32M\n",
    );
    await box.boot();
    return box;
  }

  async boot(): Promise<void> {
    await this.startInit("systemd-init.sh");
    await until("systemd to start", () => this.systemctl("is-active", "multi-user.target"), {
      intervalMs: 30,
      explain: () => Bun.file(join(this.dir, "console")).text(),
    });
    if (this.options.runtime) await this.containerd.untilUp(() => this.journal("containerd"));
  }

  /** Copies a file of this machine onto the box, with its mode. */
  async copy(from: string, inside: string): Promise<void> {
    await mkdir(dirname(this.path(inside)), { recursive: true });
    await copyFile(from, this.path(inside));
  }

  async write(inside: string, text: string): Promise<void> {
    await Bun.write(this.path(inside), text);
  }

  /** Runs a command as `sudo` would. */
  override run(command: string[], options: RunOptions = {}): Promise<Result> {
    const PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    return super.run(command, { ...options, env: plainEnv({ PATH, HOME: "/root", ...options.env }) });
  }

  /** It must succeed; returns its output, trimmed. */
  async systemctl(...args: string[]): Promise<string> {
    return (await this.must(["systemctl", ...args])).trim();
  }

  /** One property of a unit, such as MainPID. */
  show(unit: string, property: string): Promise<string> {
    return this.systemctl("show", unit, "--value", `--property=${property}`);
  }

  /** A unit's messages and systemd's about it. */
  async journal(unit: string, ...flags: string[]): Promise<string> {
    return (await this.run(["journalctl", "--no-pager", "--output=cat", `--unit=${unit}`, ...flags])).stdout;
  }
}
