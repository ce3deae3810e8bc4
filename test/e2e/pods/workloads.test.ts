/** What ordinary workloads need, on one device. The pods are independent, so the tests run side by side. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { readdir } from "node:fs/promises";
import { totalmem } from "node:os";
import type { Agent } from "../../support/agent.ts";
import { condition, type Json, nodePath } from "../../support/api.ts";
import type { Cluster } from "../../support/cluster.ts";
import { Host } from "../../support/host.ts";
import { base64 } from "../../support/kubeconfig.ts";
import {
  agentOptions,
  container,
  isReady,
  mainStatus,
  podCluster,
  type Site,
  startSite,
  staying,
} from "../../support/pods.ts";
import { Registry } from "../../support/registry.ts";
import { lacksRoot } from "../../support/tools.ts";

describe.skipIf(lacksRoot("running pods"))("a device with containerd", () => {
  let cluster: Cluster;
  let host: Host;
  let agent: Agent;
  let site: Site;
  let registry: Registry;
  let stuckRegistry: Registry;

  beforeAll(async () => {
    const lab = await podCluster();
    cluster = lab.cluster;
    [host, registry, stuckRegistry] = await Promise.all([
      Host.start({ network: lab.network }),
      Registry.start(lab.network, { username: "device", password: "pull-me-4711" }),
      Registry.start(lab.network),
    ]);
    for (const { address } of [registry, stuckRegistry]) await host.containerd.trust(address);
    ({ agent, site } = await startSite(
      cluster,
      host,
      agentOptions({ containerLogMaxSize: "20Ki", containerLogMaxFiles: 3, systemReserved: { memory: "256Mi" } }, [
        "--v=4",
      ]),
    ));
  }, 240_000);

  afterAll(async () => {
    for (const each of [host, registry, stuckRegistry]) await each?.[Symbol.asyncDispose]();
  }, 60_000);

  const template = (app: string, spec: Json = {}): Json => ({
    metadata: { labels: { app } },
    spec: { nodeSelector: { "kubernetes.io/hostname": host.name }, containers: [container()], ...spec },
  });
  const kubectl = (...args: string[]): Promise<string> => cluster.kubectl(["-n", site.namespace, ...args]);
  const shared = (name: string): Json => ({ volumeMounts: [{ name, mountPath: `/${name}` }] });
  const onHost = (name: string): Json => ({
    name: "out",
    hostPath: { path: `/run/${name}`, type: "DirectoryOrCreate" },
  });

  describe.concurrent("side by side", () => {
    test("the Node reports its runtime and room for pods", async () => {
      const { status, spec } = await cluster.api.get(nodePath(host.name));
      expect(status.nodeInfo.containerRuntimeVersion).toStartWith("containerd://");
      expect(status.allocatable.pods).toBe("110");
      expect(JSON.stringify(spec.taints ?? [])).not.toContain("no-runtime");
    });

    test("a Deployment rolls out, and rolls to a new version", async () => {
      const selector = { matchLabels: { app: "web" } };
      await site.add("deployments", "web", { spec: { replicas: 2, selector, template: template("web") } });
      await kubectl("rollout", "status", "deployment/web", "--timeout=100s");
      await kubectl("set", "env", "deployment/web", "VERSION=2");
      const pods = await site.until("web", "to roll", async () => {
        const all = await cluster.api.list(`${site.path("pods")}?labelSelector=app=web`);
        return all.length === 2 && all.every((pod) => isReady(pod) && pod.spec.containers[0].env) && all;
      });
      expect(await site.exec(pods[0], "echo $VERSION")).toBe("2");
    });

    test("a DaemonSet runs, and a Job completes", async () => {
      await site.add("daemonsets", "each", {
        spec: { selector: { matchLabels: { app: "each" } }, template: template("each") },
      });
      const once = template("job", { restartPolicy: "Never", containers: [container({ command: ["true"] })] });
      await site.add("jobs", "job", { spec: { completions: 2, template: once } });
      await kubectl("wait", "--for=condition=Complete", "job/job", "--timeout=100s");
      await kubectl("rollout", "status", "daemonset/each", "--timeout=100s");
      expect((await cluster.api.get(site.path("jobs", "job"))).status.succeeded).toBe(2);
      expect((await cluster.api.get(site.path("daemonsets", "each"))).status.numberReady).toBe(1);
    });

    test("init containers and sidecars start in order, and sidecars stop last, in reverse", async () => {
      const note = (text: string): string => `echo ${text} >>/out/order`;
      const sidecar = (name: string): Json =>
        container({
          name,
          restartPolicy: "Always",
          command: staying(`trap '${note(`${name}-stop`)}; exit' TERM; sleep 1; ${note(name)}; touch /tmp/up`),
          startupProbe: {
            exec: { command: ["test", "-e", "/tmp/up"] },
            periodSeconds: 1,
            timeoutSeconds: 30,
            failureThreshold: 60,
          },
          ...shared("out"),
        });
      const brief = (name: string): Json => container({ name, command: ["sh", "-c", note(name)], ...shared("out") });
      await site.create("ordered", {
        restartPolicy: "Never",
        volumes: [onHost("ordered")],
        initContainers: [sidecar("a"), brief("init"), sidecar("b")],
        containers: [brief("main")],
      });
      await site.untilPhase("ordered", "Succeeded", 100_000);
      expect((await host.sh("cat /run/ordered/order")).split("\n")).toEqual([
        "a",
        "init",
        "b",
        "main",
        "b-stop",
        "a-stop",
      ]);
    });

    test("a crashing container restarts at once, then backs off, and keeps two runs", async () => {
      await site.create("crash", { containers: [container({ command: ["sh", "-c", "exit 7"] })] });
      const pod = await site.untilPod("crash", "to back off twice", (it) =>
        /back-off 20s/.test(mainStatus(it).state.waiting.message),
      );
      expect(mainStatus(pod)).toMatchObject({ restartCount: 2, lastState: { terminated: { exitCode: 7 } } });
      expect(pod.status.phase).toBe("Running");
      await site.until(
        "crash",
        "to lose its first log",
        async () =>
          !(await site.output("crash").then(
            () => true,
            () => false,
          )),
      );
      await site.untilEvent("crash", /^BackOff/);
    });

    test("readiness follows an HTTP probe, and a failing liveness probe restarts the container", async () => {
      const quick = { periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1 };
      const pod = await site.run("probed", {
        containers: [
          container({
            command: staying("mkdir /tmp/www; touch /tmp/www/ready; httpd -p 8080 -h /tmp/www"),
            ports: [{ name: "http", containerPort: 8080 }],
            startupProbe: { tcpSocket: { port: "http" }, ...quick, failureThreshold: 60 },
            readinessProbe: { httpGet: { port: "http", path: "/ready" }, ...quick },
            livenessProbe: { exec: { command: ["test", "!", "-e", "/tmp/sick"] }, ...quick },
          }),
        ],
      });
      await site.exec(pod, "rm /tmp/www/ready");
      expect(mainStatus(await site.untilPod("probed", "to be unready", (it) => !isReady(it))).restartCount).toBe(0);
      await site.untilEvent("probed", /Readiness probe failed: HTTP probe failed with statuscode: 404/);
      await site.exec(pod, "touch /tmp/sick").catch(() => {});
      await site.untilPod("probed", "to restart", (it) => isReady(it) && mainStatus(it).restartCount === 1);
    });

    test("deletion runs preStop, then SIGTERM, and leaves nothing behind", async () => {
      const hook = (text: string): Json => ({ exec: { command: ["sh", "-c", `echo ${text} >>/out/order`] } });
      const command = staying("trap 'echo term >>/out/order; exit' TERM; echo up");
      const lifecycle = { postStart: hook("post"), preStop: hook("pre") };
      const { metadata } = await site.run("hooked", {
        volumes: [onHost("hooked")],
        containers: [container({ command, lifecycle, ...shared("out") })],
      });
      await site.untilOutput("hooked", /up/);
      await cluster.api.delete(site.path("pods", "hooked"));
      await site.untilGone("hooked");
      expect(await host.sh("cat /run/hooked/order")).toBe("post\npre\nterm");
      const traces = `{ ls ${agent.rootDir}/* /var/log/*; cat /proc/mounts; find /sys/fs/cgroup -type d; } | grep -e ${metadata.uid} -e ^hooked_ || true`;
      await site.until("hooked", "to leave no trace", async () => (await host.sh(traces)) === "");
      expect(
        await host.containerd.ctr("containers", "list", "-q", `labels."io.kubernetes.pod.uid"==${metadata.uid}`),
      ).toBe("");
    });

    test("a container that ignores SIGTERM is killed once a shortened grace is over", async () => {
      await site.run("deaf", {
        terminationGracePeriodSeconds: 3600,
        containers: [container({ command: ["sleep", "9999"] })],
      });
      await cluster.api.delete(site.path("pods", "deaf"));
      await agent.untilLogged(/deaf container=main reason=Killing/);
      expect(mainStatus(await site.get("deaf")).state.running).toBeDefined();
      await cluster.api.delete(site.path("pods", "deaf"), { gracePeriodSeconds: 1 });
      await site.untilGone("deaf");
    });

    test("activeDeadlineSeconds fails a pod", async () => {
      await site.create("late", { activeDeadlineSeconds: 3 });
      expect((await site.untilPhase("late", "Failed")).status.reason).toBe("DeadlineExceeded");
    });

    test("a private image is pulled with a pull secret, and backs off without one", async () => {
      const image = await registry.push("private:1", { files: { marker: "from the registry" } });
      const data = { ".dockerconfigjson": base64(registry.dockerConfig) };
      await site.add("secrets", "login", { type: "kubernetes.io/dockerconfigjson", data });
      const containers = [container({ image, imagePullPolicy: "Always" })];
      const pod = await site.run("puller", { containers, imagePullSecrets: [{ name: "login" }] });
      expect(await site.exec(pod, "cat /marker")).toBe("from the registry");
      // The image is on the device now, and that must not let in a pod without the right to it.
      await site.create("stranger", { containers });
      await site.untilWaiting("stranger", "ImagePullBackOff");
      expect(agent.log).not.toContain("pull-me-4711");
    });

    test("a pull that hangs delays neither another pod nor its own pod's deletion", async () => {
      const image = await stuckRegistry.push("stuck:1");
      stuckRegistry.process.signal("SIGSTOP");
      await site.create("stuck", { containers: [container({ image })] });
      await agent.untilLogged(/stuck container=main reason=Pulling/);
      await site.run("unhindered");
      expect((await site.get("stuck")).status.phase).toBe("Pending");
      await cluster.api.delete(site.path("pods", "stuck"));
      await site.untilGone("stuck");
    });

    test("changing a container's image restarts it alone, in the same sandbox", async () => {
      await host.containerd.importImage("localhost/next:2", { files: { version: "2" } });
      const before = await site.run("reimaged", { containers: [container(), container({ name: "other" })] });
      await kubectl("set", "image", "pod/reimaged", "main=localhost/next:2");
      const after = await site.untilPod(
        "reimaged",
        "to restart",
        (it) => isReady(it) && mainStatus(it).restartCount === 1,
      );
      expect(await site.exec(after, "cat /version")).toBe("2");
      expect([after.status.podIP, after.status.containerStatuses[1].restartCount]).toEqual([before.status.podIP, 0]);
    });

    test("a pod waits for its ConfigMap, then follows it, its Secret and its labels", async () => {
      await site.add("secrets", "live", { data: { key: base64("s1") } });
      const sources = [
        { configMap: { name: "live" } },
        { secret: { name: "live" } },
        { downwardAPI: { items: [{ path: "labels", fieldRef: { fieldPath: "metadata.labels" } }] } },
      ];
      await site.create("follower", {
        volumes: [{ name: "live", projected: { sources } }],
        containers: [container(shared("live"))],
      });
      await site.untilEvent("follower", /^FailedMount.*configmap "live" not found/);
      await site.add("configmaps", "live", { data: { old: "1", constructor: "kept" } });
      const pod = await site.untilReady("follower");
      expect(await site.exec(pod, "cd /live; cat old constructor key; grep -c '^tmpfs /live ' /proc/mounts")).toBe(
        "1kepts11",
      );
      await cluster.api.patch(site.path("configmaps", "live"), { data: { old: null, new: "2" } });
      await cluster.api.patch(site.path("secrets", "live"), { data: { key: base64("s2") } });
      await cluster.api.patch(site.path("pods", "follower"), { metadata: { labels: { a: "b" } } });
      const seen = (): Promise<string> => site.exec(pod, "cd /live; echo * $(cat new key labels)");
      await site.until(
        "follower",
        "to see the changes",
        async () => (await seen()) === 'constructor key labels new 2s2a="b"',
      );
    });

    test("a subPath that a container has turned into a link out of its volume is refused", async () => {
      await host.sh("mkdir /run/outside");
      const mounted = (name: string, subPath: string): Json =>
        container({ name, volumeMounts: [{ name: "v", mountPath: "/x", subPath }] });
      await site.create("linked", {
        volumes: [{ name: "v", emptyDir: {} }],
        initContainers: [
          container({
            name: "init",
            command: ["sh", "-c", "ln -s /run/outside /v/out; mkdir /v/real; ln -s real /v/in"],
            ...shared("v"),
          }),
        ],
        containers: [mounted("main", "out/made"), mounted("within", "in")],
      });
      const pod = await site.untilPod("linked", "to start one container", (it) => it.status.containerStatuses[1].ready);
      expect(mainStatus(pod).state.waiting).toMatchObject({
        reason: "CreateContainerConfigError",
        message: expect.stringContaining("leads outside its volume"),
      });
      expect(await host.sh("ls /run/outside")).toBe("");
    });

    test("removing a pod leaves alone what its hostPath subPath had mounted, and what its links point to", async () => {
      const volumeMounts = [
        { name: "out", mountPath: "/x", subPath: "data" },
        { name: "v", mountPath: "/v" },
      ];
      const volumes = [onHost("keeper"), { name: "v", emptyDir: {} }];
      const pod = await site.run("keeper", { volumes, containers: [container({ volumeMounts })] });
      await site.exec(pod, "echo precious >/x/file; ln -s /run/keeper/data /v/link");
      await cluster.api.delete(site.path("pods", "keeper"));
      await site.untilGone("keeper");
      expect(await host.sh("cat /run/keeper/data/file")).toBe("precious");
    });

    test("a disk that the device mounts under a subPath is neither charged to the pod nor unmounted with it", async () => {
      await host.sh("mkdir -p /var/lib/media/data/usb; head -c 3000000 /dev/urandom >/var/lib/media/data/big");
      const resources = { limits: { "ephemeral-storage": "2Mi" } };
      const volumeMounts = [{ name: "media", mountPath: "/x", subPath: "data" }];
      const volumes = [{ name: "media", hostPath: { path: "/var/lib/media" } }];
      await site.run("frugal", { volumes, containers: [container({ resources, volumeMounts })] });
      await host.sh("mount -t tmpfs tmpfs /var/lib/media/data/usb; echo precious >/var/lib/media/data/usb/file");
      // Pods are measured in order of arrival, so this one's eviction shows that the first was passed.
      await site.create("lavish", {
        containers: [container({ resources, command: staying("head -c 3000000 /dev/urandom >/v/f"), ...shared("v") })],
        volumes: [{ name: "v", emptyDir: {} }],
      });
      expect((await site.untilPhase("lavish", "Failed")).status.message).toContain("ephemeral local storage");
      expect(isReady(await site.get("frugal"))).toBe(true);
      await cluster.api.delete(site.path("pods", "frugal"));
      await site.untilGone("frugal");
      expect(await host.sh("cat /var/lib/media/data/usb/file")).toBe("precious");
    });

    test("a file and a folder that are mounted inside a ConfigMap's volume outlast its updates", async () => {
      await site.add("configmaps", "outer", { data: { key: "old" } });
      await site.add("secrets", "inner", { data: { key: base64("-in") } });
      const volumeMounts = [
        { name: "outer", mountPath: "/c" },
        { name: "inner", mountPath: "/c/tls" },
        { name: "inner", mountPath: "/c/file", subPath: "key" },
      ];
      const volumes = [
        { name: "outer", configMap: { name: "outer" } },
        { name: "inner", secret: { secretName: "inner" } },
      ];
      const pod = await site.run("nesting", { volumes, containers: [container({ volumeMounts })] });
      await cluster.api.patch(site.path("configmaps", "outer"), { data: { key: null, next: "new" } });
      await site.until("nesting", "to see the change", () => site.exec(pod, "cat /c/next"));
      expect(await site.exec(pod, "cd /c; cat next tls/key file")).toBe("new-in-in");
    });

    test("a preStop hook may be an HTTP request or a sleep", async () => {
      const server = container({
        command: staying("httpd -f -vv -h /tmp 2>>/out/order & sleep 1; echo up"),
        lifecycle: { preStop: { sleep: { seconds: 5 } } },
        ...shared("out"),
      });
      const caller = container({ name: "other", lifecycle: { preStop: { httpGet: { port: 80, path: "/leaving" } } } });
      await site.run("polite", { volumes: [onHost("polite")], containers: [server, caller] });
      await site.untilOutput("polite", /up/);
      const askedAtMs = performance.now();
      await cluster.api.delete(site.path("pods", "polite"));
      await site.untilGone("polite");
      expect(performance.now() - askedAtMs).toBeGreaterThan(5000);
      expect(await host.sh("cat /run/polite/order")).toContain("url:/leaving");
    });

    test("a host port reaches its pod, and a second pod that wants it is rejected", async () => {
      const ports = [{ containerPort: 80, hostPort: 18080 }];
      await site.run("ported", {
        containers: [container({ ports, command: staying("echo hi >/tmp/index.html; httpd -h /tmp") })],
      });
      const fetched = (): Promise<string> => host.sh(`busybox wget -qO- http://${host.wire.address}:18080/`);
      expect(await site.until("ported", "to answer", fetched)).toBe("hi");
      await site.create("clashing", { containers: [container({ ports })] });
      expect((await site.untilPhase("clashing", "Failed")).status.reason).toBe("NodePorts");
    });

    test("a pod that needs what limpet lacks is rejected with the field's name, in its status and an Event", async () => {
      await site.create("claiming", { volumes: [{ name: "data", csi: { driver: "disk.example.com" } }] });
      const { status } = await site.untilPhase("claiming", "Failed");
      expect(status.message).toBe(
        "Pod was rejected: limpet does not support spec.volumes[0].csi (the driver disk.example.com)",
      );
      await site.untilEvent("claiming", /^UnsupportedField.*disk.example.com/);
      await cluster.api.delete(site.path("pods", "claiming"));
      await site.untilGone("claiming");
    });

    test("a ReplicaSet of pods that are rejected is held back after a few", async () => {
      const doomed = template("doomed", { volumes: [{ name: "v", nfs: { server: "nas", path: "/" } }] });
      await site.add("replicasets", "doomed", {
        spec: { selector: { matchLabels: { app: "doomed" } }, template: doomed },
      });
      const events = (): Promise<Json[]> =>
        cluster.api.list(`${site.path("events")}?fieldSelector=reason=UnsupportedField`);
      await site.until(
        "doomed",
        "to be held back",
        async () => (await events()).some(({ message }) => /nfs.*stays Pending/.test(message)),
        110_000,
      );
      const pods = await cluster.api.list(`${site.path("pods")}?labelSelector=app=doomed`);
      expect(pods.map(({ status }) => status.phase).sort()).toEqual([...Array(5).fill("Failed"), "Pending"]);
      await cluster.api.delete(site.path("replicasets", "doomed"));
    });

    test("a container over its memory limit is reported as OOMKilled", async () => {
      const hog = container({
        command: ["sh", "-c", "sleep 2; x=x; while :; do x=$x$x; done"],
        resources: { limits: { memory: "32Mi" } },
      });
      await site.create("hog", { containers: [hog] });
      const pod = await site.untilPod(
        "hog",
        "to be killed",
        (it) => mainStatus(it).lastState.terminated.reason === "OOMKilled",
      );
      expect(mainStatus(pod).lastState.terminated.exitCode).toBe(137);
      await site.untilEvent("hog", /^OOMKilled/);
    });

    test("a pod that overfills an emptyDir is evicted, and the space is freed", async () => {
      const containers = [container({ command: staying("dd if=/dev/urandom of=/v/f bs=1M count=3"), ...shared("v") })];
      const { metadata } = await site.create("greedy", {
        volumes: [{ name: "v", emptyDir: { sizeLimit: "1Mi" } }],
        containers,
      });
      expect((await site.untilPhase("greedy", "Failed")).status).toMatchObject({
        reason: "Evicted",
        message: expect.stringContaining('EmptyDir volume "v"'),
      });
      await site.until(
        "greedy",
        "to be cleared",
        async () => !(await readdir(`${agent.rootDir}/pods/${metadata.uid}`)).includes("mounts"),
      );
    });

    test("logs are rotated, and only the newest files are kept", async () => {
      const { metadata } = await site.run("chatty", {
        containers: [container({ command: staying("for i in $(seq 90); do seq 600; sleep 0.5; done &") })],
      });
      const folder = host.path(`/var/log/pods/${site.namespace}_chatty_${metadata.uid}/main`);
      const seen = new Set<string>();
      await site.until("chatty", "to rotate four times", async () => {
        for (const name of await readdir(folder)) seen.add(name);
        return seen.size >= 5;
      });
      expect((await readdir(folder)).length).toBeLessThanOrEqual(3);
      for (const name of seen) expect(name).toMatch(/^0\.log(\.\d{8}-\d{6})?$/);
    });

    test("kubectl debug adds a container that sees its target's processes", async () => {
      await site.run("debugged", {
        containers: [container({ command: ["sleep", "4242"] })],
        terminationGracePeriodSeconds: 1,
      });
      await kubectl(
        "debug",
        "debugged",
        "--profile=baseline",
        "--image=localhost/busybox:1",
        "--target=main",
        "-c",
        "look",
        "--",
        "ps",
      );
      await site.untilOutput("debugged", /sleep 4242/, "look");
      const pod = await site.untilPod(
        "debugged",
        "to report it",
        (it) => it.status.ephemeralContainerStatuses[0].state.terminated,
      );
      expect(isReady(pod)).toBe(true);
    });

    test("a readiness gate holds a pod back, and its condition is left alone", async () => {
      await site.create("gated", { readinessGates: [{ conditionType: "example.com/open" }] });
      await site.untilPod(
        "gated",
        "to wait for its gate",
        (it) => condition(it, "Ready").reason === "ReadinessGatesNotReady",
      );
      const conditions = [{ type: "example.com/open", status: "True" }];
      await cluster.api.patch(`${site.path("pods", "gated")}/status`, { status: { conditions } }, "strategic");
      expect(condition(await site.untilReady("gated"), "example.com/open").status).toBe("True");
    });

    test("/pods lists pods without their environment's values or their last words", async () => {
      const env = [{ name: "PASSWORD", value: "hunter2" }];
      const command = ["sh", "-c", "echo $PASSWORD >/dev/termination-log"];
      const annotations = { "kubectl.kubernetes.io/last-applied-configuration": "hunter2" };
      await site.run(
        "listed",
        { initContainers: [container({ name: "init", command, env })], containers: [container({ env })] },
        { annotations },
      );
      const { text } = await agent.get("/pods");
      const pod = JSON.parse(text).items.find(({ metadata }: Json) => metadata.name === "listed");
      expect([pod.spec.containers[0].env, pod.status.phase]).toEqual([[{ name: "PASSWORD" }], "Running"]);
      expect(text).not.toContain("hunter2");
    });
  });

  test("all pods together are kept out of the reserved memory", async () => {
    await site.run("bounded");
    const limit = await host.sh(
      "cd /sys/fs/cgroup; cat kubepods/memory.max memory/kubepods/memory.limit_in_bytes 2>/dev/null || true",
    );
    expect(totalmem() - Number(limit)).toBeWithin(256 << 20, 258 << 20);
  });

  test("a drain finishes", async () => {
    await site.run("drained");
    await cluster.kubectl([
      "drain",
      host.name,
      "--ignore-daemonsets",
      "--delete-emptydir-data",
      "--force",
      "--timeout=110s",
    ]);
    const left = await cluster.api.list(`/api/v1/pods?fieldSelector=spec.nodeName=${host.name}`);
    expect(left.map(({ metadata }) => metadata.labels?.app)).toEqual(["each"]);
    await site.until("drained", "and the others to stop", async () => (await host.containerd.tasks()).size === 2);
    expect(agent.log).not.toMatch(/ERROR/);
  });
});
