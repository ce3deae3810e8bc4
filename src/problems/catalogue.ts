export type Severity = "error" | "warning";

interface Entry {
  severity: Severity;
  /** Used where the code that found the problem has nothing more exact to say. */
  remedy: string;
}

const error = (remedy: string): Entry => ({ severity: "error", remedy });
const warning = (remedy: string): Entry => ({ severity: "warning", remedy });

/**
 * Everything that can be wrong, root causes first. Codes are a public interface: add, never rename.
 * Each has an entry in docs/troubleshooting.md.
 */
export const CATALOGUE = {
  "config-invalid": error("Correct the setting. `limpet --help` lists them."),
  "state-unwritable": error(
    "Use sudo, or make the folder writable by the agent's user, or choose another with --root-dir.",
  ),
  "agent-running": error("Stop the other agent (systemctl stop limpet), or give this one its own --root-dir."),
  "clock-wrong": warning("Where NTP is blocked, give limpet --set-clock. Otherwise run: timedatectl set-ntp true"),
  "credential-missing": error(
    "Run `kubeadm token create --print-join-command` on the control plane, then `limpet join` here with its arguments.",
  ),
  "credential-invalid": error("Replace the file with a whole certificate and its own key, or run `limpet join` again."),
  "credential-expired": error(
    "Run `kubeadm token create --print-join-command` on the control plane, then `limpet join` here with its arguments.",
  ),
  "exec-plugin-failed": error("Run the plugin's command by hand as the agent's user, and mend what it reports."),
  "dns-failed": error("Check the server's name in the kubeconfig, and the name servers in /etc/resolv.conf."),
  "proxy-failed": error("Check proxy-url in the kubeconfig, or HTTPS_PROXY and NO_PROXY in the agent's environment."),
  "network-unreachable": error("Check the device's link and routes: ip route"),
  "connection-refused": error("Check that the API server is running and that the port is right."),
  "connection-timeout": error("Check the device's link, and any firewall or balancer on the way to the API server."),
  "tls-failed": error("Check that the address is the API server's, and that nothing on the way intercepts TLS."),
  "server-untrusted": error(
    "Put the cluster's CA in the kubeconfig's certificate-authority, or run `limpet join` again.",
  ),
  "server-name-mismatch": error("Use one of the certificate's names as the server, or set tls-server-name to one."),
  "connection-lost": error("limpet reconnects by itself. If this lasts, check the link and any balancer on the way."),
  "credential-rejected": error(
    "The credential is revoked or from another cluster. Replace it, or run `limpet join` with a new token.",
  ),
  "node-name-mismatch": error("Set --hostname-override to the name in the credential, or get one for this name."),
  forbidden: error("Run the API server with --authorization-mode=Node,RBAC, and give the device a node's credential."),
  "discovery-failed": error("Get fresh arguments on the control plane: kubeadm token create --print-join-command"),
  "server-throttling": warning("limpet waits as asked. If this lasts, look at the API server's load."),
  "server-error": error("Look at the API server: kubectl get --raw '/readyz?verbose'"),
  "request-refused": error("Look for an admission policy or webhook that refuses this request."),
  "csr-denied": error("Find out why with `kubectl describe csr`. limpet asks again with a new key."),
  "csr-pending": warning("Approve the request: kubectl certificate approve NAME"),
  "node-deleted": error("Restart limpet to register again, or set reregisterNode: true."),
  "node-name-in-use": error(
    "Give each device its own name (--hostname-override) and its own credential (limpet join).",
  ),
  "runtime-unreachable": error("Check that the container runtime is running, and --container-runtime-endpoint."),
  "pod-network-not-ready": error("Install a CNI plugin and its configuration, usually in /etc/cni/net.d."),
  "cgroup-missing": error("Add cgroup_enable=memory to the kernel's command line, and reboot."),
  "host-program-missing": error("Install util-linux and coreutils, or BusyBox: apt install mount coreutils"),
  "loop-stuck": error("Restart the agent (systemctl restart limpet), and look for a hung disk or mount."),
  "internal-error": error(
    "This is a bug in limpet, which will try again. Report it, with the output of: journalctl -u limpet -n 200",
  ),
  "credential-expiring": warning("Replace the credential before then, or let limpet renew it (rotateCertificates)."),
  "ca-bundle-unusable": warning("Put the cluster's CAs, in PEM, under the ConfigMap's key ca.crt."),
  "issuer-not-first": warning("limpet asks for another. If this lasts, put the CA that signs first in the bundle."),
  "upgrade-failed": warning("Release a newer version. To see why this one failed: journalctl -u limpet-upgrade"),
  "upgrade-check-failed": warning("Mend that. The timer checks again within two days, or run: sudo limpet upgrade"),
  "kubeconfig-missing": warning("Put it back, or run `limpet join` again, before the agent next starts."),
  "not-a-node": warning("Give the device a node's own credential, which is worth less to a thief: limpet join"),
  "exec-plugin-disabled": warning("Remove the token or client certificate from the kubeconfig's user, or remove exec."),
  "tls-unverified": warning(
    "Use an https:// server without insecure-skip-tls-verify, and give the cluster's CA in certificate-authority.",
  ),
  "http1-only": warning("Let the balancer pass TLS through, or offer HTTP/2, to use fewer connections and less data."),
  "large-packets-dropped": warning(
    "limpet gets through with small ones, but image pulls may hang. Lower the MTU: ip link set dev DEVICE mtu 1280",
  ),
  "endpoint-down": warning("Check that API server, or take it out of --api-servers."),
  "data-use-high": warning("Find the cause with: limpet status"),
  "clock-skew": warning("Keep the clock in step: timedatectl set-ntp true"),
  "clock-not-set": warning("Give the agent CAP_SYS_TIME. For the service, run: sudo limpet install"),
  "version-skew": warning("Upgrade limpet, or set kubeletVersion in the config file to the cluster's version."),
  "setting-not-honoured": warning("Remove the setting, or run the kubelet on a device that needs it."),
  "kernel-tunables-differ": warning("Set the tunables in /etc/sysctl.d, or turn protectKernelDefaults off."),
  "node-ip-not-found": warning(
    "Bring up the interface that has it, or correct --node-ip: `ip address` lists the device's. If a router forwards that address to the device, leave it.",
  ),
  "registry-login-failed": warning("Correct the file, or run the provider by hand as root to see why it fails."),
  "cluster-dns-missing": warning(
    "Set clusterDNS to the address from `kubectl -n kube-system get service kube-dns`, and clusterDomain, usually to cluster.local. Then restart limpet, and recreate the pods.",
  ),
  "cluster-domain-assumed": warning(
    "Set clusterDomain, even if it is cluster.local, and restart limpet. If it is another, recreate the pods. CoreDNS has it after the word kubernetes: kubectl -n kube-system get configmap coredns -o yaml",
  ),
  "disk-nearly-full": warning("Free some space, so that a renewed certificate can be stored."),
  "node-not-in-view": warning("Mend any problem listed before this one, or create the Node if registerNode is off."),
  "no-runtime-taint": warning("Have an administrator run: kubectl taint node NAME limpet/no-runtime:NoSchedule-"),
  "limits-not-enforced": warning("Boot a kernel that has the option that the problem names."),
  "cgroup-driver-mismatch": warning("Set cgroupDriver to the runtime's driver."),
  "mount-not-shared": warning("Run: sudo mount --make-rshared /"),
  "node-api-unavailable": warning("Stop what holds the port (a kubelet?), or choose another --port or --address."),
  "gateway-unavailable": warning(
    "Check --gateway, and that the gateway is running: kubectl get pods -A -l app.kubernetes.io/name=limpet-gateway",
  ),
  "serving-file-invalid": warning("Correct the file. limpet reads it again by itself."),
  "manifest-invalid": warning("Correct the file. The pod that it last described keeps running."),
  "mirror-pod-refused": warning(
    "Create the pod's namespace, or mend what else the API server names. limpet tries again within 15 minutes.",
  ),
  "device-plugin-failing": warning("Look at the plugin's log, and restart or update it. Only its own pods wait."),
  "pod-sync-failing": warning(
    "Look at the container runtime's log. If it shows nothing, report this as a bug in limpet.",
  ),
  "pod-not-starting": warning("Mend what the pod lacks. Its Events say more: kubectl describe pod NAME"),
  "pod-cleanup-failing": warning("limpet keeps trying. Look at the container runtime's log, and reboot if this lasts."),
  "checkpoint-damaged": warning(
    "Connect the device: that pod starts, and is stored again, once the API server answers.",
  ),
  "checkpoint-unwritable": warning("Free some space under --root-dir. Until then the pod may not survive a reboot."),
} as const satisfies Record<string, Entry>;

export type Code = keyof typeof CATALOGUE;
