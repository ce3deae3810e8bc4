import { statfs } from "node:fs/promises";
import { availableParallelism, hostname, networkInterfaces, release, totalmem } from "node:os";
import { dirname } from "node:path";
import { type Disk, orMissing } from "./disk.ts";
import { addressTowards, byDefaultRoute } from "./routes.ts";

/** What does not change while the device is on. */
export interface MachineFacts {
  machineId: string;
  systemUuid: string;
  bootId: string;
  kernelVersion: string;
  osImage: string;
  /** In Go's spelling: `amd64` or `arm64`. */
  architecture: string;
  cpus: number;
}

export interface Amount {
  total: number;
  available: number;
}

export interface DiskUsage {
  bytes: Amount;
  inodes: Amount;
}

/** A figure that cannot be read is absent, never zero. */
export interface MachineUsage {
  memoryBytes: Amount | undefined;
  pids: Amount | undefined;
  disk: DiskUsage | undefined;
}

export interface Machine {
  hostname(): string;
  /** Every address of the device's own interfaces. */
  addresses(): string[];
  /** The device's address on its route to that IP address. Nothing is sent. */
  addressTowards(ip: string): Promise<string | undefined>;
  /** The addresses that others may reach the device by. Those of the interface with the default route come first. */
  defaultAddresses(): Promise<string[]>;
  facts(): Promise<MachineFacts>;
  /** The disk is the one that holds `folder`, or would hold it. */
  usage(folder: string): Promise<MachineUsage>;
}

async function diskUsage(folder: string): Promise<DiskUsage | undefined> {
  const found = await orMissing(statfs(folder));
  if (!found) return folder === dirname(folder) ? undefined : diskUsage(dirname(folder));
  return {
    bytes: { total: found.blocks * found.bsize, available: found.bavail * found.bsize },
    inodes: { total: found.files, available: found.ffree },
  };
}

export function realMachine(disk: Disk): Machine {
  const text = (path: string): Promise<string> =>
    disk.read(path, 1 << 20).then(
      (bytes) => bytes.toString().trim(),
      () => "",
    );
  let pidLimit: number | undefined;

  async function memory(): Promise<Amount | undefined> {
    const availableKib = /^MemAvailable:\s+(\d+)/m.exec(await text("/proc/meminfo"))?.[1];
    return availableKib ? { total: totalmem(), available: Number(availableKib) * 1024 } : undefined;
  }

  async function pids(): Promise<Amount | undefined> {
    pidLimit ??= Math.min(
      Number(await text("/proc/sys/kernel/pid_max")) || Number.POSITIVE_INFINITY,
      Number(await text("/proc/sys/kernel/threads-max")) || Number.POSITIVE_INFINITY,
    );
    const tasks = /\/(\d+)/.exec(await text("/proc/loadavg"))?.[1];
    return tasks && Number.isFinite(pidLimit) ? { total: pidLimit, available: pidLimit - Number(tasks) } : undefined;
  }

  return {
    hostname,
    addresses(): string[] {
      return Object.values(networkInterfaces()).flatMap((list) => list?.map((entry) => entry.address) ?? []);
    },
    addressTowards,
    async defaultAddresses(): Promise<string[]> {
      return byDefaultRoute(networkInterfaces(), await text("/proc/net/route"), await text("/proc/net/ipv6_route"));
    },
    async facts(): Promise<MachineFacts> {
      const osRelease = (await text("/etc/os-release")) || (await text("/usr/lib/os-release"));
      const machineId = (await text("/etc/machine-id")) || (await text("/var/lib/dbus/machine-id"));
      return {
        machineId,
        systemUuid: (await text("/sys/class/dmi/id/product_uuid")) || machineId,
        bootId: await text("/proc/sys/kernel/random/boot_id"),
        kernelVersion: release(),
        osImage: /^PRETTY_NAME=["']?(.*?)["']?$/m.exec(osRelease)?.[1] ?? "Linux",
        architecture: process.arch === "x64" ? "amd64" : process.arch,
        cpus: (await text("/proc/stat")).match(/^cpu\d/gm)?.length ?? availableParallelism(),
      };
    },
    async usage(folder: string): Promise<MachineUsage> {
      return {
        memoryBytes: await memory(),
        pids: await pids(),
        disk: await diskUsage(folder).catch(() => undefined),
      };
    },
  };
}
