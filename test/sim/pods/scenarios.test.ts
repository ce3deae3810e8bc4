import { expect, test } from "bun:test";
import { type Json, nodePath } from "../../support/api.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../world/time.ts";
import { NAME } from "../world/world.ts";
import { PODS, PodWorld } from "./pod-world.ts";

const CONFIG_MAPS = "/api/v1/namespaces/default/configmaps";
const EMPTY_LIST = { json: { metadata: { resourceVersion: "1" }, items: [] } };

function mounting(volume: Json): Json {
  return {
    volumes: [{ name: "v", ...volume }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  };
}
const WITH_TOKEN = mounting({
  projected: { sources: [{ serviceAccountToken: { path: "token", expirationSeconds: 3600 } }] },
});

test("a pod with a node selector runs after an empty first list of Nodes and a watch that dies at once", async () => {
  const podWorld = PodWorld.off();
  const { world } = podWorld;
  const heal = world.server.inject(({ path, method }) => {
    if (!path.startsWith("/api/v1/nodes")) return undefined;
    if (path.includes("watch=")) return "empty";
    return method === "GET" && path.includes("?") ? EMPTY_LIST : { status: 503 };
  });
  world.device.boot();
  await world.run(5 * SECOND);
  podWorld.create("picky", { nodeSelector: { site: "quay" } });
  await world.run(2 * MINUTE);
  expect([podWorld.pod("picky").status, podWorld.runtime.sandboxes.size]).toEqual([{ phase: "Pending" }, 0]);
  expect(world.problems).toContain("node-not-in-view");
  heal();
  await world.until("Ready", () => podWorld.isReady("picky"), 2 * MINUTE);
  expect(world.problems).not.toContain("node-not-in-view");
});

test("a pod is not rejected for a label that only a stale view of the Node lacks", async () => {
  const podWorld = PodWorld.off();
  const { world } = podWorld;
  world.server.inject(({ path }) => path.startsWith("/api/v1/nodes?watch") && { delayMs: DAY });
  world.device.boot();
  await world.until("Ready", () => world.isReady, MINUTE);
  await world.run(10 * SECOND);
  world.server.objects.patch(nodePath(NAME), { metadata: { labels: { camera: "yes" } } });
  const heal = world.server.inject(
    ({ path, method }) => method === "GET" && path === nodePath(NAME) && { status: 500 },
  );
  podWorld.create("fits", { nodeSelector: { camera: "yes" } });
  podWorld.create("misfit", { nodeSelector: { camera: "no" } });
  await world.run(30 * SECOND);
  expect(["fits", "misfit"].map((name) => podWorld.pod(name).status.phase)).toEqual(["Pending", "Pending"]);
  heal();
  await world.until(
    "decided",
    () => podWorld.isReady("fits") && podWorld.pod("misfit").status.reason === "NodeAffinity",
    MINUTE,
  );
});

test("a stale list stops no pod, and a consistent read that lacks it does", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  for (const name of ["kept", "gone"]) await podWorld.run(name);
  podWorld.killAgent();
  world.server.objects.delete(`${PODS}/gone`);
  world.server.inject(
    ({ path }) => path.startsWith("/api/v1/pods?") && (path.includes("watch=") ? { delayMs: DAY } : EMPTY_LIST),
  );
  world.device.boot();
  await world.run(10 * MINUTE);
  expect(runtime.running().map(({ labels }) => labels["io.kubernetes.pod.name"])).toEqual(["kept"]);
  expect(podWorld.starts.get("kept")).toHaveLength(1);
});

test("hours of silence stop nothing, and a crash meanwhile is mended", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app", WITH_TOKEN);
  const heal = world.wire.partition();
  await world.run(2 * HOUR);
  runtime.exit(runtime.running()[0], 1);
  await world.until("restarted", () => runtime.running().length === 1, 3 * SECOND);
  heal();
  await world.until("reported", () => podWorld.isReady("app"), 2 * MINUTE);
  expect(podWorld.starts.get("app")).toHaveLength(2);
});

test("after an offline reboot pods are up in seconds, even if the runtime forgot them, and finished ones stay so", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  await podWorld.run("app", WITH_TOKEN);
  await podWorld.run("once", { restartPolicy: "Never" });
  const heal = world.wire.partition();
  podWorld.excused.add(podWorld.pod("once").metadata.uid);
  await world.run(10 * SECOND);
  world.device.cutPower();
  runtime.containers.clear();
  runtime.sandboxes.clear();
  world.device.boot(-world.time.dateMs);
  await world.until("running", () => runtime.running().length === 1, 4 * SECOND);
  expect([...podWorld.volumes.values()]).toContainEqual({ token: undefined });
  world.device.clock.skewMs = 0;
  heal();
  await world.until(
    "reported",
    () => podWorld.isReady("app") && podWorld.pod("once").status.phase === "Failed",
    5 * MINUTE,
  );
  expect([podWorld.starts.get("app")?.length, podWorld.starts.get("once")?.length]).toEqual([2, 1]);
});

test("a crash is noticed within 2 s, whenever it comes", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  for (let round = 0; round < 12; round++) {
    const { metadata } = await podWorld.run(`app${round}`);
    await world.run(5 * SECOND + 137 * round);
    runtime.exit(runtime.running(metadata.uid)[0], 1);
    await world.until("restarted", () => runtime.running(metadata.uid).length === 1, 2 * SECOND);
  }
});

test("restarts wait 0, then 10 s doubling to 5 min, and the agent's own restart does not reset that", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  podWorld.create("crash", {}, ["exit", "1", "100"]);
  await world.run(100 * SECOND);
  podWorld.killAgent();
  world.device.boot();
  await world.run(15 * MINUTE);
  const starts = podWorld.starts.get("crash") ?? [];
  const gaps = starts.slice(1).map((atMs, at) => 10 * Math.floor((atMs - starts[at]) / (10 * SECOND)));
  expect(gaps).toEqual([0, 10, 20, 40, 80, 160, 300, 300]);
  expect(podWorld.runtime.containers.size).toBe(2);
});

test("a token is replaced at four fifths of its life", async () => {
  const podWorld = await PodWorld.ready();
  await podWorld.run("app", WITH_TOKEN);
  const token = (): unknown => [...podWorld.volumes.values()][0].token;
  expect(token()).toBe("token-1");
  expect(await podWorld.world.until("replaced", () => token() === "token-2", HOUR)).toBeWithin(
    47 * MINUTE,
    48 * MINUTE,
  );
});

test("idle pods cost no write to the disk and no request about pods", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  world.server.objects.put(`${CONFIG_MAPS}/c`, { metadata: { name: "c" }, data: { a: "1" } });
  for (const name of ["a", "b", "c"]) await podWorld.run(name, mounting({ configMap: { name: "c" } }));
  await world.run(MINUTE);
  const writes: string[] = [];
  world.disk.writing.subscribe((step) => writes.push(step));
  const seen = world.observe();
  await world.run(25 * MINUTE);
  expect(writes).toEqual([]);
  expect(seen.requests.map(({ path }) => path).filter((path) => !/\/(leases|nodes)/.test(path))).toEqual([]);
  podWorld.killAgent();
  world.device.boot();
  await world.run(MINUTE);
  expect(writes).toEqual([]);
  expect(seen.requests.filter(({ method, path }) => method !== "GET" && path.includes("/pods"))).toEqual([]);
});

test("more ConfigMaps than there are watches to spare are all kept fresh", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const names = Array.from({ length: 70 }, (_, at) => `c${at}`);
  const put = (value: string): unknown =>
    names.map((name) =>
      world.server.objects.put(`${CONFIG_MAPS}/${name}`, { metadata: { name }, data: { [name]: value } }),
    );
  put("old");
  await podWorld.run("app", mounting({ projected: { sources: names.map((name) => ({ configMap: { name } })) } }));
  await world.run(MINUTE);
  put("new");
  await world.until(
    "fresh",
    () => Object.values([...podWorld.volumes.values()][0]).every((value) => value === "new"),
    6 * MINUTE,
  );
});

test("a controller that replaces each rejected pod gets five at once, then four an hour", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  let made = 0;
  const replace = (): unknown =>
    podWorld.create(`doomed${made++}`, { hostUsers: false }, undefined, {
      ownerReferences: [{ kind: "ReplicaSet", name: "r", uid: "r" }],
    });
  world.server.objects.changed.subscribe(
    ({ path, object }) => path.startsWith(PODS) && object.status.phase === "Failed" && world.time.after(10, replace),
  );
  replace();
  await world.run(2 * HOUR + MINUTE);
  expect(made - 1).toBe(5 + 8);
});

test("under memory pressure the pod furthest over its request goes first, and a critical one never", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=memory.available<600Mi"] });
  const { world, runtime } = podWorld;
  const sizes = { modest: 50, greedy: 90, within: 120, critical: 200 };
  for (const name of Object.keys(sizes)) {
    const resources = { requests: { memory: name === "within" ? "128Mi" : "10Mi" } };
    const { metadata } = await podWorld.run(name, {
      priority: name === "critical" ? 2e9 : 0,
      containers: [{ name: "main", image: "app:1", resources }],
    });
    podWorld.excused.add(metadata.uid);
  }
  for (const [name, mebibytes] of Object.entries(sizes)) runtime.memoryBytes.set(name, mebibytes << 20);
  const evicted = new Set<string>();
  world.server.objects.changed.subscribe(
    ({ object }) => object.status?.reason === "Evicted" && evicted.add(object.metadata.name),
  );
  await world.run(3 * MINUTE);
  expect([...evicted]).toEqual(["greedy", "modest", "within"]);
});

test("the runtime is told the Node's pod CIDR, again after it restarts, and a short restart leaves the Node Ready", async () => {
  const { world, runtime } = await PodWorld.ready();
  world.server.objects.patch(nodePath(NAME), { spec: { podCIDRs: ["10.5.0.0/24"] } });
  await world.until("told", () => runtime.podCidr === "10.5.0.0/24", 5 * SECOND);
  Object.assign(runtime, { up: false, podCidr: "" });
  world.time.after(5 * SECOND, () => Object.assign(runtime, { up: true }));
  expect(await world.time.run(MINUTE, () => !world.isReady)).toBe(false);
  expect(runtime.podCidr).toBe("10.5.0.0/24");
});

test("a pod with a value from a newer Kubernetes is rejected by name, and costs no other pod anything", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  await podWorld.run("old");
  world.server.objects.patch(`${PODS}/old`, { spec: { dnsPolicy: "FromTheFuture" } });
  podWorld.create("odd", { containers: [{ name: "main", image: "app:1", imagePullPolicy: "Sometimes" }] });
  await podWorld.run("plain", mounting({ projected: { sources: null } }));
  await world.run(MINUTE);
  expect(podWorld.pod("odd").status.message).toEndWith(
    "does not support the value of spec.containers[0].imagePullPolicy",
  );
  expect(podWorld.isReady("old")).toBe(true);
});

const pulling = (image: string, fields: Json = {}): Json => ({
  containers: [{ name: "main", image, imagePullPolicy: "Always", ...fields }],
});

test("a container that waits for a Secret does not pull or list Services at each try, and starts once it comes", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  const seen = world.observe();
  podWorld.create("early", pulling("app:1", { envFrom: [{ secretRef: { name: "s" } }] }));
  await world.run(HOUR);
  expect(runtime.pulls.length).toBeWithin(1, 8);
  expect(seen.requests.filter(({ path }) => path.includes("/services")).length).toBeWithin(1, 9);
  world.server.objects.put("/api/v1/namespaces/default/secrets/s", { metadata: { name: "s" } });
  await world.until("Ready", () => podWorld.isReady("early"), 65 * SECOND);
});

test("a failure whose text differs only by an id costs no new Event or status", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  runtime.fault = (method) =>
    method === "CreateContainer" && `no room for ${Bun.SHA256.hash(`${runtime.calls}`, "hex")}`;
  podWorld.create("cramped");
  await world.run(10 * MINUTE);
  const seen = world.observe();
  await world.run(HOUR);
  const writes = seen.requests.filter(({ method, path }) => method !== "GET" && /\/(pods|events)/.test(path));
  expect(writes.filter(({ path }) => !path.includes("/events/"))).toEqual([]);
  expect(podWorld.pod("cramped").status.containerStatuses[0].state.waiting.message).toContain("no room for");
});

test("a mended image name is tried at once, however long the old one's back-off", async () => {
  const podWorld = await PodWorld.ready();
  const { world, runtime } = podWorld;
  runtime.fault = (method, request) => method === "PullImage" && request.image.image === "typo:1" && "not found";
  podWorld.create("app", pulling("typo:1"));
  await world.until("a long back-off", () => runtime.pulls.length === 7, HOUR);
  world.server.objects.patch(`${PODS}/app`, { spec: pulling("app:1") });
  await world.until("Ready", () => podWorld.isReady("app"), 10 * SECOND);
});

test("a full disk is still relieved while memory is short and no eviction would help that", async () => {
  const podWorld = await PodWorld.ready({ flags: ["--eviction-hard=memory.available<600Mi,nodefs.available<10%"] });
  const { world, runtime } = podWorld;
  const job = { name: "main", image: "app:1", command: ["exit", "0", "100"], resources: { requests: { cpu: "1m" } } };
  podWorld.create("done", { restartPolicy: "OnFailure", containers: [job] });
  await world.run(MINUTE);
  expect([podWorld.pod("done").status.phase, runtime.containers.size]).toEqual(["Succeeded", 1]);
  world.disk.full = true;
  await world.until("its container removed", () => runtime.containers.size + runtime.sandboxes.size === 0, MINUTE);
  podWorld.killAgent();
  world.wire.partition();
  world.device.boot();
  await world.run(MINUTE);
  expect(podWorld.starts.get("done")).toHaveLength(1);
});
