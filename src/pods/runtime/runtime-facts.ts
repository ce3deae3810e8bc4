import * as v from "valibot";
import type { Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import type { CgroupDriver } from "../host/host.ts";
import type { RuntimeSupport } from "../spec/runtime-support.ts";

/** What is learnt each time the runtime comes up. */
export interface RuntimeFacts extends RuntimeSupport {
  cgroupDriver: CgroupDriver;
  sandboxImage: string | undefined;
  strictGroups: boolean;
  /** It gives a container the devices that are named by CDI. */
  cdi: boolean;
  /** The types of the CNI plugins in use, with those for addresses. Only containerd tells them. */
  networkPlugins: string[] | undefined;
}

/** For a call that only reads what the runtime holds in memory. */
export const CALL_TIMEOUT_MS = 20_000;

const Handler = v.object({
  runtimeType: v.string(),
  options: v.nullish(v.object({ SystemdCgroup: v.optional(v.boolean()) })),
});

/** containerd before version 2 tells its driver and its sandbox image only in a dump of its configuration. */
const Dump = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({
    sandboxImage: v.optional(v.string()),
    enableCDI: v.optional(v.boolean()),
    containerd: v.fallback(
      v.optional(v.object({ defaultRuntimeName: v.string(), runtimes: v.record(v.string(), v.unknown()) })),
      undefined,
    ),
  }),
);

const Plugin = v.object({ type: v.string(), ipam: v.optional(v.object({ type: v.optional(v.string()) })) });
const NetworkPlugins = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({ Networks: v.array(v.object({ Config: v.object({ Plugins: v.array(v.object({ Network: Plugin })) }) })) }),
  v.transform(({ Networks }) =>
    Networks.flatMap(({ Config }) => Config.Plugins).flatMap(({ Network }) =>
      [Network.type, Network.ipam?.type ?? []].flat(),
    ),
  ),
);

/** Only the default handler counts. runc's uses cgroupfs unless told otherwise; of others nothing is known. */
function driverIn({ containerd }: v.InferOutput<typeof Dump>): CgroupDriver | undefined {
  const handler = v.safeParse(Handler, containerd?.runtimes[containerd.defaultRuntimeName]);
  if (!handler.success) return undefined;
  const { runtimeType, options } = handler.output;
  if (options?.SystemdCgroup) return "systemd";
  return runtimeType.startsWith("io.containerd.runc.") ? "cgroupfs" : undefined;
}

/** `fallback` is the driver to use if the runtime does not say which it has. */
export async function learnRuntimeFacts(
  runtime: Runtime,
  fallback: CgroupDriver,
  signal: AbortSignal,
): Promise<RuntimeFacts> {
  const { runtimeName, runtimeVersion } = await runtime.call("Version", {}, signal, CALL_TIMEOUT_MS);
  const { info, features, handlers } = await runtime.call("Status", { verbose: true }, signal, CALL_TIMEOUT_MS);
  const told = await runtime.call("RuntimeConfig", {}, signal, CALL_TIMEOUT_MS).catch((error) => {
    if (!hasGrpcStatus(error, GRPC.unimplemented)) throw error;
  });
  const dump = v.parse(v.fallback(Dump, {}), info.config);
  return {
    name: runtimeName,
    version: runtimeVersion,
    handlers: handlers.toSorted((a, b) => (a.name < b.name ? -1 : 1)),
    cgroupDriver: told?.cgroupDriver ?? driverIn(dump) ?? fallback,
    sandboxImage: dump.sandboxImage || undefined,
    cdi: dump.enableCDI ?? !(runtimeName === "containerd" && /^v?1\./.test(runtimeVersion)),
    strictGroups: features.supplementalGroupsPolicy,
    networkPlugins: v.parse(v.fallback(v.optional(NetworkPlugins), undefined), info.cniconfig),
  };
}

const SandboxInfo = v.pipe(v.string(), v.parseJson(), v.object({ image: v.optional(v.string()) }));

/** containerd 2 names its sandbox image only in a sandbox's own status. Undefined if the sandbox has gone. */
export async function sandboxImageOf(runtime: Runtime, id: string, signal: AbortSignal): Promise<string | undefined> {
  const request = { id, verbose: true };
  const reply = await runtime.call("PodSandboxStatus", request, signal, CALL_TIMEOUT_MS).catch(() => undefined);
  return v.parse(v.fallback(SandboxInfo, {}), reply?.info.info).image || undefined;
}
