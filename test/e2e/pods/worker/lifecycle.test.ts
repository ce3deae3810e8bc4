/** What runs goes on running, and what runs once runs once, whatever becomes of the agent and the runtime. */
import { beforeAll, describe, expect, test } from "bun:test";
import { mkdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { stringify } from "yaml";
import { binary } from "../../../support/agent.ts";
import { condition, type Json, nodePath } from "../../../support/api.ts";
import type { Cluster } from "../../../support/cluster.ts";
import { Host } from "../../../support/host.ts";
import { base64 } from "../../../support/kubeconfig.ts";
import type { Network } from "../../../support/network.ts";
import {
  agentOptions,
  container,
  containerId,
  IN_SCRATCH,
  isReady,
  mainStatus,
  podCluster,
  ROOMY,
  Site,
  startSite,
  staying,
  summary,
  untilSummary,
  withVolume,
} from "../../../support/pods.ts";
import { SystemdBox } from "../../../support/systemd-box.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;
const QUICK = { periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1 };

const SECRET = "only-in-memory-4711";
const TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token";

const ON_DEVICE = { volumes: [{ name: "v", hostPath: { path: "/var/lib/marks", type: "DirectoryOrCreate" } }] };
/** More rounds make a longer hunt. */
const KILLS = Number(process.env.LIMPET_KILLS ?? 8);

async function slowDownRunc(machine: Host | SystemdBox, verb: string): Promise<void> {
  const runc = await machine.containerd.runc();
  const slow = `#!/bin/sh\ncase " $* " in *" ${verb} "*) : >/run/slow; sleep 9; rm /run/slow;; esac\nexec /var/lib/runc "$@"\n`;
  await machine.sh(`cp ${runc} /var/lib/runc; echo ${btoa(slow)} | base64 -d >/var/lib/slow-runc`);
  await machine.sh(`chmod +x /var/lib/slow-runc; mount --bind /var/lib/slow-runc ${runc}`);
}

describe.skipIf(lacksRoot("the life of pods")).concurrent("pods", () => {
  let network: Network;
  let cluster: Cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
  }, 240_000);

  test.each(["SIGTERM", "SIGKILL"] as const)(
    "that may not restart run exactly once, though the agent gets %s while it starts them",
    async (signal) => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const starts = (): number => host.runtimeProcess?.output.split('msg="StartContainer for').length ?? 0;
      for (let round = 0; round < KILLS; round++) {
        const name = `once-${round}`;
        const before = starts();
        const containers = [container({ command: ["sh", "-c", `echo ran >>/v/${name}`], ...IN_SCRATCH })];
        await site.create(name, { restartPolicy: "Never", hostNetwork: true, containers, ...ON_DEVICE });
        while (starts() === before) await Bun.sleep(2);
        await Bun.sleep((120 * round) / KILLS);
        await agent.stop(signal);
        await agent.start();
        const pod = await site.untilPod(name, "to end", ({ status }) => /Succeeded|Failed/.test(status.phase));
        const runs = await host.sh(`cat /var/lib/marks/${name} 2>/dev/null || true`);
        expect([pod.status.phase, runs, mainStatus(pod).state.terminated.message]).toEqual([
          "Succeeded",
          "ran",
          undefined,
        ]);
        await cluster.api.delete(site.path("pods", name));
        await Bun.sleep((60 * round) / KILLS);
        await agent.stop(signal);
        await agent.start();
        await site.untilGone(name);
      }
      await agent.until(
        "their cgroups to go",
        async () => !(await host.sh("find /sys/fs/cgroup -name 'pod*-*'")),
        90_000,
      );
    },
    STORY_MS + 10_000 * KILLS,
  );

  test(
    "start and end, and leave nothing, though a power cut has damaged the CNI plugin's files",
    async () => {
      await using host = await Host.start({ network });
      const leases = "/var/lib/cni/networks/pods";
      await host.sh(`mkdir -p ${leases}; ln -s /var/lib/cni/networks /run/cni-ipam`);
      const { agent, site } = await startSite(cluster, host);
      await Promise.all([site.run("a"), site.run("b")]);
      await host.reboot();
      await host.sh(`ln -s /var/lib/cni/networks /run/cni-ipam; cd ${leases}; set -- 10.*
        : >$1; head -c 70 /dev/zero >$2; printf 'others\\r\\neth0' >10.88.0.99`);
      await host.sh("cd /var/lib/cni/results; set -- *; truncate -s 0 *-eth0; head -c 99 /dev/zero >$1; : >others");
      await agent.start();
      for (const name of ["a", "b"]) {
        await site.untilPod(name, "to run again", (it) => isReady(it) && mainStatus(it).restartCount === 1);
        await cluster.api.delete(site.path("pods", name));
        await site.untilGone(name);
      }
      await agent.until(
        "the sandboxes to go",
        async () => !(await host.containerd.ctr("containers", "list", "-q")).trim(),
      );
      expect([(await agent.status()).problems, await host.sh("ls /var/lib/cni/results")]).toEqual([[], "others"]);
      await agent.until(
        "their addresses to be free",
        async () => (await host.sh(`cd ${leases}; ls 10.*`)) === "10.88.0.99",
      );
    },
    STORY_MS,
  );

  test(
    "that end leave no process in their cgroup, though the runtime has forgotten one",
    async () => {
      await using host = await Host.start({ network });
      const { site } = await startSite(cluster, host);
      const { metadata } = await site.run("a", { hostNetwork: true });
      const cgroups = `find /sys/fs/cgroup -name pod${metadata.uid}`;
      const forgotten = await host.spawn([
        "sh",
        "-ec",
        `d=$(${cgroups} | grep -v cpuset | head -1)/lost; mkdir $d; echo $$ >$d/cgroup.procs; echo IN; exec sleep 3600`,
      ]);
      await site.until("a", "to have the process", () => forgotten.output.includes("IN"));
      await cluster.api.delete(site.path("pods", "a"));
      await site.until("a", "to leave no cgroup", async () => !(await host.sh(cgroups)));
    },
    STORY_MS,
  );

  test.each([
    ["SIGTERM", "sandbox", "create", "RunPodSandbox for"],
    ["SIGTERM", "container", "start", "StartContainer for"],
    ["SIGKILL", "sandbox", "create", "RunPodSandbox for"],
    ["SIGKILL", "container", "start", "StartContainer for"],
  ] as const)(
    "that may not restart succeed, though the agent gets %s while their %s takes seconds to start",
    async (signal, _, verb, logged) => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      await slowDownRunc(host, verb);
      const containers = [container({ command: ["sh", "-c", "echo ran >>/v/slow"], ...IN_SCRATCH })];
      await site.create("slow", { restartPolicy: "Never", hostNetwork: true, containers, ...ON_DEVICE });
      await agent.until("the call", () => host.runtimeProcess?.output.includes(`msg="${logged}`));
      await agent.until("runc to be called", () => host.sh("ls /run/slow"));
      await agent.stop(signal);
      await agent.start();
      const pod = await site.untilPod("slow", "to end", ({ status }) => /Succeeded|Failed/.test(status.phase));
      expect([pod.status.phase, await host.sh("cat /var/lib/marks/slow")]).toEqual(["Succeeded", "ran"]);
      await cluster.api.delete(site.path("pods", "slow"));
      await site.untilGone("slow");
      await agent.until(
        "its shim to end",
        async () => !/containerd-shim/.test(await host.sh("cat /proc/*/comm || true")),
      );
      // After a kill, the runtime turns the next agent's call away while the first is still under way.
      if (signal === "SIGTERM")
        expect(host.runtimeProcess?.output).not.toMatch(/(RunPodSandbox|StartContainer) for .* failed/);
      expect(host.runtimeProcess?.output).not.toMatch(/context canceled/);
    },
    STORY_MS,
  );

  test(
    "that a second device of the same name runs too cost little data, and that is shown",
    async () => {
      await using host = await Host.start({ network });
      await using twinHost = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      await site.run("a");
      const twin = await twinHost.startAgent(cluster, { ...agentOptions(), name: agent.name });
      await twin.until("the twin to run the pod", async () => (await twin.status()).pods[0]?.ready);
      const versions = new Set<string>();
      for (let polls = 0; polls < 100; polls++) {
        versions.add((await cluster.api.get(site.path("pods", "a"))).metadata.resourceVersion);
        await Bun.sleep(100);
      }
      // Each device writes its own status, and five corrections.
      expect(versions.size).toBeLessThan(16);
      const problems = [...(await agent.status()).problems, ...(await twin.status()).problems];
      expect(problems.map(({ code }) => code)).toContain("pod-status-contested");
    },
    STORY_MS,
  );

  test(
    "that are being stopped get all their preStop hooks at once, and keep their mirror until they have stopped",
    async () => {
      await using host = await Host.start({ network });
      const staticPodPath = join(host.dir, "lib/manifests");
      const preStop = { exec: { command: ["touch", "/v/hook"] } };
      const spec = {
        terminationGracePeriodSeconds: 8,
        initContainers: [container({ name: "side", restartPolicy: "Always", lifecycle: { preStop }, ...IN_SCRATCH })],
        containers: [container({ command: ["sleep", "3600"] })],
        ...ON_DEVICE,
      };
      await mkdir(staticPodPath);
      await Bun.write(join(staticPodPath, "README"), "Manifests go here.");
      const file = join(staticPodPath, "slow.json");
      await Bun.write(file, JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata: { name: "slow" }, spec }));
      const agent = await host.startAgent(cluster, agentOptions({ staticPodPath }));
      const mirror = (): Promise<Json> => cluster.api.find(`/api/v1/namespaces/default/pods/slow-${host.name}`);
      await agent.until("its mirror", async () => isReady(await mirror()));
      await rm(file);
      await agent.until("the mirror to go", async () => !(await mirror()));
      expect([(await host.containerd.tasks()).size, await host.sh("ls /var/lib/marks")]).toEqual([0, "hook"]);
    },
    STORY_MS,
  );

  test(
    "that finish while the runtime is away are not run again for the probes that they then fail",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host, agentOptions({}, ["--v=4"]));
      const probe = { tcpSocket: { port: 80 }, ...QUICK };
      const job = container({
        command: ["sh", "-c", "httpd -h /tmp; until test -e /v/end; do sleep 0.2; done; echo ran >>/v/count"],
        readinessProbe: probe,
        livenessProbe: { ...probe, failureThreshold: 3 },
        ...IN_SCRATCH,
      });
      const volumes = [{ name: "v", hostPath: { path: "/run/job", type: "DirectoryOrCreate" } }];
      await site.run("job", { restartPolicy: "OnFailure", volumes, containers: [job] });
      await host.stopRuntime();
      await agent.untilProblem("runtime-unreachable");
      const failures = (): number => agent.log.split("reason=Unhealthy").length;
      const before = failures();
      await host.sh("touch /run/job/end");
      await agent.until("its probes to fail", () => failures() >= before + 10);
      await host.startRuntime();
      await site.untilPhase("job", "Succeeded");
      expect(await host.sh("cat /run/job/count")).toBe("ran");
    },
    STORY_MS,
  );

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

      const once = [container({ command: ["true"] })];
      const initContainers = [
        container({ name: "gate", command: ["sh", "-c", "until [ -e /v/go ]; do sleep 0.1; done"], ...IN_SCRATCH }),
      ];
      await site.create("once", { restartPolicy: "Never", initContainers, containers: once, ...ON_DEVICE });
      await site.untilPod("once", "to be at its gate", (it) => it.status.initContainerStatuses[0].state.running);
      await slowDownRunc(box, "start");
      await box.sh("touch /var/lib/marks/go");
      await site.until("once", "to be started", () => box.sh("ls /run/slow"));
      await box.systemctl("kill", "--signal=KILL", "limpet");
      const ended = await site.untilPod("once", "to end", ({ status }) => /Succeeded|Failed/.test(status.phase));
      expect(ended.status.phase).toBe("Succeeded");
    },
    STORY_MS,
  );
});
