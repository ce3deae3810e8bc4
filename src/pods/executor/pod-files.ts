import { basename, dirname, join } from "node:path";
import type { Mount } from "../../cri/messages.ts";
import { codeOf } from "../../system/errors.ts";
import type { Files } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodObjects } from "../objects/pod-objects.ts";
import type { Run } from "../plan/runtime-state.ts";
import type { NewContainer, PodResource } from "../pod-resource.ts";
import { hostsFile } from "../spec/naming.ts";
import { logName } from "./configs.ts";

type RunName = Pick<Run, "id" | "name" | "attempt">;

/** The files that limpet makes for a pod's containers: the hosts file, termination messages, and links to logs. */
export class PodFiles implements PodResource {
  readonly name = "log links";
  /** The runs whose link is still to be made, by id. */
  readonly #unlinked = new Map<string, RunName>();

  constructor(
    private readonly parts: { files: Files },
    private readonly handle: PodHandle,
    private readonly inputs: Pick<PodObjects, "deviceFile">,
  ) {}

  get dueAtMs(): number {
    return this.#unlinked.size > 0 ? 0 : Infinity;
  }

  async setUp(): Promise<void> {
    for (const run of this.#unlinked.values()) {
      await this.#link(run);
      this.#unlinked.delete(run.id);
    }
  }

  async forContainer({ container, attempt, hostNames }: NewContainer): Promise<{ mounts: Mount[] }[]> {
    const { files } = this.parts;
    const { layout } = this.handle;
    const mounts: Mount[] = [];
    if (!container.volumeMounts?.some(({ mountPath }) => /^\/?etc\/hosts$/.test(mountPath))) {
      await this.#writeHostsFile(hostNames);
      mounts.push({ containerPath: "/etc/hosts", hostPath: layout.hostsFile, seLinuxRelabel: true });
    }
    if (container.terminationMessagePath) {
      const hostPath = layout.terminationFile(container.name, attempt);
      await files.writeFile(hostPath, "", 0o666);
      mounts.push({ containerPath: container.terminationMessagePath, hostPath, seLinuxRelabel: true });
    }
    await files.makeFolder(join(layout.logs, container.name));
    return [{ mounts }];
  }

  /** Only log collectors use the link, so a failure holds no container back. `setUp` tries again. */
  async linkLog(run: RunName): Promise<void> {
    await this.#link(run).catch(() => this.#unlinked.set(run.id, run));
  }

  async removeRun({ id, name, attempt }: RunName): Promise<void> {
    const { files } = this.parts;
    const { layout } = this.handle;
    this.#unlinked.delete(id);
    const log = join(layout.logs, logName(name, attempt));
    const logs = (await files.list(dirname(log))).filter((file) => file.startsWith(basename(log)));
    const others = [layout.logLink(name, id), layout.terminationFile(name, attempt)];
    for (const path of [...logs.map((file) => join(dirname(log), file)), ...others]) await files.remove(path);
  }

  async #link({ id, name, attempt }: RunName): Promise<void> {
    const { layout } = this.handle;
    await this.parts.files.link(join(layout.logs, logName(name, attempt)), layout.logLink(name, id)).catch((error) => {
      if (codeOf(error) !== "EEXIST") throw error;
    });
  }

  async #writeHostsFile(hostNames: string[]): Promise<void> {
    const { files } = this.parts;
    const { pod, layout, observed } = this.handle;
    // Containers that are running share the file, and may be reading it or have added to it.
    if (observed.runs.some((run) => run.state === "running") && (await files.sizeOf(layout.hostsFile))) return;
    const devicesOwn = pod.spec.hostNetwork ? await this.inputs.deviceFile("/etc/hosts") : "";
    const text = hostsFile(pod, hostNames, this.handle.downwardValues().podIps, devicesOwn);
    await files.writeFile(layout.hostsFile, text, 0o644);
  }
}
