import { describe, expect, test } from "bun:test";
import { statfs } from "node:fs/promises";
import { cpus, release, totalmem } from "node:os";
import { Agent } from "../../support/agent.ts";
import { condition, leasePath, nodePath } from "../../support/api.ts";
import { sharedCluster, uniqueName } from "../../support/cluster.ts";
import { FAST, untilRenewals } from "../../support/device.ts";
import { Renewals } from "../../support/renewals.ts";

const cluster = await sharedCluster();
const { api } = cluster;
const nodeOf = (agent) => api.get(nodePath(agent.name));

async function ready(options = {}) {
  const agent = await Agent.start(cluster, { ...options, flags: [...FAST, ...(options.flags ?? [])] });
  await agent.untilReady();
  return agent;
}

async function untilLeaseOwnedByNode(agent, otherThan) {
  return agent.until("a Lease owned by the Node", async () => {
    const [node, lease] = [await nodeOf(agent), await api.get(leasePath(agent.name))];
    return node.metadata.uid !== otherThan && lease.metadata.ownerReferences[0].uid === node.metadata.uid && node;
  });
}

describe.concurrent("a new Node", () => {
  test("reports the device as it is, and keeps pods away", async () => {
    const flags = [
      "--node-labels=site=harbour,node.kubernetes.io/kind=buoy",
      "--register-with-taints=wet=yes:NoExecute",
    ];
    await using agent = await ready({ flags: [...flags, "--system-reserved=cpu=500m,memory=1Gi"] });
    const { metadata, spec, status } = await nodeOf(agent);
    expect(metadata.labels).toMatchObject({
      "kubernetes.io/hostname": agent.name,
      "kubernetes.io/os": "linux",
      "limpet/runtime": "none",
      "node.kubernetes.io/kind": "buoy",
      site: "harbour",
    });
    expect(spec.taints).toContainEqual({ key: "limpet/no-runtime", effect: "NoSchedule" });
    expect(spec.taints).toContainEqual({ key: "wet", value: "yes", effect: "NoExecute" });
    const kib = (quantity) => Number.parseInt(quantity, 10) * { Ki: 1, Mi: 1024, Gi: 1024 ** 2 }[quantity.slice(-2)];
    const disk = await statfs(agent.rootDir);
    expect(status.capacity).toMatchObject({ cpu: String(cpus().length), pods: "0" });
    expect(kib(status.capacity.memory)).toBe(totalmem() / 1024);
    expect(kib(status.capacity["ephemeral-storage"])).toBe((disk.blocks * disk.bsize) / 1024);
    expect(status.allocatable.cpu).toBe(`${cpus().length * 1000 - 500}m`);
    expect(kib(status.allocatable.memory)).toBe(totalmem() / 1024 - 1124 * 1024);
    expect(status.addresses).toEqual([
      { type: "InternalIP", address: expect.not.stringMatching(/^127\./) },
      { type: "Hostname", address: agent.name },
    ]);
    expect(status.nodeInfo.kernelVersion).toBe(release());
    expect(status.nodeInfo.bootID).toBe((await Bun.file("/proc/sys/kernel/random/boot_id").text()).trim());
    expect(status.nodeInfo.kubeletVersion).toMatch(/^v1\.34\.0\+limpet\.\d+\.\d+\.\d+$/);
    expect(status.conditions.map(({ type }) => type).sort()).toEqual([
      "DiskPressure",
      "MemoryPressure",
      "PIDPressure",
      "Ready",
    ]);
  });

  test("has a Lease that it owns, and while nothing changes sends nothing but small renewals", async () => {
    await using agent = await ready();
    await untilLeaseOwnedByNode(agent);
    await untilRenewals(agent, 3);
    const from = (await cluster.audit(agent.name)).length;
    await untilRenewals(agent, 12);
    const requests = (await cluster.audit(agent.name)).slice(from);
    expect(new Set(requests.map((e) => `${e.verb} ${e.objectRef.resource} ${e.responseStatus.code}`))).toEqual(
      new Set(["patch leases 200"]),
    );
    expect(requests[0].requestObject.spec).toEqual({ renewTime: expect.stringMatching(/\.\d{6}Z$/) });
    const lease = await api.get(leasePath(agent.name));
    expect(lease.spec).toMatchObject({ holderIdentity: agent.name, leaseDurationSeconds: 4 });
    expect(lease.metadata.managedFields).toBeUndefined();
  });

  test("reports pressure past a threshold, and reports unchanged status periodically", async () => {
    const config = {
      evictionHard: { "memory.available": "1Pi", "nodefs.available": "1Ei", "pid.available": "99.9999%" },
      nodeStatusUpdateFrequency: "1s",
    };
    await using agent = await ready({ config });
    const first = await nodeOf(agent);
    for (const type of ["MemoryPressure", "DiskPressure", "PIDPressure"])
      expect(condition(first, type).status).toBe("True");
    const later = await agent.until("another report", async () => {
      const now = condition(await nodeOf(agent), "Ready");
      return now.lastHeartbeatTime !== condition(first, "Ready").lastHeartbeatTime && now;
    });
    expect(later.lastTransitionTime).toBe(condition(first, "Ready").lastTransitionTime);
  });

  test("has its name in lower case, and the address and version that are set", async () => {
    const name = uniqueName();
    const flags = [
      `--hostname-override=${name.toUpperCase()}`,
      "--node-ip=192.0.2.9,2001:db8::9",
      "--kubelet-version=1.33.2",
    ];
    await using agent = await ready({ name, flags });
    const { status } = await nodeOf(agent);
    expect(status.addresses.map(({ address }) => address)).toEqual(["192.0.2.9", "2001:db8::9", name]);
    expect(status.nodeInfo.kubeletVersion).toStartWith("v1.33.2+limpet.");
  });
});

describe.concurrent("a Node that exists", () => {
  test("keeps an administrator's extended resources when --kubelet-version changes", async () => {
    await using agent = await ready({ flags: ["--kubelet-version=v1.33.0+k3s1"] });
    const capacity = { "example.com/radio": "1" };
    await api.patch(`${nodePath(agent.name)}/status`, { status: { capacity } }, "strategic");
    await agent.stop();
    await agent.start(["--kubelet-version=v1.34.0+k3s1"]);
    await agent.until("the new version", async () =>
      (await nodeOf(agent)).status.nodeInfo.kubeletVersion.startsWith("v1.34"),
    );
    expect((await nodeOf(agent)).status.capacity).toMatchObject(capacity);
  });

  test("is adopted with its Lease, and keeps what the administrator did to it", async () => {
    await using agent = await ready({ flags: ["--node-labels=site=a,gone=yes", "--node-ip=192.0.2.1"] });
    expect(await agent.stop()).toBe(0);
    const taints = [{ key: "admin", effect: "NoSchedule" }];
    const labels = { site: "b", gone: null, "node-role.kubernetes.io/edge": "" };
    const before = await api.patch(nodePath(agent.name), {
      metadata: { labels },
      spec: { unschedulable: true, taints },
    });
    const foreign = { capacity: { "example.com/radio": "1" }, conditions: [{ type: "Custom", status: "True" }] };
    await api.patch(
      `${nodePath(agent.name)}/status`,
      { status: { ...foreign, nodeInfo: { bootID: "earlier" } } },
      "strategic",
    );
    await agent.start(["--node-ip=192.0.2.2,192.0.2.3"]).then(() => agent.process.exited);
    expect(agent.log).toContain("two addresses of one family");
    await agent.start(["--kubelet-version=v1.33.0", "--node-ip=192.0.2.1,2001:db8::2"]);
    await agent.untilReady();
    const after = await agent.until("the new status", async () => {
      const node = await nodeOf(agent);
      return node.status.nodeInfo.kubeletVersion.startsWith("v1.33") && node;
    });
    expect(after.metadata.uid).toBe(before.metadata.uid);
    expect(after.metadata.labels).toMatchObject({ site: "b", "node-role.kubernetes.io/edge": "" });
    expect(after.metadata.labels.gone).toBeUndefined();
    expect(after.spec.unschedulable).toBe(true);
    expect(after.spec.taints.filter(({ key }) => !key.startsWith("node.kubernetes.io/"))).toEqual(taints);
    expect(after.status.capacity["example.com/radio"]).toBe("1");
    expect(condition(after, "Custom").status).toBe("True");
    expect(after.status.addresses.map(({ address }) => address)).toEqual(["192.0.2.1", "2001:db8::2", agent.name]);
    await agent.until("a Rebooted Event", async () =>
      (await cluster.kubectl(["describe", "node", agent.name])).includes("Rebooted"),
    );
  });

  test("that was a kubelet's loses what only the kubelet offered, once", async () => {
    const name = uniqueName();
    const offered = { "example.com/gpu": "1", "hugepages-2Mi": "2Mi" };
    const kubelets = {
      images: [{ names: ["removed.invalid/app:1"] }],
      runtimeHandlers: [{ name: "runc" }],
      features: { supplementalGroupsPolicy: true },
      volumesInUse: ["kubernetes.io/csi/disk^1"],
    };
    const status = { ...kubelets, capacity: offered, allocatable: offered, nodeInfo: { kubeletVersion: "v1.34.0" } };
    expect((await api.create("/api/v1/nodes", { metadata: { name }, status })).status).toMatchObject(kubelets);
    await using agent = await ready({ name });
    const statusOnceReady = async () => {
      await agent.until("Ready", () => api.isReady(name));
      return (await nodeOf(agent)).status;
    };
    const after = await statusOnceReady();
    expect(Object.keys(kubelets).filter((field) => field in after)).toEqual([]);
    const zeroed = { "example.com/gpu": "0", "hugepages-2Mi": "0" };
    expect(after).toMatchObject({ capacity: zeroed, allocatable: zeroed });

    await agent.stop();
    const again = { capacity: { "example.com/gpu": "2" }, conditions: [{ type: "Ready", status: "Unknown" }] };
    await api.patch(`${nodePath(name)}/status`, { status: again }, "strategic");
    await agent.start(["--kubelet-version=v1.33.0"]);
    expect((await statusOnceReady()).capacity["example.com/gpu"]).toBe("2");
  });

  test("without a Lease gets one, and its labels of fact", async () => {
    const name = uniqueName();
    await api.create("/api/v1/nodes", { metadata: { name } });
    await using agent = await ready({ name });
    expect((await untilLeaseOwnedByNode(agent)).metadata.labels["limpet/runtime"]).toBe("none");
  });

  test("that was marked Unknown is made Ready again", async () => {
    await using agent = await ready({ flags: ["--node-status-update-frequency=1h"] });
    const conditions = [{ type: "Ready", status: "Unknown", reason: "NodeStatusUnknown" }];
    await api.patch(`${nodePath(agent.name)}/status`, { status: { conditions } }, "strategic");
    await agent.until("Ready", () => api.isReady(agent.name));
    expect(condition(await nodeOf(agent), "Ready").reason).toBe("KubeletReady");
  });
});

describe.concurrent("deleting", () => {
  test("the Node and its Lease brings both back, cordoned as it was, also across a restart", async () => {
    await using agent = await ready();
    const first = await api.patch(nodePath(agent.name), { spec: { unschedulable: true } });
    await api.delete(nodePath(agent.name));
    await api.delete(leasePath(agent.name));
    const second = await untilLeaseOwnedByNode(agent, first.metadata.uid);
    expect(second.spec.unschedulable).toBe(true);
    await agent.stop();
    await api.delete(nodePath(agent.name));
    await agent.start();
    expect((await untilLeaseOwnedByNode(agent, second.metadata.uid)).spec.unschedulable).toBe(true);
  });

  test("the Lease alone brings it back", async () => {
    await using agent = await ready();
    await api.delete(leasePath(agent.name));
    await untilLeaseOwnedByNode(agent);
    expect((await agent.status()).heartbeat.failures).toBe(0);
  });

  test("the Node with reregisterNode off is reported, makes no Lease, and a new Node of that name is adopted", async () => {
    await using agent = await ready({ config: { reregisterNode: false } });
    await api.delete(nodePath(agent.name));
    expect((await agent.untilProblem("node-deleted")).message).toContain("reregisterNode is off");
    await api.delete(leasePath(agent.name));
    const { failures } = (await agent.status()).heartbeat;
    await agent.until("more tries", async () => (await agent.status()).heartbeat.failures > failures + 1);
    expect([await api.find(nodePath(agent.name)), await api.find(leasePath(agent.name))]).toEqual([
      undefined,
      undefined,
    ]);
    expect((await agent.get("/readyz")).status).toBe(500);
    await api.create("/api/v1/nodes", { metadata: { name: agent.name } });
    await untilLeaseOwnedByNode(agent);
    await agent.untilReady();
  });
});

describe.concurrent("names", () => {
  test("two devices with one name both report it, do not fight over the status, and the survivor clears it", async () => {
    await using first = await ready();
    await using clone = await ready({ name: first.name, flags: ["--node-ip=192.0.2.77"] });
    await Promise.all([first, clone].map((agent) => agent.untilProblem("node-name-in-use")));
    const statusWrites = async () =>
      (await cluster.audit(first.name)).filter((e) => e.objectRef?.subresource === "status").length;
    await untilRenewals(first, 2);
    const before = await statusWrites();
    using renewals = await Renewals.record(api, first.name);
    await renewals.next(14);
    expect((await statusWrites()) - before).toBeLessThanOrEqual(2);
    await first.until(
      "the condition",
      async () => condition(await nodeOf(first), "LimpetProblem")?.reason === "NodeNameInUse",
    );
    await clone.stop();
    await first.until("the problem to go", async () => (await first.status()).problems.length === 0);
  });

  test("a certificate or token for another node is reported with both names", async () => {
    await using byCertificate = await Agent.start(cluster, { kubeconfig: await cluster.nodeKubeconfig("Edge-01") });
    expect((await byCertificate.untilProblem("node-name-mismatch")).message).toBe(
      `the credential is for system:node:Edge-01, but this node is named ${byCertificate.name}`,
    );
    const { name, tokens } = cluster.takeTokenNode();
    await using byToken = await Agent.start(cluster, { kubeconfig: cluster.kubeconfig({ token: tokens[0] }) });
    expect((await byToken.untilProblem("node-name-mismatch")).remedy).toContain(`--hostname-override=${name}`);
  });
});
