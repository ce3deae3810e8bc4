/** A pod's life is exact: what runs once runs once, what ends is gone, and a change of version loses nothing. */
import { beforeAll, describe, expect, test } from "bun:test";
import { mkdir, rm } from "node:fs/promises";
import { join } from "node:path";
import type { Agent } from "../../support/agent.ts";
import type { Json } from "../../support/api.ts";
import type { Cluster } from "../../support/cluster.ts";
import { Host } from "../../support/host.ts";
import type { Network } from "../../support/network.ts";
import { agentOptions, container, isReady, mainStatus, podCluster, startSite, staying } from "../../support/pods.ts";
import { releasedBinary } from "../../support/released.ts";
import { lacksRoot } from "../../support/tools.ts";

const STORY_MS = 400_000;
const ON_DEVICE = { volumes: [{ name: "v", hostPath: { path: "/var/lib/marks", type: "DirectoryOrCreate" } }] };
const MOUNTED = { volumeMounts: [{ name: "v", mountPath: "/v" }] };
/** More rounds make a longer hunt. */
const KILLS = Number(process.env.LIMPET_KILLS ?? 8);

describe.skipIf(lacksRoot("the exact life of pods")).concurrent("pods", () => {
  let network: Network;
  let cluster: Cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
    await releasedBinary();
  }, 900_000);

  test.each(["SIGTERM", "SIGKILL"] as const)(
    "that may not restart run at most once, though the agent gets %s while it starts them",
    async (signal) => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const starts = (): number => host.runtimeProcess?.output.split('msg="StartContainer for').length ?? 0;
      for (let round = 0; round < KILLS; round++) {
        const name = `once-${round}`;
        const before = starts();
        const containers = [container({ command: ["sh", "-c", `echo ran >>/v/${name}`], ...MOUNTED })];
        await site.create(name, { restartPolicy: "Never", hostNetwork: true, containers, ...ON_DEVICE });
        while (starts() === before) await Bun.sleep(2);
        await Bun.sleep((120 * round) / KILLS);
        await agent.stop(signal);
        await agent.start();
        const pod = await site.untilPod(name, "to end", ({ status }) => /Succeeded|Failed/.test(status.phase));
        const runs = await host.sh(`cat /var/lib/marks/${name} 2>/dev/null || true`);
        // Only a kill between the runtime's launch of the program and its record of that leaves a doubt.
        const doubtful = /^failed to start containerd task/.test(mainStatus(pod).state.terminated.message);
        if (signal === "SIGKILL" && doubtful) expect(runs).toMatch(/^(ran)?$/);
        else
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
    "start and end though a power cut has left the runtime unable to undo their network, and that is shown",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      await site.run("a");
      await host.reboot();
      await host.sh("truncate -s 0 /var/lib/cni/results/*");
      await agent.start();
      await site.untilPod("a", "to run again", (it) => isReady(it) && mainStatus(it).restartCount === 1);
      await cluster.api.delete(site.path("pods", "a"));
      await site.untilGone("a");
      const { message, remedy } = await agent.untilProblem("pod-cleanup-failing");
      expect(message).toContain(`${site.namespace}/a`);
      expect((await agent.run(["status"])).stdout).toContain("failed to destroy network");
      await host.sh(remedy.replace(/^.*: sudo /, ""));
      await agent.until("the problem to clear", async () => (await agent.status()).problems.length === 0, 90_000);
      await agent.until(
        "the sandbox to go",
        async () => !(await host.containerd.ctr("containers", "list", "-q")).trim(),
      );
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
        initContainers: [container({ name: "side", restartPolicy: "Always", lifecycle: { preStop }, ...MOUNTED })],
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
    "outlast an upgrade from the released version and a rollback to it, each with no network",
    async () => {
      await using host = await Host.start({ network });
      const options = agentOptions({ checkpointSecrets: true });
      const { agent: old, site } = await startSite(cluster, host, { ...options, command: [await releasedBinary()] });
      const agent = await host.prepareAgent(cluster, options);
      const stored = (by: Agent, name: string): Promise<unknown> =>
        by.until(`${name} to be stored`, async () =>
          (await by.status()).pods.some(
            (pod: Json) => pod.name === name && pod.ready && (pod.offline.starts ?? pod.offline.survives),
          ),
        );
      await site.add("configmaps", "c", { data: { key: "marker-one" } });
      await site.add("secrets", "s", { stringData: { key: "hidden" } });
      const volumes = [{ name: "v", configMap: { name: "c" } }];
      const mounting = { volumes, containers: [container({ command: staying("cat /v/key; echo"), ...MOUNTED })] };
      const envFrom = [
        { prefix: "C", configMapRef: { name: "c", optional: true } },
        { prefix: "S", secretRef: { name: "s" } },
      ];
      const done = [container({ command: ["sh", "-c", "echo ran >>/v/count"], ...MOUNTED })];
      await Promise.all([
        site.run("a", mounting),
        site.run("b", mounting),
        site.run("env", { containers: [container({ envFrom, command: staying("echo $Ckey $Skey") })] }),
        site.create("done", { restartPolicy: "Never", containers: done, ...ON_DEVICE }),
      ]);
      await site.untilPhase("done", "Succeeded");
      for (const name of ["a", "b", "env"]) await stored(old, name);
      const tasks = await host.containerd.tasks();

      await host.wire.cut();
      await old.stop();
      site.agent = await agent.start();
      for (const name of ["a", "b", "env"]) await stored(agent, name);
      expect(await host.containerd.tasks()).toEqual(tasks);
      const copies = await host.sh(`cd ${agent.rootDir}; ls objects | wc -l; grep -l marker-one checkpoint/* || true`);
      expect(copies).toBe("2");
      await host.reboot();
      await agent.start();
      for (const name of ["a", "b"]) expect(await site.untilOutput(name, /\n/, "main", 1)).toBe("marker-one\n");
      expect(await site.untilOutput("env", /\n/, "main", 1)).toBe("marker-one hidden\n");

      // The released version cannot read the objects, so a pod that takes variables from them must wait.
      await host.reboot();
      site.agent = await old.start();
      for (const name of ["a", "b"]) expect(await site.untilOutput(name, /\n/, "main", 2)).toBe("marker-one\n");
      await old.untilLogged(/cannot get configmap \W+c\W+ the API server does not answer.*\/env/);
      expect(JSON.stringify((await old.status()).problems)).not.toContain("checkpoint");
      await cluster.api.patch(site.path("configmaps", "c"), { data: { key: "marker-two" } });
      await host.wire.heal();
      expect(await site.untilOutput("env", /\n/, "main", 2)).toBe("marker-two hidden\n");
      for (const name of ["a", "b", "env"]) await stored(old, name);

      // What the released version stored since is newer than the copy that the upgrade left.
      await host.wire.cut();
      await host.reboot();
      site.agent = await agent.start();
      expect(await site.untilOutput("env", /\n/, "main", 3)).toBe("marker-two hidden\n");
      expect(await host.sh("cat /var/lib/marks/count")).toBe("ran");
    },
    STORY_MS,
  );
});
