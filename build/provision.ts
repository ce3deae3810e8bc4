/** Installs the outside programs of a full test run beforehand, since a download can outlast a test's time limit. */
import { containerdPath } from "../test/support/containerd-versions.ts";
import { DEBIAN_PACKAGES, debianPackages, isRoot, program } from "../test/support/tools.ts";

export async function provision(): Promise<void> {
  for (const name of ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"] as const) {
    await program(name);
  }
  if (!isRoot) return;
  for (const name of ["kubeadm", "kubelet", "kube-proxy"] as const) await program(name);
  await debianPackages(...Object.values(DEBIAN_PACKAGES).flat());
  for (const version of [1.7, 2] as const) await containerdPath(version);
}

if (import.meta.main) await provision();
