import { GrpcChannel } from "../grpc/client.ts";
import { Slots } from "../system/async.ts";
import type { System } from "../system/system.ts";
import { RealCgroups } from "./host/cgroups.ts";
import { readHostFeatures } from "./host/features.ts";
import { realFiles } from "./host/files.ts";
import type { Host, Mounts } from "./host/host.ts";
import { checkHostPath, missingMount, mountPointOf } from "./host/host-paths.ts";
import { bindSubPath, makeVolume, readInVolume } from "./host/mounts.ts";
import { findSockets, servePlugins } from "./host/plugin-sockets.ts";
import { realPrograms, type Tool, toolPath } from "./host/programs.ts";
import { isProjected, makeMountPoint, project } from "./host/projection.ts";
import { share } from "./host/propagation.ts";

function realMounts(tool: Tool, stopping: AbortSignal): Mounts {
  const projecting = new Slots(1);
  return {
    makeVolume: (path, options) => makeVolume(tool, path, options),
    // One at a time, so that memory does not grow with the number of pods that share a large object.
    async project(...args): Promise<void> {
      const endTurn = await projecting.take(stopping);
      await project(...args).finally(endTurn);
    },
    isProjected,
    makeMountPoint,
    checkHostPath,
    readInVolume,
    mountPointOf,
    missingMount: (path) => missingMount(path),
    giveToGroup: async (...args) => (await import("./host/ownership.ts")).giveToGroup(...args),
    bindSubPath: (...args) => bindSubPath(tool, ...args),
    share: (folder) => share(tool, folder),
  };
}

async function hintIptables(tool: Tool, path: string): Promise<void> {
  for (const program of ["iptables", "ip6tables"].filter((name) => Bun.which(name, { PATH: path }))) {
    const chain = (action: string): Promise<string> =>
      tool([program, "-w", "5", "-t", "mangle", action, "KUBE-IPTABLES-HINT"]);
    await chain("-S").catch(() => chain("-N"));
  }
}

export function realHost(system: Pick<System, "clock" | "run" | "env">, stopping: AbortSignal): Host {
  const programs = realPrograms(system, stopping);
  const { tool } = programs;
  const path = toolPath(system.env);
  return {
    files: realFiles(programs, system.clock, stopping),
    mounts: realMounts(tool, stopping),
    cgroups: new RealCgroups(tool),
    pluginSockets: {
      serve: servePlugins,
      find: findSockets,
      dial: (socket, limits) => new GrpcChannel({ path: socket }, system.clock, limits),
    },
    kubelet: {
      adoptVolumes: async (...args) => (await import("./takeover/volumes.ts")).adoptVolumes(tool, ...args),
      unmountLeftovers: async (...args) => (await import("./takeover/leftovers.ts")).unmountLeftovers(tool, ...args),
    },
    features: () => readHostFeatures(path),
    hintIptables: () => hintIptables(tool, path),
  };
}
