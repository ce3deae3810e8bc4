import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { readlink } from "node:fs/promises";
import { join } from "node:path";
import { binary } from "../../support/agent.ts";
import { CSRS, nodePath } from "../../support/api.ts";
import { Cluster } from "../../support/cluster.ts";
import { Host } from "../../support/host.ts";
import { Network } from "../../support/network.ts";
import { Site } from "../../support/pods.ts";
import { Renewals } from "../../support/renewals.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { KUBERNETES_VERSION, lacksRoot, program } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

/** The command line that kubeadm's packages give the kubelet. */
const KUBELET_UNIT = `[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
`;
const CURRENT = "/var/lib/kubelet/pki/kubelet-client-current.pem";

describe.skipIf(lacksRoot("limpet in the kubelet's place")).concurrent("in the kubelet's place", () => {
  let network, cluster;

  beforeAll(async () => {
    network = await Network.create();
    cluster = await Cluster.start({ network });
    // kubeadm itself publishes the KubeletConfiguration and the roles that a joining node needs.
    await using master = await Host.start({ network, runtime: false });
    const kubeadm = { apiVersion: "kubeadm.k8s.io/v1beta4" };
    const documents = [
      {
        ...kubeadm,
        kind: "InitConfiguration",
        localAPIEndpoint: { advertiseAddress: cluster.host, bindPort: cluster.port },
      },
      { ...kubeadm, kind: "ClusterConfiguration", kubernetesVersion: `v${KUBERNETES_VERSION}` },
    ];
    const config = join(master.dir, "init.yaml");
    await Bun.write(config, documents.map((document) => JSON.stringify(document)).join("\n---\n"));
    for (const phase of [["upload-config", "all"], ["bootstrap-token"]]) {
      await master.must([
        await program("kubeadm"),
        "init",
        "phase",
        ...phase,
        "--config",
        config,
        "--kubeconfig",
        cluster.innerKubeconfig,
      ]);
    }
  });

  afterAll(async () => {
    await cluster?.stop();
    await network?.stop();
  });

  async function device() {
    const box = await SystemdBox.start({ network, runtime: true });
    await box.copy(await binary(), "/usr/local/bin/limpet");
    await box.copy(await program("kubeadm"), "/usr/bin/kubeadm");
    await box.write("/etc/systemd/system/kubelet.service", KUBELET_UNIT);
    await box.sh("ln -sf /usr/local/bin/limpet /usr/bin/kubelet; systemctl enable kubelet");
    return box;
  }

  test("kubeadm joins, resets and joins again", async () => {
    await using box = await device();
    expect(await box.sh("kubelet --version")).toMatch(/^Kubernetes v1\.\d+\.\d+\S*$/);
    const certificates = new Set();
    for (const _ of ["first", "again"]) {
      // These checks concern the kernel and swap of the machine that runs the tests. That of the kubelet's version stays on.
      const ignored = "--ignore-preflight-errors=SystemVerification,Swap,FileContent--proc-sys-net-ipv4-ip_forward";
      const joined = await box.run(["kubeadm", ...cluster.joinArgs(), ignored], { timeoutMs: 90_000 });
      expect(`${joined.stdout}${joined.stderr}${await box.journal("kubelet")}`).toContain(
        "This node has joined the cluster",
      );
      const node = await cluster.api.untilReady(box.name, () => box.journal("kubelet"));
      expect(node.status.nodeInfo.kubeletVersion).toContain("limpet");
      certificates.add(await box.sh(`cat ${CURRENT}`));

      // kubeadm has deleted the bootstrap kubeconfig that the command line still names.
      await box.systemctl("restart", "kubelet");
      await box.must(["limpet", "wait", "--ready", "--timeout=60s"]);

      await box.must(["kubeadm", "reset", "--force"]);
      await cluster.api.delete(nodePath(box.name));
    }
    expect(certificates.size).toBe(2);
  }, 240_000);

  test("an emptied kubelet.conf, or a mistyped flag, gives way to the last good one, which kubeadm reset removes", async () => {
    await using box = await device();
    const ignored = "--ignore-preflight-errors=SystemVerification,Swap,FileContent--proc-sys-net-ipv4-ip_forward";
    await box.must(["kubeadm", ...cluster.joinArgs(), ignored], { timeoutMs: 90_000 });
    await until("the kubeconfig to be stored", () => box.sh("ls /var/lib/kubelet/last-good-kubeconfig"));
    for (const [file, text, cause] of [
      ["/etc/kubernetes/kubelet.conf", "", "it is empty"],
      ["/var/lib/kubelet/kubeadm-flags.env", 'KUBELET_KUBEADM_ARGS="--max-pod=3"\n', "--max-pod"],
    ]) {
      const good = await box.must(["cat", file]);
      await box.write(file, text);
      await box.sh("systemctl restart kubelet; limpet wait --ready --timeout=60s");
      expect(await box.sh("limpet status")).toContain(cause);
      await box.write(file, good);
    }
    await box.must(["kubeadm", "reset", "--force"]);
    expect(await box.sh("find /var/lib /etc -name 'last-good-[ck]*'")).toBe("");
  }, 240_000);

  test("limpet install and join keep their settings and the user's file, and pods get the cluster's DNS", async () => {
    await using box = await SystemdBox.start({ network, runtime: true });
    await box.copy(await binary(), "/root/limpet");
    const mine = "# Mine\nevictionHard:\n  memory.available: 1Mi # tiny\nimageGCHighThresholdPercent: 100\n";
    await box.write("/etc/limpet/config.yaml", mine);
    await box.sh("umask 077; /root/limpet install --metered --node-labels=row=2");
    const runtime = `--container-runtime-endpoint=${box.containerd.endpoint}`;
    const joined = await box.must(["limpet", ...cluster.joinArgs(), "--node-labels=site=harbour", runtime]);
    expect(joined).toContain("The cluster's DNS is 10.96.0.10");
    const node = await cluster.api.untilReady(box.name, () => box.journal("limpet"));
    expect(node.metadata.labels).toMatchObject({ row: "2", site: "harbour", "limpet/runtime": "cri" });
    expect(node.spec.taints?.map(({ key }) => key) ?? []).not.toContain("limpet/no-runtime");
    expect(await box.sh("cat /etc/limpet/config.yaml")).toStartWith(mine);

    const site = await Site.create(cluster, box);
    const resolver = await site.exec(await site.run("asks"), "cat /etc/resolv.conf");
    for (const line of ["nameserver 10.96.0.10", "svc.cluster.local"]) expect(resolver).toContain(line);
    const status = JSON.parse(await box.sh("limpet status --output json"));
    expect([status.heartbeat.intervalMs, status.problems]).toEqual([20_000, []]);
    expect(await box.sh("iptables -t mangle -S KUBE-IPTABLES-HINT")).toStartWith("-N");
  }, 240_000);

  test("join names a runtime that is unused, and install then prints the line that lifts the taint", async () => {
    await using box = await SystemdBox.start({ network, runtime: true });
    await box.copy(await binary(), "/root/limpet");
    const [flag] = /--container-runtime-endpoint=\S+/.exec(await box.must(["/root/limpet", ...cluster.joinArgs()]));
    expect(await box.sh("/root/limpet install; limpet wait --ready --timeout 90s")).not.toContain("kubectl");
    const [, line] = /^ {2}kubectl (taint .*)$/m.exec(await box.sh(`umask 077; limpet install ${flag}`));
    await cluster.kubectl(line.split(" "));
    await until("the problem to go", async () => !(await box.sh("limpet status")).includes("no-runtime-taint"));
    expect(await box.sh("stat -c %a /etc/limpet /etc/limpet/config.yaml")).toBe("755\n644");
    expect(await box.sh("limpet install")).not.toContain("kubectl");
  }, 240_000);

  test("join on a Ready node puts its settings on trial", async () => {
    await using box = await SystemdBox.start({ network });
    await box.copy(await binary(), "/root/limpet");
    await box.must(["/root/limpet", ...cluster.joinArgs(), "--metered"]);
    await box.sh("/root/limpet install; limpet wait --ready --timeout 90s");
    const joined = await box.run(["limpet", ...cluster.joinArgs(), "--healthz-bind-address=192.0.2.1"]);
    expect(joined).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("was undone") });
    expect(await box.sh("cat /etc/limpet/config.yaml")).toBe("metered: true");
  }, 240_000);

  test("it takes over from a real kubelet, with the same Node, kubeconfig and certificate folder, and hands back", async () => {
    await using host = await Host.start({ network });
    const kubelet = await host.startKubelet(cluster, { bootstrap: true });
    const before = await until("the kubelet's Node", () => cluster.api.find(nodePath(host.name)), {
      explain: () => kubelet.output,
    });
    await kubelet.stop("SIGTERM");
    const kubeconfig = await host.sh("rm /var/lib/kubelet/bootstrap; cat /var/lib/kubelet/kubeconfig");
    // A certificate that is due makes limpet rotate in the kubelet's folder.
    const stored = await readlink(host.path(CURRENT));
    const due = await cluster.ca.issueNode(host.name, {
      notBefore: new Date(Date.now() - 864e5),
      notAfter: new Date(Date.now() + 36e5),
    });
    await Bun.write(host.path(stored), due.cert + due.key);

    const flags = [
      "--config=/var/lib/kubelet/config.json",
      "--kubeconfig=/var/lib/kubelet/kubeconfig",
      "--cert-dir=/var/lib/kubelet/pki",
    ];
    const agent = await host.startAgent(cluster, { kubeconfig: false, flags });
    await agent.untilReady();
    const after = await cluster.api.get(nodePath(host.name));
    expect([after.metadata.uid, after.status.nodeInfo.kubeletVersion]).toEqual([
      before.metadata.uid,
      expect.stringContaining("limpet"),
    ]);
    await agent.until("a rotation", async () => !(await host.sh(`cat ${CURRENT}`)).includes(due.cert.trim()));
    await agent.stop();
    expect(await host.sh("cat /var/lib/kubelet/kubeconfig")).toBe(kubeconfig);

    const requests = async () =>
      (await cluster.api.list(CSRS)).filter((csr) => csr.spec.username === `system:node:${host.name}`).length;
    const rotations = await requests();
    using renewals = await Renewals.record(cluster.api, host.name);
    const again = await host.spawn([await program("kubelet"), ...flags]);
    await renewals.next(1, { explain: () => again.output });
    expect([rotations, await requests()]).toEqual([1, 1]);
  }, 240_000);
});
