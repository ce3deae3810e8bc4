import { expect, test } from "bun:test";
import { parseArguments } from "../../../src/config/arguments.ts";
import { loadSettings, SETTING_FLAGS, settingsOf } from "../../../src/config/settings.ts";
import { settingWarnings } from "../../../src/config/warnings.ts";
import { capacityOf } from "../../../src/node/resources.ts";
import { LONGEST_MS } from "../../../src/values/duration.ts";
import { openSslCiphers } from "../../../src/values/tls.ts";

const missing = () => Promise.reject(Object.assign(new Error("missing"), { code: "ENOENT" }));

function load(config, flags = "", { invokedAs = "limpet", sockets = [], folders = {} } = {}) {
  const bytes = Buffer.from(JSON.stringify({ kind: "KubeletConfiguration", ...config }));
  const disk = { read: missing, list: async (folder) => ({ "/run/containerd": sockets, ...folders })[folder] ?? [] };
  const args = parseArguments(flags.split(" ").filter(Boolean), SETTING_FLAGS);
  const system = { disk, invokedAs, env: {}, machine: { hostname: () => "edge" } };
  return settingsOf({ args, config: { path: "/k.yaml", bytes }, dropIns: [] }, system);
}

const SUITES = [
  "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
  "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
  "TLS_RSA_WITH_AES_256_GCM_SHA384",
];
const WEBHOOK = {
  authentication: { anonymous: { enabled: false }, webhook: { enabled: true, cacheTTL: "0s" } },
  authorization: { mode: "Webhook", webhook: { cacheAuthorizedTTL: "0s" } },
};

// biome-ignore format: an installer a line
test.each([
  ["kubespray", { protectKernelDefaults: true, kubeletCgroups: "/system.slice/kubelet.service", podPidsLimit: -1, seccompDefault: false, eventRecordQPS: 50, maxParallelImagePulls: 1, enforceNodeAllocatable: ["pods"] }, "--v=2 --runtime-cgroups=/system.slice/containerd.service", []],
  ["EKS Hybrid Nodes", { protectKernelDefaults: true, tlsCipherSuites: SUITES, cgroupRoot: "/", hairpinMode: "hairpin-veth", featureGates: { RotateKubeletServerCertificate: true }, serializeImagePulls: false, logging: { flushFrequency: 0, verbosity: 2, options: { json: { infoBufferSize: "0" } } } }, "--cloud-provider= --image-credential-provider-bin-dir=/b --image-credential-provider-config=/c.json --node-labels=eks.amazonaws.com/compute-type=hybrid", []],
  ["k0s", { tlsCipherSuites: SUITES, tlsMinVersion: "VersionTLS12", cgroupsPerQOS: true, kubeReservedCgroup: "system.slice", memorySwap: {}, crashLoopBackOff: {}, imageMaximumGCAge: "0s", cpuManagerReconcilePeriod: "0s" }, "--containerd=/run/k0s/containerd.sock --root-dir=/var/lib/k0s/kubelet", []],
  ["k3s", { evictionMinimumReclaim: { "nodefs.available": "10%" }, failSwapOn: false, readOnlyPort: 0 }, "--cloud-provider=external --node-labels= --read-only-port=0", ["evictionMinimumReclaim"]],
  ["MicroK8s", {}, `--anonymous-auth=false --log-dir=/l --container-runtime=remote --fail-swap-on=false --eviction-hard=memory.available<100Mi,nodefs.available<1Gi --containerd=/c.sock --node-labels=microk8s.io/cluster=true,node.kubernetes.io/microk8s-worker=microk8s-worker --authentication-token-webhook=true --tls-cipher-suites=${SUITES} --serialize-image-pulls=false`, []],
  ["Talos", { protectKernelDefaults: true, tlsMinVersion: "VersionTLS13", seccompDefault: true, staticPodURL: "http://127.0.0.1:1", systemCgroups: "/system", oomScoreAdj: -450, systemReserved: { cpu: "50m", pid: "100" } }, "", ["staticPodURL"]],
])("what %s writes is accepted, with a warning only for what has no effect", async (_, config, flags, warned) => {
  const { notHonoured } = await load({ ...WEBHOOK, ...config }, flags);
  expect(notHonoured.map((message) => message.split(" ")[1])).toEqual(warned);
});

test.each([
  { defaultPodSysctls: { "net.core.somaxconn": "1" } },
  { imageServiceEndpoint: "unix:///other.sock" },
  { evictionSoft: { "memory.available": "1Gi" } },
  { fieldOfANewerKubelet: 1 },
])("%j starts, and is a problem", async (config) => {
  const [name] = Object.keys(config);
  expect(await settingWarnings(await load(config), {})).toMatchObject([
    { code: "setting-not-honoured", message: expect.stringContaining(`/k.yaml: ${name} has no effect`) },
  ]);
});

test.each([{ memorySwap: { swapBehavior: "UnlimitedSwap" } }, { allowedUnsafeSysctls: ["vm.*"] }, { runOnce: true }])(
  "%j is refused by name",
  (config) => expect(load(config)).rejects.toThrow(`/k.yaml: ${Object.keys(config)[0]}`),
);

// biome-ignore format: a case a line
test.each([
  ["--node-ip=192.0.2.1 --node-ip=192.0.2.2", { nodeIP: ["192.0.2.2"] }],
  ["--node-ip=192.0.2.1 --node-ip=", { nodeIP: [] }],
  ["--cluster-dns=10.0.0.1 --cluster-dns=10.0.0.2", { clusterDNS: ["10.0.0.1", "10.0.0.2"] }],
  ["--register-with-taints=a:NoSchedule --register-with-taints=b:NoExecute", { registerWithTaints: [{ key: "b", effect: "NoExecute" }] }],
  ["--register-with-taints=a:NoSchedule --register-with-taints=a:NoSchedule", { registerWithTaints: [{ key: "a", effect: "NoSchedule" }] }],
  ["--node-labels=edge,a=b --node-labels=a=c", { nodeLabels: { edge: "", a: "c" } }],
  ["--max-pods=0x10 --pods-per-core=010 --oom-score-adj=+5 --pod-max-pids=1_000", { maxPods: 16, podsPerCore: 8, oomScoreAdj: 5, podPidsLimit: 1000 }],
  ["--node-status-update-frequency=+20s", { nodeStatusUpdateFrequency: 20_000 }],
  ["--max-pods=0", { maxPods: 0 }],
  ["--cgroup-driver=systemd --cgroup-driver=", { cgroupDriver: "cgroupfs" }],
  ['--cluster-dns="10.0.0.1",10.0.0.2 --allowed-unsafe-sysctls="net.core.*","kernel.msg*"', { clusterDNS: ["10.0.0.1", "10.0.0.2"], allowedUnsafeSysctls: ["net.core.*", "kernel.msg*"] }],
  [`--tls-cipher-suites="${SUITES[0]}" --enforce-node-allocatable="pods"`, { tlsCipherSuites: [SUITES[0]], notHonoured: [] }],
  ["--cluster-dns=10.0.0.1\n10.0.0.2", { clusterDNS: ["10.0.0.1"] }],
  ["--cluster-dns=010.096.000.010 --address=127.0.0.01", { clusterDNS: ["10.96.0.10"], address: "127.0.0.1" }],
  ["--node-ip=::ffff:192.0.2.7,2001:0DB8::00007", { nodeIP: ["192.0.2.7", "2001:db8::7"] }],
  ["--pod-network=device --pod-cidr=010.042.007.0/24", { podCIDR: [{ family: 4, address: "10.42.7.0", prefix: 24 }] }],
  ["--eviction-pressure-transition-period=-1m --minimum-image-ttl-duration=100000h", { evictionPressureTransitionPeriod: 0, imageMinimumGCAge: 36e10 }],
  ["--node-status-update-frequency=0 --streaming-connection-idle-timeout=-1s", { nodeStatusUpdateFrequency: 100, nodeStatusReportFrequency: 1000, streamingConnectionIdleTimeout: LONGEST_MS }],
  ["--pod-max-pids=9223372036854775807 --container-log-max-files=5000 --container-log-max-size=-1", { podPidsLimit: -1, containerLogMaxFiles: 5000, containerLogMaxSize: -1 }],
  ["--eviction-hard=pid.available<.5% --system-reserved=memory=Mi", { evictionHard: { "pid.available": { share: 0.005 } }, systemReserved: { memoryBytes: 0 } }],
  ["--container-runtime-endpoint=UNIX:/run/a%20b.sock", { containerRuntimeEndpoint: "/run/a b.sock" }],
])("%j means what it does to the kubelet", async (flags, expected) => {
  expect(await load({}, flags)).toMatchObject(expected);
});

test.each([
  ["--node-ip=$NODE_IP,192.0.2.7", { nodeIP: ["192.0.2.7"] }],
  ["--cluster-dns=dns.example", { clusterDNS: [] }],
  ["--register-with-taints=a:NoSchedule-", { registerWithTaints: [] }],
])(
  "%s is a warning in the kubelet's place, since the kubelet starts with it, and else an error",
  async (flag, expected) => {
    const notHonoured = [expect.stringContaining(`${flag.split("=")[0]}: "`)];
    expect(await load({}, flag, { invokedAs: "kubelet" })).toMatchObject({ ...expected, notHonoured });
    await expect(load({}, flag)).rejects.toThrow(`${flag.split("=")[0]}[0]: `);
  },
);

test("an empty --address leaves the file's in force for `kubelet`, and is otherwise refused", async () => {
  expect((await load({ address: "192.0.2.7" }, "--address=", { invokedAs: "kubelet" })).address).toBe("192.0.2.7");
  const twice = "--healthz-bind-address=127.0.0.2 --healthz-bind-address=";
  expect((await load({}, twice, { invokedAs: "kubelet" })).healthzBindAddress).toBe("127.0.0.2");
  await expect(load({}, "--address=")).rejects.toThrow("--address: it is empty");
});

test.each(["--anonymous-auth", "--authorization-mode=AlwaysAllow", "--cpu-manager-policy=static"])(
  "%s is refused by name",
  (flag) => expect(load({}, flag)).rejects.toThrow(`${flag.split("=")[0]}: it cannot be honoured`),
);

test("protectKernelDefaults names the tunables that differ", async () => {
  const read = async (path) => (path === "/proc/sys/kernel/panic" ? "0\n" : missing());
  const [{ remedy }] = await settingWarnings(await load({ protectKernelDefaults: true }), { read });
  expect(remedy).toEndWith(": kernel.panic=10");
});

test("mergeDefaultEvictionSettings keeps the thresholds that are left out", async () => {
  const signals = async (merge) =>
    Object.keys(
      (await load({ evictionHard: { "memory.available": "1Mi" }, mergeDefaultEvictionSettings: merge })).evictionHard,
    );
  expect(await signals(false)).toEqual(["memory.available"]);
  expect(await signals(true)).toContain("nodefs.available");
});

/** A config file and one drop-in, as text. */
function loadText(main, dropIn = "", flags = []) {
  const bytes = (text) => Buffer.from(`kind: KubeletConfiguration\n${text}`);
  const notFolder = Object.assign(new Error("a file"), { code: "ENOTDIR" });
  const list = async (path) => (path === "/d" ? ["a.conf"] : Promise.reject(notFolder));
  const disk = { list, readlink: missing, read: async (path) => bytes(path === "/k.yaml" ? main : dropIn) };
  const args = parseArguments(["--config=/k.yaml", "--config-dir=/d", ...flags], SETTING_FLAGS);
  return loadSettings(args, { disk, env: {}, machine: { hostname: () => "edge" } });
}

// biome-ignore format: a case a line
test.each([
  ["maxPods: 5\nmaxPods: 7", "", { maxPods: 7, notHonoured: [] }],
  ["maxPods: 5\n---\nmaxPods: 7", "", { maxPods: 5, notHonoured: [expect.stringContaining("first document")] }],
  ["podPidsLimit: 1e+06\nmaxPods: 50.0", "", { podPidsLimit: 1_000_000, maxPods: 50 }],
  ["clusterDNS: ['', 10.96.0.10, null]", "", { clusterDNS: ["10.96.0.10"] }],
  ["maxPods: 5\nimageMinimumGCAge: 9m", "maxPods: 0\nimageMinimumGCAge: 0s", { maxPods: 110, imageMinimumGCAge: 120_000 }],
  ["maxPods: 0x0\nport: 0.0\nimageMinimumGCAge: 0h0m\nnodeStatusUpdateFrequency: '0'", "", { maxPods: 110, port: 10250, imageMinimumGCAge: 120_000, nodeStatusUpdateFrequency: 10_000 }],
  ["maxPods: 1e2\nhealthzBindAddress: localhost", "", { maxPods: 100, healthzBindAddress: "127.0.0.1" }],
  ["nodeLeaseDurationSeconds: 7200\nshutdownGracePeriod: 2h", "", { heartbeatMs: 1_800_000, shutdownGracePeriod: 7_200_000 }],
  ["clusterDNS: [dns.example, 10.96.0.10]", "", { clusterDNS: ["10.96.0.10"], notHonoured: [expect.stringContaining('/k.yaml: clusterDNS: "dns.example"')] }],
  ["logging.verbosity: 5", "", { "logging.verbosity": 0, notHonoured: [expect.stringContaining("must be nested")] }],
  ["shutdownGracePeriod: 0s", "", { shutdownGracePeriod: 0 }],
  ["enforceNodeAllocatable: []", "", { notHonoured: [expect.stringContaining("enforceNodeAllocatable")] }],
])("%j with the drop-in %j is read as the kubelet reads it", async (main, dropIn, expected) => {
  expect(await loadText(main, dropIn)).toMatchObject(expected);
});

test("a drop-in's thresholds are laid over the defaults, unless the file or a flag has its own", async () => {
  const signals = async (main, flags) =>
    Object.keys((await loadText(main, "evictionHard: {memory.available: 1Mi}", flags)).evictionHard);
  expect(await signals("")).toContain("nodefs.available");
  expect(await signals("evictionHard: {pid.available: 1}")).toEqual(["pid.available", "memory.available"]);
  expect(await signals("", ["--eviction-hard=pid.available<1"])).toEqual(["pid.available"]);
});

test("flags that only older kubelets have are accepted, and so is no limit on a session", async () => {
  const flags = "--cloud-config= --keep-terminated-pod-volumes=false --register-schedulable --iptables-drop-bit=15";
  expect(await load({}, `${flags} --streaming-connection-idle-timeout=0`)).toMatchObject({
    notHonoured: [],
    streamingConnectionIdleTimeout: LONGEST_MS,
  });
});

test("the kubelet's default runtime is used only under its name, and only if that socket is there", async () => {
  const endpoint = async (invokedAs, sockets) => (await load({}, "", { invokedAs, sockets })).containerRuntimeEndpoint;
  expect(await endpoint("kubelet", ["containerd.sock"])).toBe("/run/containerd/containerd.sock");
  expect([await endpoint("kubelet", []), await endpoint("limpet", ["containerd.sock"])]).toEqual([
    undefined,
    undefined,
  ]);
});

test.each(["limpet", "kubelet"])("a node with %s's pods waits for a default runtime that is late", async (owner) => {
  const device = { invokedAs: "kubelet", folders: { [`/var/lib/${owner}/pods`]: ["uid"] } };
  expect((await load({}, "", device)).containerRuntimeEndpoint).toBe("/run/containerd/containerd.sock");
  expect((await load({}, "--container-runtime-endpoint=", device)).containerRuntimeEndpoint).toBeUndefined();
});

test("podsPerCore lowers the Node's capacity, and never raises it", async () => {
  const pods = async (podsPerCore) =>
    capacityOf(await load({ podsPerCore, containerRuntimeEndpoint: "/cri" }), { cpus: 4 }).pods;
  expect([await pods(0), await pods(2), await pods(99)]).toEqual([110, 8, 110]);
});

test("Go's cipher suites become OpenSSL's", () => {
  expect(openSslCiphers([...SUITES, "TLS_AES_128_GCM_SHA256"])).toEqual([
    "ECDHE-ECDSA-AES128-GCM-SHA256",
    "ECDHE-RSA-CHACHA20-POLY1305",
    "AES256-GCM-SHA384",
  ]);
});

test("a verbosity over 10, and periods of several hours, are accepted", async () => {
  const flags = "--v=99 --eviction-pressure-transition-period=2h --authorization-webhook-cache-authorized-ttl=24h";
  expect(await load({}, flags)).toMatchObject({
    "logging.verbosity": 99,
    evictionPressureTransitionPeriod: 7_200_000,
    "authorization.webhook.cacheAuthorizedTTL": 86_400_000,
  });
});

test.each([
  [{}, []],
  [{ idsPerPod: 65_536 }, []],
  [{ idsPerPod: 131_072 }, [expect.stringContaining("userNamespaces.idsPerPod has no effect")]],
])("userNamespaces: %j is a warning only if it asks for other ids than a pod gets", async (userNamespaces, warned) => {
  expect((await load({ userNamespaces })).notHonoured).toEqual(warned);
});
