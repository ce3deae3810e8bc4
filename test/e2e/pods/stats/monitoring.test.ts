/** What monitoring systems read, beside the real kubelet's answers for the same pod. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { condition, nodePath } from "../../../support/api.ts";
import { ask } from "../../../support/callers.ts";
import { addClaim } from "../../../support/claims.ts";
import { tempDir } from "../../../support/cleanup.ts";
import { Host } from "../../../support/host.ts";
import { parseMetrics } from "../../../support/metrics.ts";
import { agentOptions, container, podCluster, Site, startSite, staying } from "../../../support/pods.ts";
import { freePort } from "../../../support/ports.ts";
import { Child, lastLines } from "../../../support/process.ts";
import { DEBIAN_PACKAGES, debianPackages, lacksRoot } from "../../../support/tools.ts";
import { until } from "../../../support/wait.ts";

const MIB = 1 << 20;
const STORY_MS = 300_000;
const TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const METRICS = ["/metrics", "/metrics/cadvisor", "/metrics/probes", "/metrics/resource", "/metrics/slis"];
/** It does a known amount of everything, and then nothing, so that figures taken at different times agree. */
const WORK = `head -c 8388608 /dev/zero >/memory/file; head -c 2097152 /dev/zero >/scratch/file
  head -c 1048576 /dev/zero >/layer; sync /scratch/file /layer; seq 20000
  ping -q -c 1 -s 50000 $HOST_IP; i=0; while [ $i -lt 60000 ]; do i=$((i+1)); done; echo DONE`;

/** Each leaf of a JSON value, by its path. A list's entries go by their names. */
function leaves(value, path = "") {
  if (typeof value !== "object" || value === null) return { [path]: value };
  const key = (name, inner) => (Array.isArray(value) ? String(inner.name ?? name).replace(/-access-.*/, "") : name);
  return Object.assign(
    {},
    ...Object.entries(value).map(([name, inner]) => leaves(inner, `${path}/${key(name, inner)}`)),
  );
}

/** The figures that are further from the kubelet's than a share of it plus a margin, or that either lacks. */
function apart(ours, theirs, margins) {
  return Object.entries(margins)
    .filter(([key, [share, margin]]) => !(Math.abs(ours[key] - theirs[key]) <= share * theirs[key] + margin))
    .map(([key]) => `${key}: ${ours[key]}, and the kubelet has ${theirs[key]}`);
}
const SAME = [0, 0];
const MEMORY = [0.1, MIB];
/** The same work takes more or less CPU time as the machine is busier. */
const CPU = [0.6, 0];

describe.skipIf(lacksRoot("monitoring")).concurrent("monitoring", () => {
  const stack = new AsyncDisposableStack();
  let network, cluster, host, peer, site, peerSite, port, admin;
  const read = ({ name }, path) => cluster.api.text(`${nodePath(name)}/proxy${path}`);

  async function runWorker(where) {
    await where.host.sh("mkdir -p /var/lib/data");
    const volumes = [
      { name: "memory", emptyDir: { medium: "Memory" } },
      { name: "scratch", emptyDir: {} },
      await addClaim(where, "data", { local: { path: "/var/lib/data" } }),
    ];
    const main = container({
      command: staying(WORK),
      env: [{ name: "HOST_IP", valueFrom: { fieldRef: { fieldPath: "status.hostIP" } } }],
      resources: { limits: { cpu: "200m", memory: "64Mi" } },
      volumeMounts: volumes.map(({ name }) => ({ name, mountPath: `/${name}` })),
    });
    const probed = container({ readinessProbe: { exec: { command: ["true"] } } });
    await Promise.all([
      where.run("worker", { volumes, containers: [main] }),
      where.run("probed", { containers: [probed] }),
    ]);
    await where.untilOutput("worker", /DONE/);
  }

  /** A service account's token that may get those subresources of Nodes. */
  async function tokenFor(name, ...subresources) {
    const rbac = "/apis/rbac.authorization.k8s.io/v1";
    const metadata = { name: `${site.namespace}-${name}` };
    const rules = [{ apiGroups: [""], verbs: ["get"], resources: subresources.map((each) => `nodes/${each}`) }];
    await cluster.api.create(`${rbac}/clusterroles`, { metadata, rules });
    await cluster.api.create(`${rbac}/clusterrolebindings`, {
      metadata,
      roleRef: { apiGroup: "rbac.authorization.k8s.io", kind: "ClusterRole", name: metadata.name },
      subjects: [{ kind: "ServiceAccount", name, namespace: site.namespace }],
    });
    await site.add("serviceaccounts", name, {});
    return (await cluster.api.create(`${site.path("serviceaccounts", name)}/token`, { spec: {} })).status.token;
  }

  beforeAll(async () => {
    await debianPackages(...DEBIAN_PACKAGES.monitoring);
    ({ network, cluster } = await podCluster());
    [host, peer] = (await Promise.all([Host.start({ network }), Host.start({ network })])).map((it) => stack.use(it));
    await peer.startKubelet(cluster, { config: { volumeStatsAggPeriod: "3s" } });
    ({ site } = await startSite(cluster, host));
    await cluster.api.untilReady(peer.name);
    peerSite = await Site.create(cluster, peer);
    await Promise.all([runWorker(site), runWorker(peerSite)]);
    port = await host.expose(10250);
    admin = await cluster.ca.issue("O=system:masters, CN=admin");
  }, STORY_MS);
  afterAll(() => stack.disposeAsync());

  /** The kubelet samples every 10 s or so, and containerd measures a layer as rarely. */
  async function untilAlike(what, figures, margins) {
    let differences = [];
    const alike = async () => {
      const [ours, theirs] = await Promise.all([figures(host), figures(peer)]);
      differences = apart(ours, theirs, margins);
      return differences.length === 0 && [ours, theirs];
    };
    const explain = () => differences.join("\n");
    return until(`${what} to agree with the kubelet's`, alike, { timeoutMs: 90_000, intervalMs: 2000, explain });
  }

  test(
    "the summary has the kubelet's fields and values",
    async () => {
      const figures = async (device) => {
        const { node, pods } = JSON.parse(await read(device, "/stats/summary"));
        return leaves({ node, pod: pods.find(({ podRef }) => podRef.name === "worker") });
      };
      const [ours, theirs] = await untilAlike("the summary", figures, {
        "/node/fs/capacityBytes": SAME,
        "/node/fs/usedBytes": [0.05, 0],
        "/node/runtime/imageFs/usedBytes": [0.2, 0],
        "/node/rlimit/maxpid": SAME,
        "/pod/cpu/usageCoreNanoSeconds": CPU,
        "/pod/cpu/usageNanoCores": [0, 2e6],
        "/pod/memory/workingSetBytes": MEMORY,
        "/pod/memory/availableBytes": [0, 2 * MIB],
        "/pod/network/txBytes": [0.05, 0],
        "/pod/network/rxBytes": [0.1, 0],
        "/pod/network/rxErrors": SAME,
        "/pod/volume/scratch/usedBytes": SAME,
        "/pod/volume/scratch/inodesUsed": SAME,
        "/pod/volume/memory/usedBytes": SAME,
        "/pod/volume/memory/capacityBytes": SAME,
        "/pod/volume/data/capacityBytes": SAME,
        "/pod/volume/data/usedBytes": [0.05, 0],
        "/pod/ephemeral-storage/usedBytes": [0.02, 0],
        "/pod/containers/main/cpu/usageCoreNanoSeconds": CPU,
        "/pod/containers/main/memory/workingSetBytes": MEMORY,
        "/pod/containers/main/memory/usageBytes": [0.2, 2 * MIB],
        "/pod/containers/main/memory/rssBytes": [0.5, MIB / 8],
        "/pod/containers/main/memory/pageFaults": [0.5, 0],
        "/pod/containers/main/rootfs/usedBytes": [0.02, 0],
        "/pod/containers/main/logs/usedBytes": [0.02, 0],
      });
      expect(ours["/pod/memory/workingSetBytes"]).toBeGreaterThan(8 * MIB);
      expect(ours["/pod/network/txBytes"]).toBeGreaterThan(50_000);
      expect(ours).toMatchObject({ "/node/nodeName": host.name, "/pod/volume/data/pvcRef/name": "data" });
      for (const name of ["kubelet", "runtime", "pods"])
        expect(ours[`/node/systemContainers/${name}/memory/workingSetBytes`]).toBeGreaterThan(0);
      // The kubelet also has free swap, and zeros for stalls that the kernel does not keep. Its bridge has another name.
      const extra = /\/psi\/|\/io\/|swapAvailable|^\/node\/network\//;
      expect(Object.keys(theirs).filter((key) => !(key in ours) && !extra.test(key))).toEqual([]);

      const brief = JSON.parse(await read(host, "/stats/summary?only_cpu_and_memory=true"));
      expect(Object.keys(leaves(brief)).filter((key) => /fs|network|volume/.test(key))).toEqual([]);
      expect(brief.node.cpu.usageNanoCores).toBeGreaterThan(0);
    },
    STORY_MS,
  );

  test(
    "the series have the kubelet's labels and values",
    async () => {
      // The kubelet has no series for its checks until they have been run.
      await read(peer, "/healthz");
      const labelNames = {};
      const figures = async (device) => {
        const samples = parseMetrics((await Promise.all(METRICS.map((path) => read(device, path)))).join("\n"));
        const found = {};
        labelNames[device.name] = {};
        for (const { name, labels, value } of samples.filter(({ labels }) => labels.pod !== "probed")) {
          const owner = labels.container || (labels.image ? "sandbox" : labels.pod && "pod") || labels.container_state;
          found[[name, owner ?? labels.name, labels.interface].filter(Boolean).join(" ")] ??= value;
        }
        for (const { name, labels } of samples) labelNames[device.name][name] ??= Object.keys(labels).sort();
        return found;
      };
      const [ours] = await untilAlike("the series", figures, {
        "container_cpu_usage_seconds_total main": CPU,
        "container_cpu_usage_seconds_total pod": CPU,
        "container_cpu_cfs_periods_total main": [0.8, 20],
        "container_cpu_cfs_throttled_periods_total main": [0.8, 20],
        "container_memory_working_set_bytes main": MEMORY,
        "container_memory_working_set_bytes pod": MEMORY,
        "container_memory_rss main": [0.5, MIB / 8],
        "container_memory_cache main": [0.2, 2 * MIB],
        "container_memory_swap main": SAME,
        "container_network_transmit_bytes_total sandbox eth0": [0.05, 0],
        "container_network_receive_bytes_total sandbox eth0": [0.1, 0],
        "container_network_transmit_packets_total sandbox eth0": [0.2, 5],
        "container_network_receive_packets_dropped_total sandbox eth0": SAME,
        "container_spec_cpu_quota main": SAME,
        "container_spec_cpu_period main": SAME,
        "container_spec_memory_limit_bytes main": SAME,
        "container_spec_memory_limit_bytes pod": SAME,
        "pod_cpu_usage_seconds_total pod": CPU,
        "pod_memory_working_set_bytes pod": MEMORY,
        machine_cpu_cores: SAME,
        machine_memory_bytes: SAME,
        kubelet_node_name: SAME,
        kubelet_running_pods: SAME,
        "kubelet_running_containers running": SAME,
        kubelet_volume_stats_capacity_bytes: SAME,
        kubelet_volume_stats_used_bytes: [0.05, 0],
        kubelet_volume_stats_inodes: SAME,
        "kubernetes_healthcheck syncloop": SAME,
      });
      expect(ours["container_cpu_cfs_periods_total main"]).toBeGreaterThan(0);
      const [own, kubelets] = [labelNames[host.name], labelNames[peer.name]];
      const shared = Object.keys(own).filter((name) => !/^(limpet_|machine_|container_fs_)/.test(name));
      const of = (names) => Object.fromEntries(shared.map((name) => [name, names[name]]));
      expect(shared).toContain("prober_probe_total");
      expect(of(own)).toEqual(of(kubelets));
    },
    STORY_MS,
  );

  test("/configz writes settings as the kubelet does, and the Node lists the same images", async () => {
    const [ours, theirs] = await Promise.all(
      [host, peer].map(async (device) => leaves(JSON.parse(await read(device, "/configz")).kubeletconfig)),
    );
    const differing = Object.keys(ours).filter((key) => key in theirs && ours[key] !== theirs[key]);
    expect(ours["/containerRuntimeEndpoint"]).toBe(host.containerd.endpoint);
    expect(differing.sort()).toEqual([
      "/containerRuntimeEndpoint",
      "/evictionHard/memory.available",
      "/healthzPort",
      "/nodeStatusReportFrequency",
    ]);
    expect(Object.keys(ours).filter((key) => key in theirs).length).toBeGreaterThan(30);
    const images = async ({ name }) => (await cluster.api.get(nodePath(name))).status.images;
    const listed = await until("both to list images", async () => (await images(peer)) && images(host));
    expect(listed).toEqual(await images(peer));
  });

  test(
    "each path needs the permission that the kubelet asks for, and is gzipped when asked",
    async () => {
      const paths = [...METRICS, "/stats/summary", "/configz"];
      const peerPort = await peer.expose(10250);
      const allowed = async (at, token) => {
        const statuses = await Promise.all(paths.map(async (path) => (await ask(at, path, { token })).status));
        expect(statuses.filter((status) => status !== 200 && status !== 403)).toEqual([]);
        return paths.filter((_, index) => statuses[index] === 200);
      };
      const wanted = { metrics: METRICS, stats: ["/stats/summary"], configz: ["/configz"], proxy: ["/configz"] };
      for (const [subresource, some] of Object.entries(wanted)) {
        const token = await tokenFor(subresource, subresource);
        expect([await allowed(port, token), await allowed(peerPort, token)]).toEqual([some, some]);
        expect((await ask(port, "/status", { token })).status).toBe(subresource === "proxy" ? 200 : 403);
      }
      for (const path of paths) expect((await ask(port, path)).status).toBe(401);
      expect(JSON.parse((await ask(port, "/status", admin)).text).node.name).toBe(host.name);

      const encodingOf = async (path, accepted) => {
        const tls = { ...admin, rejectUnauthorized: false };
        const options = { tls, decompress: false, headers: { "accept-encoding": accepted } };
        const response = await fetch(`https://127.0.0.1:${port}${path}`, options);
        const [encoding, bytes] = [response.headers.get("content-encoding"), await response.bytes()];
        expect(Buffer.from(encoding ? Bun.gunzipSync(bytes) : bytes).toString()).toMatch(/^(# HELP|\{")/);
        return encoding;
      };
      for (const path of ["/metrics", "/metrics/cadvisor", "/stats/summary", "/configz"]) {
        const encodings = ["gzip", "br, gzip;q=0.5", "gzip;q=0", "identity"].map((each) => encodingOf(path, each));
        expect(await Promise.all(encodings)).toEqual(["gzip", "gzip", null, null]);
      }
    },
    STORY_MS,
  );

  test(
    "Prometheus scrapes every path, and kube-prometheus's kind of query has an answer",
    async () => {
      const [folder, webPort, token] = [tempDir("prometheus"), await freePort(), await tokenFor("scraper", "metrics")];
      const scrape_configs = METRICS.map((metrics_path) => ({
        ...{ job_name: metrics_path, metrics_path, scheme: "https", authorization: { credentials: token } },
        ...{ tls_config: { insecure_skip_verify: true }, static_configs: [{ targets: [`127.0.0.1:${port}`] }] },
      }));
      await Bun.write(join(folder, "config"), JSON.stringify({ global: { scrape_interval: "3s" }, scrape_configs }));
      const prometheus = new Child([
        ...["prometheus", `--config.file=${folder}/config`, `--storage.tsdb.path=${folder}/data`],
        `--web.listen-address=127.0.0.1:${webPort}`,
      ]);
      stack.defer(() => prometheus.stop());
      const base = `http://127.0.0.1:${webPort}`;
      const holds = (query) => {
        const answer = async () =>
          (await (await fetch(`${base}/api/v1/query?${new URLSearchParams({ query })}`)).json()).data.result.length;
        return until(query, answer, { intervalMs: 500, explain: () => lastLines(prometheus.output) });
      };
      const main = 'job="/metrics/cadvisor", pod="worker", container!="", image!=""';
      await holds(`sum(up) == ${METRICS.length}`);
      await holds(`sum by (namespace, pod, container) (rate(container_cpu_usage_seconds_total{${main}}[5m])) < 0.2`);
      await holds(`sum(container_memory_working_set_bytes{${main}}) > ${8 * MIB} < ${16 * MIB}`);
      await holds(`increase(container_cpu_cfs_throttled_periods_total{${main}}[5m]) >= 0`);
      await holds('sum by (pod) (container_network_transmit_bytes_total{pod="worker"}) > 50000 < 100000');
      await holds(
        'kubelet_volume_stats_available_bytes{persistentvolumeclaim="data"} / kubelet_volume_stats_capacity_bytes < 1',
      );
      await holds('prober_probe_total{pod="probed", probe_type="Readiness", result="successful"} > 0');
      await holds(`kubelet_node_name{node="${host.name}"} * on (instance) limpet_ready == 1`);
      await holds('kubernetes_healthchecks_total{name="ping", status="success"} > 1');
      const refused = /^prometheus_target_scrapes_sample_(duplicate_timestamp|out_of_order|out_of_bounds)_total$/;
      const own = parseMetrics(await (await fetch(`${base}/metrics`)).text());
      expect(own.filter(({ name }) => refused.test(name)).map(({ value }) => value)).toEqual([0, 0, 0]);
      await prometheus.stop();
    },
    STORY_MS,
  );

  test(
    "a problem shows on the Node until it is mended, and a stored token outlasts a reboot",
    async () => {
      await using device = await Host.start({ network });
      await device.sh("mkdir /var/lib/manifests; echo 'kind: [' >/var/lib/manifests/bad.yaml");
      const options = agentOptions({
        staticPodPath: "/var/lib/manifests",
        checkpointSecrets: true,
        nodeLeaseDurationSeconds: 12,
      });
      const { agent: own, site: place } = await startSite(cluster, device, options);
      const shown = async () => condition(await cluster.api.get(nodePath(device.name)), "LimpetProblem");
      const token = await place.exec(
        await place.run("client", { containers: [container({ command: staying(`cat ${TOKEN}; echo`) })] }),
        `cat ${TOKEN}`,
      );
      expect(await own.until("the condition", shown)).toMatchObject({
        ...{ status: "True", reason: "ManifestInvalid" },
        message: expect.stringMatching(/bad\.yaml.*\[manifest-invalid\]/),
      });
      expect(await cluster.kubectl(["describe", "node", device.name])).toMatch(
        /LimpetProblem +True .* ManifestInvalid/,
      );
      expect((await own.run(["status"])).stdout).toMatch(/client .* maybe: .*may need the API server/);
      await device.sh("rm /var/lib/manifests/bad.yaml");
      await own.until("the condition to go", async () => !(await shown()));

      await device.wire.cut();
      await device.reboot();
      await own.start();
      expect((await place.untilOutput("client", /\n/, "main", 1)).trim()).toBe(token);
      expect(own.log + JSON.stringify(await own.status()) + (await own.get("/pods")).text).not.toContain(token);
    },
    STORY_MS,
  );
});
