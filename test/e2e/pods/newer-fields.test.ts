/** What only limpet does with the newer pod fields and with add-ons. like-kubelet.test.ts compares the rest. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { createPrivateKey, X509Certificate } from "node:crypto";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { condition, nodePath } from "../../support/api.ts";
import { TestPlugin } from "../../support/device-plugin.ts";
import { Host } from "../../support/host.ts";
import { BUSYBOX } from "../../support/images.ts";
import { PodSigner } from "../../support/pod-signer.ts";
import {
  agentOptions,
  container,
  containerId,
  isReady,
  mainStatus,
  OWN_STOP_SIGNAL,
  podCluster,
  startSite,
  staying,
} from "../../support/pods.ts";
import { Registry } from "../../support/registry.ts";
import { lacksRoot } from "../../support/tools.ts";

const STORY_MS = 240_000;
const MEMORY_LIMIT = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null || true";
const mounting = (volume, mount = {}, fields = {}) => ({
  volumes: [{ name: "v", ...volume }],
  containers: [container({ volumeMounts: [{ name: "v", mountPath: "/v", ...mount }], ...fields })],
});
const DETAILS = ["resources", "allocatedResources", "user", "volumeMounts"];
const IMAGE = { image: { reference: BUSYBOX } };

describe.skipIf(lacksRoot("the newer pod fields")).concurrent("the newer pod fields", () => {
  const stack = new AsyncDisposableStack();
  let network, cluster, host, agent, site;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
    host = stack.use(await Host.start({ network, containerdVersion: 1 }));
    ({ agent, site } = await startSite(cluster, host, agentOptions({ readOnlyPort: 10255 })));
  }, STORY_MS);

  afterAll(() => stack.disposeAsync(), 60_000);

  test.each([
    ["hostUsers", { hostUsers: false }],
    ["image volumes", mounting(IMAGE)],
    ["recursiveReadOnly", mounting({ emptyDir: {} }, { readOnly: true, recursiveReadOnly: "Enabled" })],
    ["stopSignal", OWN_STOP_SIGNAL],
  ])("containerd 1 cannot do %s, so the pod is refused by name", async (field, spec) => {
    const name = field.toLowerCase().replace(" ", "-");
    await site.create(name, spec);
    const { status } = await site.untilPhase(name, "Failed");
    expect([status.reason, status.message]).toEqual([
      "UnsupportedField",
      expect.stringMatching(`containerd 1.*${field}`),
    ]);
  });

  test("a deferred resize is made once another pod has gone", async () => {
    const { allocatable } = (await cluster.api.get(nodePath(host.name))).status;
    const milli = Number.parseInt(allocatable.cpu, 10) * (allocatable.cpu.endsWith("m") ? 1 : 1000);
    const most = { requests: { cpu: `${milli * 0.6}m` } };
    await site.run("hog", { containers: [container({ resources: most })] });
    const before = await site.run("deferred", { containers: [container({ resources: { requests: { cpu: "10m" } } })] });
    await site.resize("deferred", most);
    const waiting = await site.untilPod("deferred", "to wait", (pod) => condition(pod, "PodResizePending"));
    expect([condition(waiting, "PodResizePending").reason, mainStatus(waiting).allocatedResources]).toEqual([
      "Deferred",
      { cpu: "10m" },
    ]);
    await cluster.api.delete(site.path("pods", "hog"));
    const after = await site.untilPod("deferred", "to grow", (pod) => mainStatus(pod).resources.requests.cpu !== "10m");
    expect([containerId(after), condition(after, "PodResizePending")]).toEqual([containerId(before), undefined]);
  });

  test("a variable's file cannot lead out of its volume", async () => {
    const env = [{ name: "A", valueFrom: { fileKeyRef: { volumeName: "v", path: "env", key: "A" } } }];
    await host.sh("echo A=outside >/run/outside.env");
    const spec = mounting({ emptyDir: {} }, {}, { env });
    const init = { ...spec.containers[0], name: "init", env: [], command: ["ln", "-s", "/run/outside.env", "/v/env"] };
    await site.create("linked", { ...spec, initContainers: [init] });
    const pod = await site.untilWaiting("linked", "CreateContainerConfigError");
    expect(mainStatus(pod).state.waiting.message).toContain("leads outside its volume");
  });

  test("a CSI driver's pod starts, and its registration is declined once, with the reason", async () => {
    using driver = new TestPlugin("disk.example.com", []);
    await driver.waitInRegistry(host, "CSIPlugin");
    const names = ["plugins_registry", "plugins", "pods"];
    await site.run("driver", {
      volumes: names.map((name, at) => ({
        name: `v${at}`,
        hostPath: { path: `/var/lib/kubelet/${name}`, type: "Directory" },
      })),
      containers: [
        container({
          securityContext: { privileged: true },
          volumeMounts: names.map((name, at) => ({
            name: `v${at}`,
            mountPath: `/${name}`,
            mountPropagation: "Bidirectional",
          })),
        }),
      ],
    });
    await agent.until("the driver to be told", () => driver.calls.length > 0);
    expect(driver.calls).toEqual([expect.stringMatching(/^Declined: .*does not support CSI drivers/)]);

    // The real registrar exits at that, and listens again when its container has restarted.
    const isShown = async () => (await agent.status()).problems.some(({ code }) => code === "plugin-not-supported");
    driver.stop();
    await rm(join(host.dir, "lib/kubelet/plugins_registry", driver.endpoint), { force: true });
    await agent.until("the problem to end", async () => !(await isShown()));
    await driver.waitInRegistry(host, "CSIPlugin");
    await agent.until("the problem to show", isShown);
    await site.run("after-driver");
    expect(driver.calls).toHaveLength(1);
  });

  test.serial("a plugin that cannot be told of its registration is a problem until it has been", async () => {
    using plugin = new TestPlugin("example.com/deaf", ["a"]);
    plugin.faults.NotifyRegistrationStatus = () => {
      throw new Error("not now");
    };
    await plugin.waitInRegistry(host);
    expect((await agent.untilProblem("device-plugin-failing")).message).toContain("not now");
    plugin.faults.NotifyRegistrationStatus = undefined;
    await agent.until("the problem to end", async () =>
      (await agent.status()).problems.every(({ code }) => code !== "device-plugin-failing"),
    );
    expect(plugin.calls).toEqual(["Registered"]);
  });

  test("a plugin that offers a resource for each of 100 device files has them all counted", async () => {
    using plugins = new DisposableStack();
    const all = Array.from({ length: 100 }, (_, at) => plugins.use(new TestPlugin(`example.com/tty${at}`, ["a"])));
    await Promise.all(all.map((plugin) => plugin.start(host)));
    await agent.until("all to be counted", async () => {
      const { allocatable } = (await cluster.api.get(nodePath(host.name))).status;
      return all.every(({ resource }) => allocatable[resource] === "1");
    });
    expect((await agent.status()).problems.map(({ code }) => code)).not.toContain("device-plugin-failing");
  });

  test("/runningpods/ and the read-only port's statistics show a pod that runs", async () => {
    const { metadata } = await site.run("seen");
    const running = await agent.until("the node API", () =>
      cluster.api.get(`${nodePath(host.name)}/proxy/runningpods/`),
    );
    expect(running.items.find((pod) => pod.metadata.uid === metadata.uid).spec.containers).toEqual([
      { name: "main", image: BUSYBOX },
    ]);
    const port = await host.expose(10255);
    for (const path of ["/stats/summary", "/metrics/cadvisor", "/metrics/resource"]) {
      const page = async () => (await fetch(`http://127.0.0.1:${port}${path}`)).text();
      await agent.until(`${path} to show the pod`, async () => (await page()).includes('"seen"'));
    }
    expect((await agent.get("/stats/summary")).status).toBe(404);
  });

  test(
    "a memory limit below what is in use waits, across a restart of the agent, until the memory is freed",
    async () => {
      await using own = await Host.start({ network });
      const { agent, site } = await startSite(cluster, own);
      const resources = { requests: { memory: "8Mi" }, limits: { memory: "64Mi" } };
      const command = staying("head -c 30000000 /dev/zero >/v/file; echo FULL");
      const pod = await site.run("full", mounting({ emptyDir: { medium: "Memory" } }, {}, { resources, command }));
      await site.untilOutput("full", /FULL/);
      await site.resize("full", { limits: { memory: "20Mi" } });
      const held = await site.untilPod(
        "full",
        "to fail",
        (it) => condition(it, "PodResizeInProgress").reason === "Error",
      );
      expect([mainStatus(held).resources, await site.exec(pod, MEMORY_LIMIT)]).toEqual([resources, `${64 << 20}`]);
      await agent.stop("SIGKILL");
      await site.exec(pod, "rm /v/file");
      await agent.start();
      const after = await site.untilPod("full", "to shrink", (it) => !condition(it, "PodResizeInProgress"));
      expect([containerId(after), await site.exec(pod, MEMORY_LIMIT)]).toEqual([containerId(pod), `${20 << 20}`]);
    },
    STORY_MS,
  );

  test(
    "a deferred resize waits through an offline reboot, and is made once there is room",
    async () => {
      await using own = await Host.start({ network });
      const { agent, site } = await startSite(cluster, own);
      const { allocatable } = (await cluster.api.get(nodePath(own.name))).status;
      const milli = Number.parseInt(allocatable.cpu, 10) * (allocatable.cpu.endsWith("m") ? 1 : 1000);
      const sized = (cpu, memory) => ({ requests: { cpu, memory: "8Mi" }, limits: { memory } });
      const [small, large] = [sized("10m", "32Mi"), sized(`${milli * 0.6}m`, "40Mi")];
      const sizes = { hog: large, deferred: small };
      const run = ([name, resources]) =>
        site.run(name, { containers: [container({ resources, command: staying(MEMORY_LIMIT) })] });
      await Promise.all(Object.entries(sizes).map(run));
      await site.resize("deferred", large);
      const isDeferred = (pod) => condition(pod, "PodResizePending").reason === "Deferred";
      await site.untilPod("deferred", "to wait", isDeferred);
      await agent.until("both to be stored", async () => {
        const { pods } = await agent.status();
        return Object.keys(sizes).every((name) => pods.find((pod) => pod.name === name).offline.starts);
      });

      await own.wire.cut();
      await agent.stop("SIGKILL");
      await own.reboot();
      await agent.start();
      expect(await site.untilOutput("deferred", /\n/, "main", 1)).toBe(`${32 << 20}\n`);
      expect(await site.untilOutput("hog", /\n/, "main", 1)).toBe(`${40 << 20}\n`);
      await own.wire.heal();
      const isBack = (pod) => isReady(pod) && mainStatus(pod).restartCount === 1 && isDeferred(pod);
      const back = await site.untilPod("deferred", "to wait still", isBack);
      expect(mainStatus(back).allocatedResources).toEqual(small.requests);
      await cluster.api.delete(site.path("pods", "hog"));
      const hasGrown = (pod) => mainStatus(pod).resources.limits.memory === "40Mi";
      const after = await site.untilPod("deferred", "to grow", hasGrown);
      expect([containerId(after), await site.exec(after, MEMORY_LIMIT)]).toEqual([containerId(back), `${40 << 20}`]);
    },
    STORY_MS,
  );

  test(
    "on containerd 2 they all outlast a restart of the agent and an offline reboot",
    async () => {
      await using own = await Host.start({ network, containerdVersion: 2 });
      await using registry = await Registry.start(network);
      using signer = await PodSigner.start(cluster.api);
      await own.containerd.trust(registry.address);
      const { agent, site } = await startSite(cluster, own, agentOptions({ checkpointSecrets: true }));
      const keyTypes = ["RSA3072", "ECDSAP384", "ED25519"];
      const script = `echo $(hostname) $A $(ls -d /image/bin) $(${MEMORY_LIMIT}) $(awk '{print $2 != 0}' /proc/self/uid_map)
        grep -c ' /v [^ ]* ro,' /proc/mounts; grep -c ' /proc/' /proc/mounts; stat -c %u /image/bin; cat /certificates/* | md5sum`;
      const volumeMounts = [
        { name: "v", mountPath: "/v", readOnly: true, recursiveReadOnly: "Enabled" },
        { name: "image", mountPath: "/image" },
        { name: "certificates", mountPath: "/certificates" },
      ];
      const init = container({
        name: "init",
        command: ["sh", "-c", `echo "A='from file'" >/v/env`],
        volumeMounts: [{ name: "v", mountPath: "/v" }],
      });
      const spec = {
        hostUsers: false,
        hostnameOverride: "box",
        restartPolicy: "Never",
        resources: { limits: { memory: "48Mi" } },
        volumes: [
          { name: "v", emptyDir: {} },
          { name: "image", image: { reference: await registry.push("model:latest") } },
          signer.volume(...keyTypes),
        ],
        initContainers: [init],
        containers: [
          container({
            restartPolicy: "Always",
            securityContext: { procMount: "Unmasked" },
            command: staying(script),
            env: [{ name: "A", valueFrom: { fileKeyRef: { volumeName: "v", path: "env", key: "A" } } }],
            volumeMounts,
          }),
        ],
      };
      const resources = { requests: { memory: "8Mi" }, limits: { memory: "32Mi" } };
      const sized = { containers: [container({ resources, command: staying(MEMORY_LIMIT) })] };
      const restartPolicyRules = [{ action: "Restart", exitCodes: { operator: "NotIn", values: [0] } }];
      const ruled = container({ restartPolicy: "Never", restartPolicyRules, command: staying("echo UP") });
      const [hasSubPaths, hasSignals] = await Promise.all(["2.2", "2.3"].map((it) => own.containerd.isAtLeast(it)));
      const part = mounting(IMAGE, { subPath: "bin" }, { command: staying("ls /v/sh") });
      const specs = {
        all: spec,
        resized: sized,
        infeasible: sized,
        ruled: { restartPolicy: "Never", containers: [ruled] },
        ...(hasSubPaths && { part }),
        ...(hasSignals && { signalled: OWN_STOP_SIGNAL }),
      };
      const [all] = await Promise.all(Object.entries(specs).map(([name, each]) => site.run(name, each)));
      if (!hasSubPaths) expect(await site.refusalOf("part", part)).toContain("subPath in an image volume");
      if (!hasSignals) expect(await site.refusalOf("signalled", OWN_STOP_SIGNAL)).toContain("lifecycle.stopSignal");
      const output = await site.untilOutput("all", /-\n/);
      const imageOwner = (await own.containerd.isAtLeast("2.3")) ? 0 : 65534;
      expect(output).toStartWith(`box from file /image/bin ${48 << 20} 1\n1\n0\n${imageOwner}\n`);
      for (const type of keyTypes) {
        const bundle = await site.exec(all, `cat /certificates/${type}.pem`);
        expect(new X509Certificate(bundle).checkPrivateKey(createPrivateKey(bundle))).toBe(true);
      }
      await site.resize("resized", { limits: { memory: "40Mi" } });
      await site.untilPod("resized", "to grow", (pod) => mainStatus(pod).resources.limits.memory === "40Mi");
      await site.resize("infeasible", { requests: { memory: "999Ti" }, limits: { memory: "999Ti" } });
      const isInfeasible = (pod) => condition(pod, "PodResizePending").reason === "Infeasible";
      await site.untilPod("infeasible", "to be judged", isInfeasible);
      await agent.until("all to be stored", async () => {
        const { pods } = await agent.status();
        return Object.keys(specs).every((name) => pods.find((pod) => pod.name === name).offline.starts);
      });

      await own.wire.cut();
      await agent.stop("SIGKILL");
      await own.reboot();
      await agent.start();
      expect(await site.untilOutput("all", /-\n/, "main", 1)).toBe(output);
      expect(await site.untilOutput("resized", /\n/, "main", 1)).toBe(`${40 << 20}\n`);
      expect(await site.untilOutput("infeasible", /\n/, "main", 1)).toBe(`${32 << 20}\n`);
      expect(await site.untilOutput("ruled", /\n/, "main", 1)).toBe("UP\n");
      if (hasSubPaths) expect(await site.untilOutput("part", /\n/, "main", 1)).toBe("/v/sh\n");

      await own.wire.heal();
      const back = await site.untilPod(
        "all",
        "to be back",
        (pod) => isReady(pod) && mainStatus(pod).restartCount === 1,
      );
      await agent.stop("SIGKILL");
      await agent.start();
      const later = await site.run("later", { hostUsers: false });
      const [one, other] = await Promise.all([back, later].map((pod) => site.exec(pod, "cat /proc/self/uid_map")));
      expect(one).not.toBe(other);
      expect(containerId(await site.get("all"))).toBe(containerId(back));
      const details = (pod) => DETAILS.map((name) => mainStatus(pod)[name]);
      expect(details(await site.get("all"))).toEqual(details(all));
      await site.untilPod(
        "infeasible",
        "to be so still",
        (it) => mainStatus(it).restartCount === 1 && isInfeasible(it),
      );
      await site.untilPod("ruled", "to be back", (pod) => isReady(pod) && mainStatus(pod).restartCount === 1);
      await own.containerd.ctr("tasks", "kill", "--signal=KILL", containerId(await site.get("ruled")));
      expect(await site.untilOutput("ruled", /\n/, "main", 2)).toBe("UP\n");
      if (hasSignals) {
        await site.untilOutput("signalled", /SET/, "main", 1);
        expect([await site.expire("signalled"), mainStatus(await site.get("signalled")).stopSignal]).toEqual([
          7,
          "SIGUSR1",
        ]);
      }
    },
    STORY_MS,
  );
});
