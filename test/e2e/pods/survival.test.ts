/** The agent is disposable, and the workloads are not. Each story has a device of its own. */
import { beforeAll, describe, expect, test } from "bun:test";
import { mkdir, readdir, rename, rm, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { stringify } from "yaml";
import { type Agent, binary } from "../../support/agent.ts";
import { condition, type Json, nodePath } from "../../support/api.ts";
import type { Cluster } from "../../support/cluster.ts";
import { Host } from "../../support/host.ts";
import { base64 } from "../../support/kubeconfig.ts";
import type { Network } from "../../support/network.ts";
import {
  agentOptions,
  container,
  containerId,
  isReady,
  mainStatus,
  podCluster,
  ROOMY,
  Site,
  startSite,
  staying,
} from "../../support/pods.ts";
import { Registry } from "../../support/registry.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { lacksRoot } from "../../support/tools.ts";

const STORY_MS = 300_000;
const SECRET = "only-in-memory-4711";
const TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token";

async function summary(agent: Agent, name: string): Promise<Json> {
  return (await agent.status()).pods.find((pod: Json) => pod.name === name);
}

function untilSummary(agent: Agent, name: string, what: string, holds: (pod: Json) => unknown): Promise<Json> {
  return agent.until(`${name} ${what}`, async () => {
    const pod = await summary(agent, name);
    return holds(pod) && pod;
  });
}

function withVolume(volume: Json, fields: Json = {}): Json {
  return {
    volumes: [{ name: "v", ...volume }],
    containers: [container({ volumeMounts: [{ name: "v", mountPath: "/v" }], ...fields })],
  };
}

function manifest(name: string, script = ""): string {
  return stringify({
    apiVersion: "v1",
    kind: "Pod",
    metadata: { name },
    spec: { containers: [container({ command: staying(script) })] },
  });
}

describe.skipIf(lacksRoot("pods through crashes and reboots")).concurrent("pods", () => {
  let network: Network;
  let cluster: Cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
  }, 240_000);

  test(
    "are untouched by the agent's death, online or offline, and by the runtime's",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      await site.add("secrets", "s", { data: { key: base64(SECRET) } });
      // The startup probe passes only once, so running it again would kill the container.
      const probe = (command: string[]): Json => ({
        exec: { command },
        periodSeconds: 1,
        timeoutSeconds: 60,
        failureThreshold: 1,
      });
      const probes = {
        startupProbe: probe(["mkdir", "/tmp/once"]),
        readinessProbe: probe(["true"]),
        livenessProbe: probe(["true"]),
      };
      const [pod] = await Promise.all([
        site.run("a", withVolume({ secret: { secretName: "s" } }, probes)),
        site.run("b"),
      ]);
      await untilSummary(agent, "b", "to be stored", (it) => it.offline.starts);
      await agent.until("a's startup to be stored", async () =>
        (await Bun.file(join(agent.rootDir, `checkpoint/${pod.metadata.uid}.json`)).text()).includes(containerId(pod)),
      );
      const tasks = await host.containerd.tasks();
      const adopted = (): Promise<Json> => untilSummary(agent, "a", "to be adopted", (it) => it.ready);

      await agent.stop("SIGKILL");
      await agent.start();
      await adopted();
      await host.wire.cut();
      await agent.stop("SIGKILL");
      await agent.start();
      await adopted();
      expect(await site.exec(pod, `cat /v/key; test -s ${TOKEN} && echo " and a token"`)).toBe(`${SECRET} and a token`);
      await host.wire.heal();
      await agent.untilReady();

      await host.stopRuntime();
      await agent.untilProblem("runtime-unreachable");
      const notReady = async (): Promise<Json> =>
        /runtime is down/.test(condition(await cluster.api.get(nodePath(host.name)), "Ready").message);
      await agent.until("the Node's condition to follow the runtime's", notReady);
      await host.startRuntime();
      await agent.untilReady();
      expect(mainStatus(await site.untilReady("a")).restartCount).toBe(0);
      expect(await host.containerd.tasks()).toEqual(tasks);

      await host.containerd.ctr("tasks", "kill", "--signal=KILL", containerId(await site.get("b")));
      await site.untilPod("b", "to be restarted", (it) => isReady(it) && mainStatus(it).restartCount === 1);
    },
    STORY_MS,
  );

  test(
    "on the host's network pass their probes when the device loses its address",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const probe = { httpGet: { port: 8080 }, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1 };
      const command = staying("touch /tmp/index.html; httpd -f -v -p 8080 -h /tmp &");
      const probes = { startupProbe: { ...probe, failureThreshold: 60 }, livenessProbe: probe };
      await site.run("a", { hostNetwork: true, containers: [container({ command, ...probes })] });
      await host.sh("ip address flush scope global");
      await agent.until("probes over loopback", async () => (await site.output("a")).split("127.0.0.1").length > 3);
      expect(await summary(agent, "a")).toMatchObject({ ready: true, restarts: 0 });
    },
    STORY_MS,
  );

  test(
    "start once each, though the agent is killed again and again while it starts them",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const names = ["a", "b", "c", "d"];
      for (const [at, name] of names.entries()) {
        await site.create(name);
        await Bun.sleep(100 * (at + 1));
        await agent.stop("SIGKILL");
        await agent.start();
        await agent.untilHealthy();
      }
      await Promise.all(names.map((name) => site.untilReady(name)));
      await agent.until(
        "one sandbox and one container for each",
        async () => (await host.containerd.tasks()).size === 2 * names.length,
      );
      const sleepers = (): Promise<string> =>
        host.sh("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n' | grep -cx 3600");
      await agent.until("one process for each", async () => Number(await sleepers()) === names.length);
    },
    STORY_MS,
  );

  test(
    "come back after a power cut with no network, and are kept on reconnecting",
    async () => {
      await using host = await Host.start({ network });
      await using registry = await Registry.start(network);
      await host.containerd.trust(registry.address);
      const { agent, site } = await startSite(cluster, host);
      await site.add("configmaps", "c", { data: { key: "old" } });
      await site.add("secrets", "s", { data: { key: base64(SECRET) } });
      const [app, , damaged] = await Promise.all([
        site.run("app", {
          ...withVolume(
            { configMap: { name: "c" } },
            {
              image: await registry.push("app:latest"),
              env: [{ name: "KEY", valueFrom: { configMapKeyRef: { name: "c", key: "key" } } }],
              command: staying("echo $(cat /v/key) $KEY $KUBERNETES_SERVICE_HOST"),
            },
          ),
          tolerations: [{ key: "node.kubernetes.io/unreachable", operator: "Exists", effect: "NoExecute" }],
        }),
        site.run("secretive", withVolume({ secret: { secretName: "s" } })),
        site.run("damaged"),
        site.run("unwanted"),
        site.create("done", {
          restartPolicy: "OnFailure",
          ...withVolume({ hostPath: { path: "/var/lib/runs" } }, { command: ["sh", "-c", "echo ran >>/v/count"] }),
        }),
      ]);
      expect(app.spec.containers[0].imagePullPolicy).toBe("Always");
      await site.untilPhase("done", "Succeeded");
      await cluster.api.patch(site.path("configmaps", "c"), { data: { key: "new" } });
      await site.until("app", "to see the change", async () => (await site.exec(app, "cat /v/key")) === "new");
      const entry = (pod: Json): string => join(agent.rootDir, `checkpoint/${pod.metadata.uid}.json`);
      await agent.until("the change to be stored", async () =>
        host.sh(`grep -rl '"key":"new"' ${agent.rootDir}/objects`),
      );
      expect(await untilSummary(agent, "app", "to be stored", (it) => it.offline.starts)).toMatchObject({
        toleratesOutageSeconds: null,
      });
      expect(await summary(agent, "secretive")).toMatchObject({
        offline: { survives: false, reason: "it needs the Secret s, and checkpointSecrets is off" },
        toleratesOutageSeconds: 300,
      });

      await host.wire.cut();
      await host.powerCut();
      await writeFile(entry(damaged), (await Bun.file(entry(damaged)).text()).replace("sleep", "slept"));
      await cluster.api.delete(site.path("pods", "unwanted"), { gracePeriodSeconds: 0 });
      await host.boot();
      expect(await host.sh(`grep -rl -e ${SECRET} -e ${base64(SECRET)} ${agent.rootDir} || true`)).toBe("");
      await agent.start();
      expect(await site.untilOutput("app", /\n/, "main", 1)).toBe("new new 10.96.0.1\n");
      await untilSummary(agent, "unwanted", "to run, since nothing says otherwise", (it) => it.ready);
      expect((await agent.untilProblem("checkpoint-damaged")).message).toContain(damaged.metadata.uid);
      const offline = await host.containerd.tasks();
      expect(offline.size).toBe(4);

      await host.wire.heal();
      const back = await site.untilPod(
        "app",
        "to be reported",
        (it) => isReady(it) && mainStatus(it).restartCount === 1,
      );
      for (const name of ["secretive", "damaged"])
        await site.untilPod(name, "to start", (it) => isReady(it) && mainStatus(it).restartCount === 1);
      await agent.until("the deleted pod to go", async () => !(await summary(agent, "unwanted")));
      await site.until("app", "to get its token", () => site.exec(back, `cat ${TOKEN}`));
      const online = await host.containerd.tasks();
      expect([online.size, online.get(containerId(back))]).toEqual([6, offline.get(containerId(back)) ?? -1]);
      expect(await host.sh("cat /var/lib/runs/count")).toBe("ran");
      await agent.until(
        "the problem to clear",
        async () => !JSON.stringify((await agent.status()).problems).includes("checkpoint"),
      );
    },
    STORY_MS,
  );

  test(
    "with Secrets come back too when those may be stored, and an idle node writes nothing",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host, agentOptions({ checkpointSecrets: true }));
      await site.add("secrets", "s", { data: { key: base64(SECRET) } });
      const { metadata } = await site.run(
        "a",
        withVolume({ secret: { secretName: "s" } }, { command: staying("cat /v/key; echo") }),
      );
      await untilSummary(agent, "a", "to be stored", (it) => it.offline.starts);
      expect((await stat(join(agent.rootDir, `checkpoint/${metadata.uid}.json`))).mode & 0o777).toBe(0o600);

      const files = (): Promise<string> =>
        host.sh(`find ${agent.rootDir} /var/log -xdev -type f -printf '%p %i %C@\\n' | grep -v /mounts/ | sort`);
      await site.untilOutput("a", /\n/);
      await agent.until("the time to be stored", () => Bun.file(join(agent.rootDir, "time.json")).exists());
      const before = await files();
      await Bun.sleep(22_000);
      expect(await files()).toBe(before);

      await host.wire.cut();
      await host.reboot();
      await agent.start();
      expect(await site.untilOutput("a", /\n/, "main", 1)).toBe(`${SECRET}\n`);
    },
    STORY_MS,
  );

  test(
    "from manifests run with no API server, outlast a broken file, and are mirrored once there is one",
    async () => {
      await using host = await Host.start({ network });
      const folder = join(host.dir, "lib/manifests");
      const put = async (file: string, text: string): Promise<void> => {
        await writeFile(join(folder, ".draft"), text);
        await rename(join(folder, ".draft"), join(folder, file));
      };
      await mkdir(folder);
      await put("a.yaml", manifest("a"));
      await put("bad.yaml", manifest("bad").replace("command:", "comand:"));
      await host.wire.cut();
      const agent = await host.startAgent(cluster, agentOptions({ staticPodPath: folder }));
      const name = `a-${host.name}`;
      const mirror = `/api/v1/namespaces/default/pods/${name}`;
      await untilSummary(agent, name, "to run", (it) => it.ready && it.offline.starts);
      expect((await agent.untilProblem("manifest-invalid")).message).toMatch(
        /bad\.yaml.*spec\.containers\[0\]\.comand/,
      );
      const tasks = await host.containerd.tasks();

      await rm(join(folder, "bad.yaml"));
      await put("a.yaml", manifest("a").slice(0, 40));
      const brokenA = async (): Promise<boolean> => JSON.stringify((await agent.status()).problems).includes("/a.yaml");
      await agent.until("the cut file to be reported", brokenA);
      await agent.stop("SIGKILL");
      await agent.start();
      await agent.until("the cut file to be reported again", brokenA);
      await host.wire.heal();
      const mirrored = (other?: Json): Promise<Json> =>
        agent.until("a mirror that is Ready", async () => {
          const pod = await cluster.api.get(mirror);
          return isReady(pod) && pod.metadata.uid !== other?.metadata.uid && pod;
        });
      const first = await mirrored();
      await cluster.api.delete(mirror);
      const second = await mirrored(first);
      expect(await host.containerd.tasks()).toEqual(tasks);

      await put("a.yaml", manifest("a", "echo second"));
      expect(containerId(await mirrored(second))).not.toBe(containerId(second));
      expect((await host.containerd.tasks()).size).toBe(2);
      await rm(join(folder, "a.yaml"));
      await agent.until(
        "all of it to go",
        async () =>
          !(await cluster.api.find(mirror)) && (await readdir(join(agent.rootDir, "checkpoint"))).length === 0,
      );
      expect((await host.containerd.tasks()).size).toBe(0);
    },
    STORY_MS,
  );

  test(
    "wait for the Node and the pod network, and a taint that is left over is reported",
    async () => {
      await using host = await Host.start({ network, podCidr: false });
      const site = await Site.create(cluster, host);
      const agent = await host.startAgent(cluster, agentOptions({ registerNode: false, nodeWaitTimeout: "1s" }));
      site.agent = agent;
      await agent.untilProblem("node-not-in-view");
      await site.create("a", { nodeSelector: { site: "quay" } });
      expect((await untilSummary(agent, "a", "to be seen", Boolean)).offline.reason).toBe("it has not been admitted");
      const taints = [{ key: "limpet/no-runtime", effect: "NoSchedule" }];
      await cluster.api.create("/api/v1/nodes", {
        metadata: { name: host.name, labels: { site: "quay" } },
        spec: { taints },
      });
      expect((await agent.untilProblem("no-runtime-taint")).remedy).toEndWith(
        `kubectl taint node ${host.name} limpet/no-runtime:NoSchedule-`,
      );
      await site.untilEvent("a", /^NetworkNotReady/);
      await site.run("on-host", { hostNetwork: true });
      expect(condition(await cluster.api.get(nodePath(host.name)), "Ready").message).toContain("network not ready");
      await host.containerd.configureNetwork("10.88.0.0/24");
      await site.untilReady("a");
      await agent.untilReady();
    },
    STORY_MS,
  );

  test(
    "keep their images when the disk is short, while the one that fills it is evicted",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      for (const name of ["unused", "wanted"])
        await host.containerd.importImage(`localhost/${name}:1`, { files: { name } });
      await site.run(
        "filler",
        withVolume({ emptyDir: {} }, { command: staying("dd if=/dev/urandom of=/v/f bs=1M count=5; echo full") }),
      );
      await site.untilOutput("filler", /full/);
      // No container has been made from this image yet.
      await site.create("waiting", {
        initContainers: [container({ name: "init" })],
        containers: [container({ image: "localhost/wanted:1" })],
      });
      await site.untilPod("waiting", "to start", (it) => it.status.initContainerStatuses[0].state.running);
      await agent.stop();
      await agent.start(["--eviction-hard=nodefs.available<99.999%"]);
      expect((await site.untilPhase("filler", "Failed")).status.message).toContain(
        "low on resource: ephemeral-storage",
      );
      const images = await host.containerd.ctr("images", "list", "-q");
      expect(images.match(/localhost\/\w+/g)?.sort()).toEqual([
        "localhost/busybox",
        "localhost/pause",
        "localhost/wanted",
      ]);
      await site.create("late");
      expect((await site.untilPhase("late", "Failed")).status.message).toContain("[DiskPressure]");
      expect((await site.get("waiting")).status.phase).toBe("Pending");
    },
    STORY_MS,
  );

  test(
    "keep their processes and mounts through a restart of the real unit, under systemd's cgroup driver",
    async () => {
      await using box = await SystemdBox.start({ network, runtime: true, systemdCgroup: true });
      await box.copy(await binary(), "/root/limpet");
      await box.write(
        "/etc/limpet/config.yaml",
        stringify({ ...ROOMY, containerRuntimeEndpoint: box.containerd.endpoint }),
      );
      await box.must(["/root/limpet", "install"]);
      await box.must(["/root/limpet", ...cluster.joinArgs()]);
      await cluster.api.untilReady(box.name, () => box.journal("limpet"));
      const site = await Site.create(cluster, box);
      await site.add("secrets", "s", { data: { key: base64(SECRET) } });
      const volumeMounts = [
        { name: "v", mountPath: "/v" },
        { name: "v", mountPath: "/one", subPath: "key" },
      ];
      const resources = { limits: { memory: "40Mi", cpu: "500m" } };
      const pod = await site.run("a", {
        securityContext: { fsGroup: 7 },
        ...withVolume({ secret: { secretName: "s" } }, { volumeMounts, resources }),
      });
      const slice = `kubepods-pod${pod.metadata.uid.replaceAll("-", "_")}.slice`;
      const limit = `cd /sys/fs/cgroup; cat kubepods.slice/${slice}/memory.max memory/kubepods.slice/${slice}/memory.limit_in_bytes 2>/dev/null || true`;
      expect(await box.sh(limit)).toBe(String(40 << 20));
      const tasks = await box.containerd.tasks();

      await box.systemctl("stop", "limpet");
      expect(await site.exec(pod, "cat /v/key /one")).toBe(SECRET + SECRET);
      await box.systemctl("start", "limpet");
      await cluster.api.patch(site.path("secrets", "s"), { data: { key: base64("next") } });
      await site.until("a", "to see the change", async () => (await site.exec(pod, "cat /v/key")) === "next");
      expect(await box.containerd.tasks()).toEqual(tasks);

      await cluster.api.delete(site.path("pods", "a"));
      await site.untilGone("a");
      expect(await box.sh(`grep -c ${pod.metadata.uid} /proc/mounts || true`)).toBe("0");
      expect(await box.show(slice, "ActiveState")).toBe("inactive");
      expect(await box.journal("limpet", "--priority=warning")).not.toContain("cgroup");
    },
    STORY_MS,
  );
});
