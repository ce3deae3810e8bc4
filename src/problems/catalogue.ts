export type Severity = "error" | "warning";

interface Entry {
  severity: Severity;
  /** For the manual. */
  meaning: string;
  /** Used where the code that found the problem has nothing more exact to say. */
  remedy: string;
}

const error = (meaning: string, remedy: string): Entry => ({ severity: "error", meaning, remedy });
const warning = (meaning: string, remedy: string): Entry => ({ severity: "warning", meaning, remedy });

/**
 * Everything that can be wrong, root causes first. Codes are a public interface: add, never rename.
 * `npm run docs` lists them in docs/troubleshooting.md.
 */
export const CATALOGUE = {
  "config-invalid": error("A flag or file is wrong.", "Correct the setting. `limpet help settings` lists them."),
  "state-unwritable": error(
    "The state folder cannot be written.",
    "Use sudo, make the folder writable, or choose another --root-dir.",
  ),
  "agent-running": error(
    "Another agent has this state folder.",
    "Stop the other agent (systemctl stop limpet), or give this one its own --root-dir.",
  ),
  "clock-wrong": warning(
    "The clock is over 30 days off, or outside a certificate's dates.",
    "Where NTP is blocked, give limpet --set-clock. Otherwise run: timedatectl set-ntp true",
  ),
  "credential-missing": error(
    "The device has not joined.",
    "Run `limpet join` with the arguments from `kubeadm token create --print-join-command`.",
  ),
  "credential-invalid": error("The stored certificate is damaged.", "Replace the file, or run `limpet join` again."),
  "credential-expired": error(
    "The credential has expired.",
    "Run `limpet join` with the arguments from `kubeadm token create --print-join-command`.",
  ),
  "exec-plugin-failed": error(
    "The credential plugin gave no credential.",
    "Mend what the plugin reports. To try it again: sudo limpet --once",
  ),
  "dns-failed": error(
    "The server's name does not resolve.",
    "Check the server's name in the kubeconfig, and the name servers in /etc/resolv.conf.",
  ),
  "proxy-failed": error(
    "The proxy is unreachable, or refuses.",
    "Check proxy-url in the kubeconfig, or HTTPS_PROXY and NO_PROXY in the agent's environment.",
  ),
  "network-unreachable": error("There is no route to the server.", "Check the device's link and routes: ip route"),
  "connection-refused": error(
    "Nothing listens at that port.",
    "Check that the API server is running and that the port is right.",
  ),
  "connection-timeout": error(
    "The server does not answer.",
    "Check the device's link, and any firewall or balancer on the way to the API server.",
  ),
  "tls-failed": error(
    "What answers does not speak TLS, or its certificate may not sign a handshake.",
    "Check that the address is the API server's, and that nothing on the way intercepts TLS.",
  ),
  "server-untrusted": error(
    "The server's certificate is expired, weak or from another CA.",
    "Put the cluster's CA in the kubeconfig's certificate-authority, or run `limpet join` again.",
  ),
  "server-name-mismatch": error(
    "The server's certificate is for other names.",
    "Use one of the certificate's names as the server, or set tls-server-name to one.",
  ),
  "connection-lost": error(
    "The peer closed the connection.",
    "limpet reconnects by itself. If this lasts, check the link and any balancer on the way.",
  ),
  "credential-rejected": error(
    "The API server answers 401.",
    "The credential is revoked or from another cluster. Replace it, or run `limpet join` with a new token.",
  ),
  "node-name-mismatch": error(
    "The credential is another node's.",
    "Set --hostname-override to the name in the credential, or get one for this name.",
  ),
  forbidden: error(
    "The credential lacks a permission.",
    "Run the API server with --authorization-mode=Node,RBAC, and give the device a node's credential.",
  ),
  "discovery-failed": error(
    "The token does not verify cluster-info.",
    "Get fresh arguments on the control plane: kubeadm token create --print-join-command",
  ),
  "server-throttling": warning(
    "The API server answers 429.",
    "limpet waits as asked. If this lasts, look at the API server's load.",
  ),
  "server-error": error("The API server answers 5xx.", "Look at the API server: kubectl get --raw '/readyz?verbose'"),
  "request-refused": error(
    "The API server refuses a request's content.",
    "Look for an admission policy or webhook that refuses this request.",
  ),
  "csr-denied": error(
    "A certificate request was denied or deleted.",
    "Find out why with `kubectl describe csr`. limpet asks again with a new key.",
  ),
  "csr-pending": warning(
    "A certificate request awaits approval.",
    "Approve the request: kubectl certificate approve NAME",
  ),
  "node-deleted": error(
    "There is no Node, and limpet may not create one.",
    "Restart limpet to register again, or set reregisterNode: true.",
  ),
  "node-name-in-use": error(
    "Another device uses this Node, as a cloned card does.",
    "Give each device its own name and credential: limpet join --node-name NAME",
  ),
  "runtime-unreachable": error(
    "The container runtime does not answer.",
    "Check that the container runtime is running, and --container-runtime-endpoint.",
  ),
  "runtime-not-set": error(
    "The device has stored pods, but no container runtime is set.",
    'Set containerRuntimeEndpoint, to "" if the device is to run no pods, and restart limpet.',
  ),
  "pod-network-failed": error(
    "limpet cannot set up the rules, routes or DNS of the device's pod network.",
    "Install nftables, and run limpet as root on a kernel with nftables, NAT and conntrack's netlink. To find what is missing, run: limpet --once",
  ),
  "pod-network-not-ready": error(
    "The runtime has no pod network.",
    "Install a CNI plugin and its configuration, usually in /etc/cni/net.d. Or have limpet make the network, with --pod-network device.",
  ),
  "cgroup-missing": error(
    "The memory cgroup is off.",
    "Add cgroup_enable=memory to the kernel's command line, and reboot.",
  ),
  "host-program-missing": error(
    "A program that pods need is missing.",
    "Install util-linux and coreutils, or BusyBox: apt install mount coreutils",
  ),
  "service-failing": error("The service keeps exiting.", "Find the cause with: journalctl -u limpet -n 50"),
  "loop-stuck": error(
    "One of the agent's loops hangs.",
    "Restart the agent (systemctl restart limpet), and look for a hung disk or mount.",
  ),
  "internal-error": error(
    "limpet met an error that it does not know.",
    "This is a bug in limpet. Report it, with the output of: journalctl -u limpet -n 200",
  ),
  "credential-expiring": warning(
    "The credential is in the last fifth of its life.",
    "Replace the credential before then, or let limpet renew it (rotateCertificates).",
  ),
  "ca-bundle-unusable": warning(
    "The CA bundle cannot be used, so the old CAs stay.",
    "Put the cluster's CAs, in PEM, under the ConfigMap's key ca.crt.",
  ),
  "issuer-not-first": warning(
    "The certificate is not from the bundle's first CA.",
    "limpet asks for another. If this lasts, put the CA that signs first in the bundle.",
  ),
  "change-undone": warning(
    "A new binary, new settings or a changed unit failed their trial, and the old ones run.",
    "Correct the change, and install it again. To keep what runs now: sudo limpet install",
  ),
  "guard-failing": warning(
    "The binary and unit that work cannot be copied, or put back.",
    "Correct the cause, which is most often a full disk. limpet tries again each minute.",
  ),
  "upgrade-failed": warning(
    "A release failed its trial, and the old version runs.",
    "Release a newer version. To see why this one failed: journalctl -u limpet-upgrade",
  ),
  "upgrade-check-failed": warning(
    "The daily check for a release failed.",
    "The timer checks again within two days. To check now: sudo limpet upgrade",
  ),
  "kubeconfig-missing": warning(
    "The kubeconfig was deleted under the agent.",
    "Put it back, or run `limpet join` again, before the agent next starts.",
  ),
  "not-a-node": warning("The credential is not a node's.", "Give the device a node's own credential: limpet join"),
  "exec-plugin-disabled": warning(
    "A token or certificate hides the credential plugin.",
    "Remove the token or client certificate from the kubeconfig's user, or remove exec.",
  ),
  "tls-unverified": warning(
    "The server is not verified.",
    "Use an https:// server without insecure-skip-tls-verify, and give the cluster's CA in certificate-authority.",
  ),
  "http1-only": warning(
    "The path offers no HTTP/2.",
    "To save data, let the balancer pass TLS through or offer HTTP/2.",
  ),
  "large-packets-dropped": warning(
    "The path drops large packets.",
    "limpet gets through with small ones, but image pulls may hang. Lower the MTU: ip link set dev DEVICE mtu 1280",
  ),
  "endpoint-down": warning(
    "One of several API servers does not answer.",
    "Check that API server, or take it out of --api-servers.",
  ),
  "data-use-high": warning("Traffic stays above five times the idle rate.", "Find the cause with: limpet status"),
  "clock-skew": warning(
    "The clock is over 30 s from the API server's.",
    "Keep the clock in step: timedatectl set-ntp true",
  ),
  "clock-not-set": warning(
    "The kernel refused to set the clock.",
    "Give the agent CAP_SYS_TIME. For the service, run: sudo limpet install",
  ),
  "version-skew": warning(
    "The Node's version does not suit the server's.",
    "Upgrade limpet, or set kubeletVersion in the config file to the cluster's version.",
  ),
  "setting-not-honoured": warning(
    "A kubelet setting asks for what limpet does not do.",
    "Remove the setting, or run the kubelet on a device that needs it.",
  ),
  "kernel-tunables-differ": warning(
    "A kernel tunable is not Kubernetes's.",
    "Set the tunables in /etc/sysctl.d, or turn protectKernelDefaults off.",
  ),
  "node-status-overwritten": warning(
    "Something else keeps changing the Node's status.",
    "Find the other writer: kubectl get node NAME --show-managed-fields -o yaml",
  ),
  "node-ip-not-found": warning(
    "No interface has the Node's address.",
    "Bring up the interface, or correct --node-ip, unless a router forwards that address.",
  ),
  "registry-login-failed": warning(
    "A registry login or provider cannot be used.",
    "Correct the file, or run the provider by hand as root to see why it fails.",
  ),
  "pod-network-blocked": warning(
    "Another firewall on the device drops pods' traffic.",
    "Accept the pods' range in that firewall's input and forward chains.",
  ),
  "pod-cidr-in-use": warning(
    "The pods' range overlaps a network of the device.",
    "Set podCIDR to a private range that the site does not use, and reboot.",
  ),
  "pod-network-changed": warning(
    "Pods that started before podNetwork or podCIDR changed are still on the old network.",
    "Delete those pods, or reboot the device.",
  ),
  "service-unreachable": warning(
    "A Service that was called leads nowhere from this device.",
    "Run a ready pod of that Service on this device, or give the Service a load balancer or externalIPs that the device can reach.",
  ),
  "services-not-stored": warning(
    "What the pod network needs after a reboot with no network is not on the disk.",
    "Check that the state folder has room and can be written. limpet stores it again by itself.",
  ),
  "network-pod-held": warning(
    "The cluster's kube-proxy or flannel has a pod on a device that needs neither.",
    "Give its DaemonSet a node affinity that excludes the label limpet/network.",
  ),
  "cluster-dns-missing": warning(
    "Pods cannot look up Services.",
    "Set clusterDNS (`kubectl -n kube-system get service kube-dns`) and clusterDomain (usually cluster.local), restart limpet, and recreate the pods.",
  ),
  "cluster-domain-assumed": warning(
    "The cluster's domain is a guess.",
    "Set clusterDomain and restart limpet. Unless it is cluster.local, recreate the pods. To find it: kubectl -n kube-system get configmap coredns -o yaml",
  ),
  "disk-nearly-full": warning(
    "Under 5% of the disk is free.",
    "Free some space, so that a renewed certificate can be stored.",
  ),
  "node-not-in-view": warning(
    "Pods wait until the Node has been seen.",
    "Mend any problem listed before this one, or create the Node if registerNode is off.",
  ),
  "restart-needed": warning(
    "The config has changed since the agent started. Only `limpet status` shows this.",
    "Run `sudo limpet install`, or restart the agent.",
  ),
  "no-runtime-taint": warning(
    "The Node keeps its taint from when it had no runtime.",
    "Have an administrator run: kubectl taint node NAME limpet/no-runtime:NoSchedule-",
  ),
  "limits-not-enforced": warning(
    "The kernel cannot enforce a kind of limit.",
    "Boot a kernel that has the option that the problem names.",
  ),
  "cgroup-driver-mismatch": warning(
    "limpet follows the runtime's cgroup driver, not the setting.",
    "Set cgroupDriver to the runtime's driver.",
  ),
  "mount-not-shared": warning("Volumes cannot have mountPropagation.", "Run: sudo mount --make-rshared /"),
  "node-api-unavailable": warning(
    "The port for logs and exec cannot be opened.",
    "Stop what holds the port (a kubelet?), or choose another --port or --address.",
  ),
  "gateway-unavailable": warning(
    "Logs and exec cannot pass the gateway.",
    "Check --gateway, and that the gateway is running: kubectl get pods -A -l app.kubernetes.io/name=limpet-gateway",
  ),
  "serving-file-invalid": warning(
    "A TLS file of the node API cannot be used.",
    "Correct the file. limpet reads it again by itself.",
  ),
  "manifest-invalid": warning(
    "A static pod's file cannot be used.",
    "Correct the file. The pod that it last described keeps running.",
  ),
  "mirror-pod-refused": warning(
    "The cluster does not see a static pod.",
    "Create the pod's namespace, or mend what else the API server names. limpet tries again within 15 minutes.",
  ),
  "device-plugin-failing": warning(
    "A device plugin is refused, does not answer, or sends no usable list.",
    "Look at the plugin's log, and restart or update it. Only its own pods wait.",
  ),
  "plugin-not-supported": warning(
    "A CSI or DRA driver runs here, and limpet cannot use it.",
    "Keep the driver's DaemonSet off this node, with a node selector or affinity.",
  ),
  "pod-sync-failing": warning(
    "limpet cannot see or update what the runtime has of a pod.",
    "Look at the container runtime's log. If it shows nothing, report this as a bug in limpet.",
  ),
  "image-pull-failing": warning(
    "A pull keeps stalling or has no room on the disk, or an image that the Node lists for pre-pulling cannot be had.",
    "Check the image's name, and the way from the device to its registry. limpet keeps trying, and resumes.",
  ),
  "pod-not-starting": warning(
    "A pod keeps failing to start.",
    "Mend what the pod lacks. Its Events say more: kubectl describe pod NAME",
  ),
  "pod-update-failing": warning(
    "A pod runs, but its status, images, limits, volumes or log links cannot be brought up to date.",
    "Mend what the message names. limpet tries again every minute.",
  ),
  "pod-status-contested": warning(
    "Something else keeps rewriting a pod's status or mirror. limpet corrects it twice an hour.",
    "Look for a second device with this node's name, or a controller that writes pods' statuses.",
  ),
  "pod-support-failing": warning(
    "Log rotation, the pod CIDR, the iptables hint, device plugins or the check of the firewall cannot be set up.",
    "Mend what the message names. limpet keeps trying.",
  ),
  "pod-cleanup-failing": warning(
    "Part of a pod cannot be removed.",
    "limpet keeps trying. Look at the container runtime's log, and reboot if this lasts.",
  ),
  "housekeeping-failing": warning(
    "Eviction or garbage collection keeps failing.",
    "Mend what the message names, or disk or memory may run out.",
  ),
  "checkpoint-damaged": warning(
    "A stored pod is unreadable.",
    "Connect the device: that pod starts, and is stored again, once the API server answers.",
  ),
  "checkpoint-unwritable": warning(
    "A pod cannot be stored.",
    "Free some space under --root-dir. Until then the pod may not survive a reboot.",
  ),
} as const satisfies Record<string, Entry>;

export type Code = keyof typeof CATALOGUE;
