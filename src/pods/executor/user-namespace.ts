import type { ContainerConfig, SandboxConfig } from "../../cri/messages.ts";
import type { Runtime } from "../../cri/runtime.ts";
import { unlessGone } from "../../grpc/protocol.ts";
import type { PodHandle } from "../managed-pod.ts";
import { currentSandbox } from "../plan/runtime-state.ts";
import type { PodResource } from "../pod-resource.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { mapsImageVolumes } from "../spec/runtime-support.ts";

export interface UserNamespaceParts {
  runtime: Runtime;
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
  /** By pod UID, the first host id of each range that this agent has given out. The runtime may not show it yet. */
  idRanges: Map<string, number>;
}

type Mappings = { hostId: number; containerId: number; length: number }[];

const IDS_PER_POD = 65_536;
/** Above those that useradd and systemd give to other containers. There is room for 4,000 pods below 2^31. */
const FIRST_HOST_ID = 0x7000_0000;

/**
 * Gives a pod ids of its own, which no other pod and no user of the device has. Mounts are mapped too, so no file is
 * stored under these ids, and a range need only last as long as its sandbox. The runtime is therefore its only record.
 */
export class UserNamespace implements PodResource {
  readonly name = "user namespace";

  constructor(
    private readonly parts: UserNamespaceParts,
    private readonly handle: PodHandle,
  ) {}

  async adjustSandbox(config: SandboxConfig, isNew: boolean, signal: AbortSignal): Promise<SandboxConfig> {
    const ids = await (isNew ? this.#allocate(signal) : this.#held(signal));
    const security = config.linux?.security;
    const namespaces = { ...security?.namespaces, user: { mode: "pod", uids: ids, gids: ids } } as const;
    return { ...config, linux: { ...config.linux, security: { ...security, namespaces } } };
  }

  async adjustContainer(config: ContainerConfig, _: unknown, signal: AbortSignal): Promise<ContainerConfig> {
    const ids = await this.#held(signal);
    const security = config.linux?.security;
    const namespaces = { ...security?.namespaces, user: { mode: "pod", uids: ids, gids: ids } } as const;
    // An older runtime fails on a mapping for an image's mount. With none, the pod sees the files as nobody's.
    const mapsImages = mapsImageVolumes(this.parts.runtimeMonitor.facts);
    return {
      ...config,
      mounts: config.mounts?.map((mount) =>
        mount.image && !mapsImages ? mount : { ...mount, uidMappings: ids, gidMappings: ids },
      ),
      linux: { ...config.linux, security: { ...security, namespaces } },
    };
  }

  close(): void {
    this.parts.idRanges.delete(this.handle.pod.metadata.uid);
  }

  async #mappingsOf(id: string, signal: AbortSignal): Promise<Mappings> {
    const reply = await unlessGone(this.parts.runtime.call("PodSandboxStatus", { id }, signal));
    return reply?.status.linux.namespaces.options.user?.uids ?? [];
  }

  async #held(signal: AbortSignal): Promise<Mappings> {
    const sandbox = currentSandbox(this.handle.observed);
    const ids = sandbox ? await this.#mappingsOf(sandbox.id, signal) : [];
    if (ids.length === 0) throw new Error("the runtime shows no user namespace for the pod's sandbox");
    return ids;
  }

  async #allocate(signal: AbortSignal): Promise<Mappings> {
    const { runtime, idRanges } = this.parts;
    const taken: Mappings = [];
    for (const { id } of (await runtime.call("ListPodSandbox", {}, signal)).sandboxes)
      taken.push(...(await this.#mappingsOf(id, signal)));
    const given = new Set(idRanges.values());
    const isTaken = (first: number): boolean =>
      given.has(first) || taken.some((it) => it.hostId < first + IDS_PER_POD && first < it.hostId + it.length);
    let hostId = FIRST_HOST_ID;
    while (isTaken(hostId)) hostId += IDS_PER_POD;
    idRanges.set(this.handle.pod.metadata.uid, hostId);
    return [{ hostId, containerId: 0, length: IDS_PER_POD }];
  }
}
