/** What the settings ask for and do not get. */
import { type Problem, problem } from "../problems/problem.ts";
import type { Disk } from "../system/disk.ts";
import type { Settings } from "./settings.ts";

/** What the kubelet sets, or with protectKernelDefaults insists on. */
const KERNEL_TUNABLES = {
  "vm.overcommit_memory": "1",
  "vm.panic_on_oom": "0",
  "kernel.panic": "10",
  "kernel.panic_on_oops": "1",
  "kernel.keys.root_maxkeys": "1000000",
  "kernel.keys.root_maxbytes": "25000000",
};

async function kernelWarnings(disk: Disk): Promise<Problem[]> {
  const differing: string[] = [];
  for (const [name, wanted] of Object.entries(KERNEL_TUNABLES)) {
    const found = await disk.read(`/proc/sys/${name.replaceAll(".", "/")}`, 64).catch(() => wanted);
    if (found.toString().trim() !== wanted) differing.push(`${name}=${wanted}`);
  }
  if (differing.length === 0) return [];
  const message = "protectKernelDefaults is on, and the kernel's tunables are not those that Kubernetes expects";
  return [problem("kernel-tunables-differ", message, `Put these in /etc/sysctl.d: ${differing.join(" ")}`)];
}

export async function settingWarnings(settings: Settings, disk: Disk): Promise<Problem[]> {
  return [
    ...settings.notHonoured.map((message) => problem("setting-not-honoured", message)),
    ...(settings.protectKernelDefaults ? await kernelWarnings(disk) : []),
  ];
}
