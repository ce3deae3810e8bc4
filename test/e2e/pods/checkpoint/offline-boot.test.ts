/** Pods that start from the checkpoint or from manifests, with no API server. */
import { beforeAll, describe, expect, test } from "bun:test";
import { mkdir, readdir, rename, rm, stat, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { stringify } from "yaml";
import type { Json } from "../../../support/api.ts";
import type { Cluster } from "../../../support/cluster.ts";
import { Host } from "../../../support/host.ts";
import { BUSYBOX } from "../../../support/images.ts";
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
  startSite,
  staying,
  summary,
  untilSummary,
  withVolume,
} from "../../../support/pods.ts";
import { Registry } from "../../../support/registry.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;
const SECRET = "only-in-memory-4711";
const TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token";

function manifest(name: string, script = ""): string {
  return stringify({
    apiVersion: "v1",
    kind: "Pod",
    metadata: { name },
    spec: { dnsPolicy: "Default", containers: [container({ command: staying(script) })] },
  });
}

describe.skipIf(lacksRoot("pods after an offline boot")).concurrent("pods", () => {
  let network: Network;
  let cluster: Cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
  }, 240_000);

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
      await untilSummary(agent, name, "to run", (it) => it.ready && it.offline.survives);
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
    "from manifests run on a device that has never joined a cluster",
    async () => {
      await using host = await Host.start({ network });
      const staticPodPath = join(host.dir, "lib/manifests");
      const pod = { apiVersion: "v1", kind: "Pod", metadata: { name: "a" }, spec: { containers: [container()] } };
      await Bun.write(join(staticPodPath, "a.json"), JSON.stringify(pod));
      const agent = await host.startAgent(undefined, agentOptions({ staticPodPath }));
      await agent.until("a to run", async () => (await agent.status()).pods[0].ready);
      expect((await host.containerd.tasks()).size).toBe(2);
    },
    STORY_MS,
  );

  test(
    "from a manifest that has lost its end stay as they were, after a reboot too, until the change is said to be meant",
    async () => {
      await using host = await Host.start({ network });
      const file = join(host.dir, "lib/manifests/a.yaml");
      const main = `{name: main, image: "${BUSYBOX}", command: [sh, -c, "trap exit TERM; sleep 9999 & wait"]}`;
      const head = `apiVersion: v1\nkind: Pod\nmetadata: {name: a}\nspec:\n  containers: [${main}]\n`;
      const whole = `${head}  terminationGracePeriodSeconds: 1\n  hostname: gateway\n`;
      await Bun.write(file, whole);
      const agent = await host.startAgent(undefined, agentOptions({ staticPodPath: dirname(file) }));
      const running = () =>
        agent.until("one version of a to run", async () => {
          const stored = await readdir(join(agent.rootDir, "checkpoint"));
          return (
            (await agent.status()).pods[0].ready && stored.length === 1 && /^\w+\.json$/.test(stored[0]) && stored[0]
          );
        });
      const first = await running();

      await Bun.write(file, whole.slice(0, -4));
      expect((await agent.untilProblem("manifest-invalid")).message).toContain("a.yaml: it has lost its end");
      await host.reboot();
      await Bun.write(file, head.replace("9999", "8888"));
      await agent.start();
      expect((await agent.untilProblem("manifest-invalid")).message).toContain("a.yaml: it has lost its end");
      expect(await running()).toBe(first);

      await Bun.write(file, `${head}...\n`);
      await agent.until("the shorter pod", async () => (await running()) !== first);
      expect(JSON.stringify((await agent.status()).problems)).not.toContain("manifest-invalid");
    },
    STORY_MS,
  );

  test(
    "from manifests run on while their folder or its disk is missing, and stop once it is there and empty",
    async () => {
      await using host = await Host.start({ network });
      const staticPodPath = join(host.dir, "lib/manifests");
      const pod = { apiVersion: "v1", kind: "Pod", metadata: { name: "a" }, spec: { containers: [container()] } };
      await Bun.write(join(staticPodPath, "a.json"), JSON.stringify(pod));
      const agent = await host.startAgent(undefined, agentOptions({ staticPodPath }));
      await agent.until("a to run", async () => (await agent.status()).pods[0].ready);
      const tasks = await host.containerd.tasks();
      await agent.stop();
      await rm(staticPodPath, { recursive: true });
      await agent.start();
      expect((await agent.untilProblem("manifest-invalid")).message).toContain("it is missing");
      await agent.until("a to be seen", async () => (await agent.status()).pods[0].ready);
      expect(await host.containerd.tasks()).toEqual(tasks);
      await host.sh(`echo '/dev/sdz1 ${staticPodPath} ext4 nofail 0 0' >/etc/fstab`);
      await mkdir(staticPodPath);
      await agent.stop();
      await agent.start();
      expect((await agent.untilProblem("manifest-invalid")).message).toContain("not mounted");
      expect(await host.containerd.tasks()).toEqual(tasks);
      await host.sh(": >/etc/fstab");
      await Bun.write(join(staticPodPath, ".changed"), "");
      await agent.until("a to stop", async () => (await host.containerd.tasks()).size === 0);
    },
    STORY_MS,
  );

  test(
    "that boot before the network has named a DNS server get the one that they had",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const containers = [container({ command: staying("cat /etc/resolv.conf; echo DONE") })];
      await site.run("a", { hostNetwork: true, containers });
      await agent.until("a to be stored", async () => (await agent.status()).pods[0].offline.starts);
      await host.wire.cut();
      await host.reboot();
      await host.sh(": >/etc/resolv.conf");
      await agent.start();
      expect(await site.untilOutput("a", /DONE/, "main", 1)).toBe("nameserver 127.0.0.1\nDONE\n");
    },
    STORY_MS,
  );

  test(
    "of a Job are shown as not ready while their init container runs again after a reboot, and as it fails",
    async () => {
      await using host = await Host.start({ network });
      const { agent, site } = await startSite(cluster, host);
      const script = "until test -e /v/code; do sleep 0.2; done; exit $(cat /v/code)";
      const exitWith = (code: number): Promise<string> =>
        host.sh(`mkdir -p /run/job; echo ${code} >/run/job/next; mv /run/job/next /run/job/code`);
      await exitWith(0);
      await site.run("job", {
        restartPolicy: "OnFailure",
        volumes: [{ name: "v", hostPath: { path: "/run/job", type: "DirectoryOrCreate" } }],
        initContainers: [container({ name: "init", command: ["sh", "-c", `echo up; ${script}`], ...IN_SCRATCH })],
      });
      await host.reboot();
      await host.wire.cut();
      await agent.start();
      await site.untilOutput("job", /up/, "init", 1);
      await host.wire.heal();
      const down = await site.untilPod("job", "to be shown as down", (it) => mainStatus(it).state.terminated);
      expect(isReady(down)).toBe(false);
      await exitWith(7);
      await site.untilPod("job", "to show the failure", (it) => it.status.initContainerStatuses[0].state.waiting);
      await exitWith(0);
      await site.untilPod("job", "to run again", (it) => isReady(it) && mainStatus(it).restartCount === 1);
    },
    STORY_MS,
  );
});
