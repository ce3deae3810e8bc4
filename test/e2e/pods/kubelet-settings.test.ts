/** One command line and one set of files, as installers write them, given to limpet and to the real kubelet. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { chmod } from "node:fs/promises";
import { connect } from "node:tls";
import { stringify } from "yaml";
import { binary } from "../../support/agent.ts";
import { condition, nodePath } from "../../support/api.ts";
import { Host } from "../../support/host.ts";
import { base64 } from "../../support/kubeconfig.ts";
import { container, containerId, isReady, mainStatus, podCluster, Site, staying } from "../../support/pods.ts";
import { lastLines } from "../../support/process.ts";
import { Registry } from "../../support/registry.ts";
import { lacksRoot, program } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const DIR = "/var/lib/kubelet";
const HEAD = { apiVersion: "kubelet.config.k8s.io/v1beta1", kind: "KubeletConfiguration" };
const PROVIDER_API = "credentialprovider.kubelet.k8s.io/v1";
const LOGIN = { username: "edge", password: "hunter2" };
const ipv6Of = (host) => `fd00:77::${host.wire.index}`;

describe.skipIf(lacksRoot("the kubelet's settings"))("with the kubelet's settings", () => {
  let cluster, registry, ours, theirs;

  /** Writes the files, and gives the flags. */
  async function provision(host) {
    const write = (name, value) => Bun.write(host.path(`${DIR}/${name}`), stringify(value));
    await write("config.yaml", {
      ...HEAD,
      ...{ authentication: { x509: { clientCAFile: cluster.caFile } }, failSwapOn: false },
      ...{
        volumePluginDir: `${DIR}/volume-plugins`,
        imageGCHighThresholdPercent: 100,
        staticPodPath: `${DIR}/manifests`,
      },
      ...{ protectKernelDefaults: true, podPidsLimit: 10, cpuCFSQuota: false, maxPods: 50, resolvConf: null },
      ...{ evictionHard: { "memory.available": "1Mi" }, mergeDefaultEvictionSettings: true, cgroupDriver: "" },
    });
    await write("conf.d/10-a.conf", { ...HEAD, podPidsLimit: 20, seccompDefault: true, tlsMinVersion: "VersionTLS13" });
    // The other thresholds would trip on the disk of the machine that runs the tests.
    const evictionHard = { "nodefs.available": "1Mi", "imagefs.available": "1Mi" };
    await write("conf.d/20-b.conf", { ...HEAD, podPidsLimit: 77, allowedUnsafeSysctls: ["net.core.*"], evictionHard });
    await write("conf.d/30-c.conf.bak", { ...HEAD, podPidsLimit: 5 });
    await write("manifests/empty.yaml", {
      ...{ apiVersion: "v1", kind: "Pod", metadata: { name: "empty", namespace: "", labels: { bare: null } } },
      spec: { restartPolicy: "", dnsPolicy: "", containers: [container({ imagePullPolicy: "", resources: null })] },
    });
    const provider = { name: "login", apiVersion: PROVIDER_API, matchImages: [`${registry.address}/provided`] };
    await write("providers.yaml", {
      ...{ apiVersion: "kubelet.config.k8s.io/v1", kind: "CredentialProviderConfig" },
      providers: [{ ...provider, defaultCacheDuration: "1h", args: ["get"], env: [{ name: "WHO", value: "edge" }] }],
    });
    const response = { kind: "CredentialProviderResponse", apiVersion: PROVIDER_API, cacheKeyType: "Registry" };
    const answer = JSON.stringify({ ...response, auth: { [registry.address]: LOGIN } });
    await Bun.write(
      host.path(`${DIR}/bin/login`),
      `#!/bin/sh\necho "$1 $WHO $(cat)" >>${DIR}/asked\necho '${answer}'\n`,
    );
    await chmod(host.path(`${DIR}/bin/login`), 0o755);
    await Bun.write(
      host.path(`${DIR}/config.json`),
      JSON.stringify({ auths: { [`${registry.address}/node`]: LOGIN } }),
    );
    await Bun.write(host.path(`${DIR}/kubeconfig`), await cluster.nodeKubeconfig(host.name));
    await host.containerd.trust(registry.address);
    // These tunables are plain files on a Host.
    await host.sh(`cd /proc/sys; echo 1 >vm/overcommit_memory; echo 0 >vm/panic_on_oom; echo 10 >kernel/panic
      echo 1 >kernel/panic_on_oops; echo 1000000 >kernel/keys/root_maxkeys; echo 25000000 >kernel/keys/root_maxbytes
      echo 0 >net/ipv6/conf/eth0/disable_ipv6; ip addr add ${ipv6Of(host)}/64 dev eth0 nodad
      ln -s ${await binary()} ${DIR}/bin/kubelet`);
    const ranges = ["10.88.0.0/24", "10.89.0.0/24", "fd00:88::/64"].map((subnet) => [{ subnet }]);
    const ipam = { type: "host-local", ranges, dataDir: "/run/cni-ipam" };
    const plugins = [{ type: "ptp", ipam }];
    await Bun.write(
      `${host.containerd.dir}/cni/10-pods.conflist`,
      JSON.stringify({ cniVersion: "1.0.0", name: "pods", plugins }),
    );
    return [
      ...[`--config=${DIR}/config.yaml`, `--config-dir=${DIR}/conf.d`, `--kubeconfig=${DIR}/kubeconfig`],
      ...[`--image-credential-provider-config=${DIR}/providers.yaml`, `--image-credential-provider-bin-dir=${DIR}/bin`],
      ...["--cloud-provider=", "--anonymous-auth=false", "--authorization-mode=Webhook", "--containerd=/run/none.sock"],
      `--node-ip=${ipv6Of(host)},${host.wire.address.replaceAll(".", ".0")}`,
      ...["--address=", '--cluster-dns="010.096.0.10"', "--authentication-token-webhook-cache-ttl=100000h"],
    ];
  }

  async function start(network, kubelet) {
    const host = await Host.start({ network, podCidr: false });
    const flags = await provision(host);
    const child = await host.spawn([kubelet, ...flags]);
    const site = await Site.create(cluster, host);
    await cluster.api.untilReady(host.name, () => lastLines(child.output));
    return { host, flags, child, site };
  }

  beforeAll(async () => {
    const shared = await podCluster();
    cluster = shared.cluster;
    registry = await Registry.start(shared.network, LOGIN);
    const kubelets = [`${DIR}/bin/kubelet`, await program("kubelet")];
    [ours, theirs] = await Promise.all(kubelets.map((kubelet) => start(shared.network, kubelet)));
  }, 240_000);

  afterAll(() => Promise.all([ours?.host.powerCut(), theirs?.host.powerCut(), registry?.process.stop()]), 60_000);

  const onBoth = (name, body) => test.concurrent(name, () => Promise.all([ours, theirs].map(body)));

  onBoth(
    "a pod gets the default seccomp profile, its sysctl, its name server and the limit on processes, and no CPU quota",
    async ({ site, host }) => {
      const script = `grep Seccomp: /proc/self/status; cat /proc/sys/net/core/somaxconn; cd /sys/fs/cgroup
      cat cpu.max cpu/cpu.cfs_quota_us 2>/dev/null; grep nameserver /etc/resolv.conf; echo DONE`;
      const { metadata } = await site.run("confined", {
        securityContext: { sysctls: [{ name: "net.core.somaxconn", value: "999" }] },
        containers: [container({ command: staying(script), resources: { limits: { cpu: "100m" } } })],
      });
      expect(await site.untilOutput("confined", /DONE/)).toMatch(
        /^Seccomp:\t2\n999\n(-1|max 100000)\nnameserver 10.96.0.10\nDONE/,
      );
      const ofPod = (files) => host.sh(`find /sys/fs/cgroup -regex '.*/pod${metadata.uid}/${files}' | xargs cat`);
      expect(await ofPod("pids.max")).toBe("77");
      expect(await ofPod("cpu.\\(max\\|cfs_quota_us\\)")).toMatch(/^(-1|max 100000)$/);
    },
  );

  onBoth(
    "a pod has one address of each family, the Node's first family first, for its variables too",
    async ({ site, host }) => {
      const env = ["podIP", "hostIP"].map((name) => ({
        name,
        valueFrom: { fieldRef: { fieldPath: `status.${name}` } },
      }));
      const command = staying(`echo $podIP $hostIP; httpd -p [$podIP]:81`);
      const { status } = await site.run("dual", {
        containers: [container({ env, command, readinessProbe: { tcpSocket: { port: 81 }, periodSeconds: 1 } })],
      });
      expect(status.podIPs).toEqual([
        { ip: expect.stringMatching(/^fd00:88::/) },
        { ip: expect.stringMatching(/^10\.88\./) },
      ]);
      expect(status.hostIPs).toEqual([{ ip: ipv6Of(host) }, { ip: host.wire.address }]);
      expect(await site.untilOutput("dual", /\n/)).toStartWith(`${status.podIP} ${ipv6Of(host)}\n`);
    },
  );

  onBoth(
    "images are pulled with a Secret in Go's spelling, the node's config.json and a provider",
    async ({ site, host }) => {
      const Auths = {
        [registry.address]: { Username: LOGIN.username, PASSWORD: LOGIN.password, auth: "", email: null },
      };
      const data = { ".dockerconfigjson": base64(JSON.stringify({ Auths })) };
      await site.add("secrets", "login", { type: "kubernetes.io/dockerconfigjson", data });
      const pull = async (name, path, spec) => {
        const image = await registry.push(`${path}:${host.name}`);
        await site.create(name, { containers: [container({ image })], ...spec });
      };
      await pull("secret", "secret/app", { imagePullSecrets: [{ name: "login" }] });
      await pull("node", "node/app");
      await pull("provided", "provided/app");
      await pull("none", "other/app");
      for (const name of ["secret", "node", "provided"]) await site.untilReady(name);
      await site.untilEvent("none", /Failed to pull/);
      await pull("cached", "provided/next");
      await site.untilReady("cached");
      const [, request] = /^get edge (.*)$/.exec(await host.sh(`cat ${DIR}/asked`));
      expect(JSON.parse(request)).toMatchObject({
        kind: "CredentialProviderRequest",
        image: `${registry.address}/provided/app`,
      });
    },
  );

  onBoth("a probe that is sent to another host passes with a warning, whose source is kubelet", async ({ site }) => {
    const reply =
      "printf 'HTTP/1.1 302 Found\\r\\nLocation: http://elsewhere.invalid/\\r\\nContent-Length: 5\\r\\n\\r\\nmoved'";
    const command = staying(
      `mkdir -p /w/cgi-bin; printf '#!/bin/sh\\n%s' "$REPLY_WITH" >/w/cgi-bin/go; chmod +x /w/cgi-bin/go; httpd -p 80 -h /w`,
    );
    const readinessProbe = { httpGet: { port: 80, path: "/cgi-bin/go" }, periodSeconds: 1 };
    await site.run("moved", {
      containers: [container({ command, readinessProbe, env: [{ name: "REPLY_WITH", value: reply }] })],
    });
    await site.untilEvent(
      "moved",
      /^ProbeWarning: Readiness probe warning: Probe terminated redirects, Response body: moved$/,
    );
    const events = await cluster.api.list(`${site.path("events")}?fieldSelector=source=kubelet,reason=ProbeWarning`);
    expect(events[0].reportingComponent).toBe(site === ours.site ? "limpet" : "kubelet");
  });

  onBoth("conditions and a rejection say which generation they are of", async ({ site }) => {
    await site.run("counted");
    await cluster.api.patch(site.path("pods", "counted"), { spec: { activeDeadlineSeconds: 9999 } });
    const isCurrent = ({ status }) => status.conditions.every(({ observedGeneration }) => observedGeneration === 2);
    expect((await site.untilPod("counted", "to show generation 2", isCurrent)).status.conditions).toHaveLength(5);
    await site.create("rejected", { securityContext: { sysctls: [{ name: "kernel.msgmax", value: "1" }] } });
    expect((await site.untilPhase("rejected", "Failed")).status).toMatchObject({
      reason: "SysctlForbidden",
      observedGeneration: 1,
    });
  });

  onBoth("a manifest's empty strings and nulls mean the defaults", async ({ host }) => {
    const path = `/api/v1/namespaces/default/pods/empty-${host.name}`;
    const mirror = await until(
      "the static pod",
      async () => isReady(await cluster.api.get(path)) && cluster.api.get(path),
    );
    expect(mirror).toMatchObject({ metadata: { labels: { bare: "" } }, spec: { restartPolicy: "Always" } });
  });

  onBoth("the node API refuses TLS 1.2, and the iptables hint is there", async ({ host }) => {
    const port = await host.expose(10250);
    const shake = (maxVersion) =>
      new Promise((resolve) => {
        const socket = connect({ host: "127.0.0.1", port, maxVersion, rejectUnauthorized: false }, () => {
          resolve(socket.getProtocol());
          socket.destroy();
        });
        for (const event of ["error", "close"]) socket.on(event, () => resolve("refused"));
      });
    expect([await shake("TLSv1.3"), await shake("TLSv1.2")]).toEqual(["TLSv1.3", "refused"]);
    expect(await until("the chain", () => host.sh("iptables -t mangle -S KUBE-IPTABLES-HINT"))).toBe(
      "-N KUBE-IPTABLES-HINT",
    );
  });

  test.concurrent("status and --once find the agent's settings, and no setting is a problem", async () => {
    const limpet = await binary();
    expect(await ours.host.must([limpet, "--once"])).toContain(`${DIR}/config.yaml`);
    const { problems } = JSON.parse(await ours.host.must([limpet, "status", "--output=json"]));
    expect(problems.filter(({ code }) => code !== "pod-not-starting")).toEqual([]);
  });

  test("limpet takes over the kubelet's pods with no restart, keeps their volumes fresh, and leaves nothing of its", async () => {
    const { site, host, child, flags } = theirs;
    await site.add("configmaps", "config", { data: { key: "old" } });
    await site.add("secrets", "secret", { stringData: { key: "old" } });
    const volumes = [
      { name: "config", configMap: { name: "config" } },
      { name: "secret", secret: { secretName: "secret" } },
      { name: "disk", emptyDir: {} },
      { name: "memory", emptyDir: { medium: "Memory" } },
    ];
    const volumeMounts = [
      ...volumes.map(({ name }) => ({ name, mountPath: `/${name}` })),
      { name: "secret", mountPath: "/one", subPath: "key" },
    ];
    const spec = (restartPolicy) => ({ restartPolicy, volumes, containers: [container({ volumeMounts })] });
    const pods = await Promise.all([
      site.run("always", spec("Always")),
      site.run("never", spec("Never")),
      site.run("deleted", spec("Always")),
    ]);
    // It never gets a sandbox, so only the kubelet's folder shows that it was here.
    const lacking = { name: "lacking", secret: { secretName: "lacking" } };
    const { metadata: stuck } = await site.create("stuck", {
      volumes: [...volumes, lacking],
      containers: [container({ volumeMounts: [...volumeMounts, { name: "lacking", mountPath: "/lacking" }] })],
    });
    await until("the stuck pod's Secret", () => host.sh(`grep '${stuck.uid}.*secret/secret' /proc/mounts`));
    const token = "cat /var/run/secrets/kubernetes.io/serviceaccount/token";
    const oldToken = await site.exec(pods[0], `echo kept | tee /disk/file >/memory/file; ${token}`);
    await child.stop("SIGTERM");
    for (const name of ["deleted", "stuck"])
      await cluster.api.delete(`${site.path("pods", name)}?gracePeriodSeconds=0`);
    const offered = { "example.com/gpu": "1", "hugepages-2Mi": "2Mi" };
    const before = await cluster.api.patch(`${nodePath(host.name)}/status`, {
      status: { capacity: offered, allocatable: offered, images: [{ names: ["removed.invalid/app:1"] }] },
    });
    expect(before.status.images).not.toBeEmpty();

    const agent = await host.spawn([`${DIR}/bin/kubelet`, ...flags]);
    const eventually = (what, probe) => until(what, probe, { explain: () => lastLines(agent.output), intervalMs: 300 });
    await cluster.api.patch(site.path("configmaps", "config"), { data: { key: "new" } });
    await cluster.api.patch(site.path("secrets", "secret"), { stringData: { key: "new" } });
    for (const pod of pods.slice(0, 2))
      await eventually(
        "the new values",
        async () => (await site.exec(pod, "cat /config/key /secret/key /one")) === "newnewold",
      );
    await eventually("a token from limpet", async () => (await site.exec(pods[0], token)) !== oldToken);
    await eventually(
      "the kubelet's mounts to go",
      async () => !(await host.sh("cat /proc/mounts")).includes(`${DIR}/pods`),
    );
    const node = await eventually("limpet's status", async () => {
      const found = await cluster.api.get(nodePath(host.name));
      return found.status.nodeInfo.kubeletVersion.includes("limpet") && found;
    });
    expect(node.status).toMatchObject({ allocatable: { "example.com/gpu": "0", "hugepages-2Mi": "0" } });
    expect(JSON.stringify(node.status)).not.toContain("removed.invalid");
    expect([node.status.runtimeHandlers, condition(node, "Ready").status]).toEqual([undefined, "True"]);
    for (const pod of pods.slice(0, 2)) expect(containerId(await site.get(pod.metadata.name))).toBe(containerId(pod));

    await site.exec(pods[1], "echo goodbye >/dev/termination-log");
    for (const pod of pods.slice(0, 2)) await host.containerd.ctr("tasks", "kill", containerId(pod));
    expect(mainStatus(await site.untilPhase("never", "Succeeded")).state.terminated.message).toBe("goodbye\n");
    const again = await site.untilPod(
      "always",
      "to restart",
      (pod) => mainStatus(pod).restartCount === 1 && isReady(pod),
    );
    expect(await site.exec(again, "cat /disk/file /memory/file /one")).toBe("kept\nkept\nnew");
    await cluster.api.delete(site.path("pods", "always"));
    const uids = pods.map(({ metadata }) => metadata.uid).join("|");
    await eventually(
      "all to go",
      async () => (await host.sh(`{ cat /proc/mounts; ls ${DIR}/pods; } | grep -E '${uids}' || true`)) === "",
    );
  }, 180_000);
});
