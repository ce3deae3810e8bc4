/** What a technician does at a device that runs pods: events, logs, report and reset. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { binary } from "../../support/agent.ts";
import { tempDir } from "../../support/cleanup.ts";
import { FAST } from "../../support/device.ts";
import { Host } from "../../support/host.ts";
import { agentOptions, container, mainStatus, podCluster, startSite, staying } from "../../support/pods.ts";
import { must } from "../../support/process.ts";
import { lacksRoot } from "../../support/tools.ts";

const PLANTED = { secret: "planted-secret-value", variable: "planted-variable", proxy: "planted-proxy-password" };

describe.skipIf(lacksRoot("commands at a device with pods"))("at a device with pods", () => {
  let network, cluster, host, agent, site;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
    host = await Host.start({ network });
    const env = { HTTPS_PROXY: `http://me:${PLANTED.proxy}@127.0.0.1:1`, NO_PROXY: "*" };
    ({ agent, site } = await startSite(cluster, host, { ...agentOptions({ checkpointSecrets: true }, FAST), env }));
    await site.add("secrets", "login", { stringData: { password: PLANTED.secret } });
    const secret = { name: "B", valueFrom: { secretKeyRef: { name: "login", key: "password" } } };
    const variables = [{ name: "A", value: PLANTED.variable }, secret];
    const crashOnce = "[ -e /kept/ran ] || { touch /kept/ran; echo first run; exit 3; }; seq 3; echo second run";
    const volumeMounts = [{ name: "kept", mountPath: "/kept" }];
    await Promise.all([
      site.run("web", {
        containers: [
          container({ command: staying(crashOnce), volumeMounts }),
          container({ name: "aside", command: staying("echo aside") }),
        ],
        volumes: [{ name: "kept", emptyDir: {} }],
      }),
      // These cannot start, and the runtime's errors quote the values.
      site.create("leaky", {
        containers: [
          container({ command: ["$(A)"], env: variables.slice(0, 1) }),
          container({ name: "b", command: ["$(B)"], env: variables }),
        ],
      }),
    ]);
    await site.untilPod("web", "to have restarted", (pod) =>
      pod.status.containerStatuses.some((it) => it.restartCount === 1 && it.ready),
    );
    await site.untilOutput("web", /second run/, "main", 1);
  }, 240_000);

  afterAll(() => host?.[Symbol.asyncDispose]());

  const printed = async (...args) => (await agent.run(args)).stdout;

  test("logs prints the first container, another, the tail and the previous run", async () => {
    expect(await printed("logs", "web")).toBe("1\n2\n3\nsecond run\n");
    expect(await printed("logs", `${site.namespace}/web`, "-c", "aside")).toBe("aside\n");
    expect(await printed("logs", "web", "--tail", "1")).toBe("second run\n");
    expect(await printed("logs", "web", "--previous")).toBe("first run\n");
  });

  test.each([
    [["wob"], /no pod "wob".*\/web/],
    [["web", "-c", "../.."], /aside, main/],
    [["web", "-c", "aside", "--previous"], /no previous log/],
    [["web", "--tail=few"], /--tail/],
  ])("logs %j says what is wrong", async (args, message) => {
    const { exitCode, stderr } = await agent.run(["logs", ...args]);
    expect([exitCode > 0, stderr]).toEqual([true, expect.stringMatching(message)]);
  });

  test("logs -f follows a container to its end", async () => {
    const command = ["sh", "-c", "echo begun; sleep 3; echo ended"];
    await site.create("job", { restartPolicy: "Never", containers: [container({ command })] });
    await site.untilOutput("job", /begun/);
    expect(await agent.run(["logs", "-f", "job"])).toMatchObject({ exitCode: 0, stdout: "begun\nended\n" });
  });

  test("events tells of the crash, and the cluster can read the same history", async () => {
    expect(await printed("events")).toMatch(/Warning +Crashed +\S+\/web: Container main exited with code 3/);
    const served = await cluster.kubectl(["get", "--raw", `/api/v1/nodes/${agent.name}/proxy/events`]);
    expect(JSON.parse(served).events[0]).toEqual(JSON.parse(await printed("events", "-o", "json")).events[0]);
  });

  test("status projects a month for the whole uplink, beside limpet's own", async () => {
    await agent.until("the uplink to be measured", async () => (await agent.status()).bytes.uplink?.projectedPerMonth);
    expect(await printed("status")).toMatch(
      /by limpet, about .* per month[\s\S]*Whole device +about .* per month on eth0/,
    );
  });

  test("report holds every part, and none of the secrets on the device", async () => {
    await site.untilEvent("leaky", /Container b exited/);
    await site.untilEvent("leaky", /Container main exited/);
    expect((await agent.get("/events")).text).not.toContain("planted");
    const file = join(tempDir("report"), "report.tar.gz");
    expect((await agent.run(["report", "--file", file])).exitCode).toBe(0);
    const part = (name) => must(["tar", "-xzOf", file, `limpet-report/${name}`]);
    expect(JSON.parse(await part("status.json")).node.name).toBe(agent.name);
    expect(JSON.parse(await part("once.json")).checks.length).toBeGreaterThan(10);
    expect(JSON.parse(await part("settings.json")).values.checkpointSecrets).toBe(true);
    expect(JSON.parse(await part("versions.json")).runtime).toContain("containerd");
    expect(await part("events.json")).toContain("/leaky");
    const all = await must(["tar", "-xzOf", file]);
    const key = /client-key-data\W+([\w+/=]{60})/.exec(await Bun.file(agent.kubeconfigFile).text())[1];
    for (const secret of [...Object.values(PLANTED), btoa(PLANTED.secret), key, "PRIVATE KEY"])
      expect(all).not.toContain(secret);
  });

  test("reset changes nothing unless it is confirmed, nor beside a running agent", async () => {
    expect((await agent.run(["reset"])).stderr).toContain("Nothing was changed");
    expect((await agent.run(["reset", "--force"])).stderr).toContain("an agent is running");
    expect(await Bun.file(agent.kubeconfigFile).exists()).toBe(true);
    expect(mainStatus(await site.get("web")).state.running).toBeDefined();
  });

  async function deviceWithData() {
    const device = await Host.start({ network });
    const own = await startSite(cluster, device);
    await device.sh("mkdir -p /var/lib/data/sub; echo precious >/var/lib/data/sub/file");
    await own.site.run("app", {
      containers: [
        container({
          command: staying("echo hello"),
          volumeMounts: [{ name: "data", mountPath: "/data", subPath: "sub" }],
        }),
      ],
      volumes: [{ name: "data", hostPath: { path: "/var/lib/data" } }],
    });
    await own.site.untilOutput("app", /hello/);
    await own.agent.stop();
    const leftovers = async () => [
      (await device.containerd.ctr("containers", "list", "-q")).trim(),
      await device.sh(
        `grep ${own.agent.rootDir} /proc/mounts || true; find /var/log/pods /var/log/containers -mindepth 1; cat /var/lib/data/sub/file`,
      ),
    ];
    return { device, agent: own.agent, leftovers };
  }

  test("with the agent stopped, logs and events work, and reset leaves only the hostPath's data", async () => {
    const { device, agent, leftovers } = await deviceWithData();
    await using _ = device;
    expect((await agent.run(["logs", "app"])).stdout).toBe("hello\n");
    expect((await agent.run(["events"])).stdout).toMatch(/AgentStarted[\s\S]*AgentStopped/);

    await device.stopRuntime();
    expect((await agent.run(["reset", "--force"])).stderr).toContain("pods are running");
    await device.startRuntime();
    const confirmed = await device.run(["sh", "-c", 'echo y | "$@"', "-", await binary(), "reset", ...agent.flags]);
    expect(confirmed).toMatchObject({ exitCode: 0, stdout: expect.stringContaining("its pod is removed") });
    expect(await leftovers()).toEqual(["", "precious"]);
    expect(await device.sh(`ls -A ${agent.rootDir}`)).toBe("config.yaml");
  }, 180_000);

  test("beside a running kubelet, reset removes only the pods that limpet has a folder for", async () => {
    const { device, agent, leftovers } = await deviceWithData();
    await using _ = device;
    const socket = "/var/lib/kubelet/pod-resources/kubelet.sock";
    await device.sh(`mkdir -p /var/lib/kubelet/pod-resources /var/lib/unused; rm -f ${socket}`);
    await device.spawn([process.execPath, "-e", `Bun.listen({ unix: "${socket}", socket: { data() {} } })`]);
    await device.sh(`until [ -S ${socket} ]; do sleep 0.1; done`);
    // To a limpet with another state folder, the pod is a stranger's.
    const flags = ["--root-dir=/var/lib/unused", `--container-runtime-endpoint=${device.containerd.endpoint}`];
    await device.must([await binary(), "reset", "--force", ...flags]);
    expect((await device.containerd.tasks()).size).toBe(2);
    expect((await agent.run(["logs", "app"])).stdout).toBe("hello\n");

    expect((await agent.run(["reset", "--force"])).exitCode).toBe(0);
    expect(await leftovers()).toEqual(["", "precious"]);
  }, 180_000);

  test("a reset that a power cut interrupts keeps a join away, and is finished by the agent", async () => {
    const { device, agent, leftovers } = await deviceWithData();
    await using _ = device;
    // The reset stands still in its middle, at the first unmount.
    await device.sh(
      "mkdir /run/stall; printf '#!/bin/sh\\ntouch /run/stalled; sleep 99' >/run/stall/umount; chmod +x /run/stall/umount",
    );
    const resetting = agent.run(["reset", "--force"], { env: { PATH: `/run/stall:${process.env.PATH}` } });
    await device.sh("until [ -e /run/stalled ]; do sleep 0.1; done");
    await device.reboot();
    await resetting;
    expect((await agent.run(cluster.joinArgs())).stderr).toContain("cut short");
    await agent.start();
    await agent.untilProblem("credential-missing");
    expect(await leftovers()).toEqual(["", "precious"]);
    expect(await device.sh(`ls -A ${agent.rootDir}`)).not.toMatch(/kubeconfig|checkpoint|resetting/);
  }, 180_000);
});
