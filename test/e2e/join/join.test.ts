import { describe, expect, test } from "bun:test";
import { readdir, readFile, rm } from "node:fs/promises";
import { join } from "node:path";
import { Agent, binary } from "../../support/agent.ts";
import { CSRS, nodePath } from "../../support/api.ts";
import { Cluster, sharedCluster, uniqueName } from "../../support/cluster.ts";
import {
  FAST,
  inSeconds,
  Plugin,
  printing,
  replaceFile,
  untilRenewals,
  untilRotations,
  WrongClock,
} from "../../support/device.ts";
import { createBootstrapToken } from "../../support/joining.ts";
import { certificateUser } from "../../support/kubeconfig.ts";
import { Authority } from "../../support/pki.ts";
import { Child, must, plainEnv } from "../../support/process.ts";
import { Relay } from "../../support/relay.ts";
import { lacksRoot, program } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const cluster = await sharedCluster();
// A certificate that lasts seconds must not run out during the build.
await binary();
const [, secret] = cluster.bootstrapToken.split(".");
const bare = (options = {}) => Agent.prepare(cluster, { kubeconfig: false, flags: FAST, ...options });
const requestsOf = async ({ name }) =>
  (await cluster.api.list(CSRS)).filter(({ metadata }) => metadata.name.includes(name));
const currentOf = ({ rootDir }) => join(rootDir, "pki/kubelet-client-current.pem");
const expiredFor = (name) => cluster.nodeKubeconfig(name, { notBefore: inSeconds(-7200), notAfter: inSeconds(-3600) });

async function storedText({ rootDir }) {
  const files = (await readdir(rootDir, { recursive: true })).filter((file) => file !== "pki").sort();
  return (await Promise.all(files.map((file) => Bun.file(join(rootDir, file)).text()))).join("\n");
}

async function withBootstrap(user, options) {
  const device = await bare(options);
  const file = await replaceFile(join(device.rootDir, "bootstrap.conf"), cluster.kubeconfig(user));
  return device.start([`--bootstrap-kubeconfig=${file}`]);
}

describe.concurrent("limpet join", () => {
  test("writes a kubeconfig that kubectl can use, keeps no token, and is harmless to repeat", async () => {
    const device = await bare();
    const first = await device.run(cluster.joinArgs());
    expect(first).toMatchObject({ exitCode: 0, stdout: expect.stringMatching(/can stay off until 20\d\d.*\nNext/) });
    expect(first.stdout).toMatch(/\n {2}limpet --root-dir=\S+\n$/);
    const whoami = await must([await program("kubectl"), `--kubeconfig=${device.kubeconfigFile}`, "auth", "whoami"], {
      env: plainEnv(),
    });
    expect(whoami).toContain(`system:node:${device.name}`);
    const stored = await storedText(device);
    expect(stored + first.stdout + first.stderr).not.toContain(secret);
    const again = await device.run(cluster.joinArgs("expire.0000000000000000"));
    expect(again).toMatchObject({ exitCode: 0, stdout: expect.stringContaining("already joined") });
    expect([await storedText(device), (await requestsOf(device)).length]).toEqual([stored, 1]);
  });

  test("stores its settings, and an agent that was waiting for it registers with them", async () => {
    await using agent = await (await bare({ flags: [] })).start();
    await agent.untilProblem("credential-missing");
    const settings = ["--node-labels=site=quay", "--metered", "--register-with-taints=a=b:NoSchedule"];
    expect((await agent.run([...cluster.joinArgs(), ...settings])).stdout).toContain("The agent is running");
    await agent.untilReady();
    const { metadata, spec } = await cluster.api.get(nodePath(agent.name));
    expect([metadata.labels.site, spec.taints[0].key]).toEqual(["quay", "a"]);
    expect((await agent.status()).heartbeat.intervalMs).toBe(20_000);

    const again = await agent.run([
      ...cluster.joinArgs(),
      "--node-labels=row=2",
      "--register-with-taints=c:NoSchedule",
      "--eviction-soft=memory.available<1Gi",
    ]);
    expect(again.stdout).toContain("--eviction-soft has no effect");
    expect(again.stdout).toContain(`kubectl taint node ${agent.name} --overwrite c:NoSchedule`);
    expect((await cluster.api.get(nodePath(agent.name))).metadata.labels).toMatchObject({ site: "quay", row: "2" });
  });

  test("takes the DNS Service's address where kubeadm has published none, and forgets it for another cluster", async () => {
    await using other = await Cluster.start();
    const spec = { clusterIP: "10.96.0.53", ports: [{ port: 53 }] };
    const services = "/api/v1/namespaces/kube-system/services";
    await other.api.create(services, { metadata: { name: "coredns", labels: { "k8s-app": "kube-dns" } }, spec });
    const device = await bare();
    const stored = () => Bun.file(join(device.rootDir, "cluster.json"));
    expect((await device.run(other.joinArgs())).stdout).toContain("join again with --cluster-domain");
    expect(await stored().json()).toEqual({ version: 1, clusterDNS: ["10.96.0.53"] });
    await other.api.create(services, { metadata: { name: "kube-dns" }, spec: { ...spec, clusterIP: "10.96.0.54" } });
    await device.run(other.joinArgs());
    expect((await stored().json()).clusterDNS).toEqual(["10.96.0.54"]);
    expect([(await device.run(cluster.joinArgs())).exitCode, await stored().exists()]).toEqual([0, false]);
  });

  test("keeps the original of a file with a comment in Latin-1", async () => {
    const device = await bare({ flags: [] });
    const file = join(device.rootDir, "own.yaml");
    await Bun.write(file, Buffer.from("maxPods: 5 # Küche\n", "latin1"));
    expect((await device.run([...cluster.joinArgs(), `--config=${file}`, "--max-pods=7"])).exitCode).toBe(0);
    expect(await readFile(file, "utf8")).toStartWith("maxPods: 7 # K");
    expect(await readFile(`${file}.original`, "latin1")).toBe("maxPods: 5 # Küche\n");
  });

  test("refuses the name of a node that is alive, with a line that joins under another", async () => {
    await using alive = await Agent.start(cluster, { flags: [...FAST, "--node-labels=site=first"] });
    await alive.untilReady();
    const twin = await bare({ name: alive.name });
    const { exitCode, stderr } = await twin.run([...cluster.joinArgs(), "--node-labels=site=second"]);
    expect([exitCode, stderr.includes(secret)]).toEqual([1, false]);
    expect((await cluster.api.get(nodePath(alive.name))).metadata.labels.site).toBe("first");
    expect((await storedText(twin)).trim()).toBe("");
    const line = /sudo limpet (join .*)/.exec(stderr)[1];
    const pasted = await must(["sh", "-c", `${await binary()} ${line}`], { stdin: `${cluster.bootstrapToken}\n` });
    expect(pasted).toContain(`joined as ${alive.name}-`);
  });

  test("lets a re-imaged device take the name of its Node, which is still Ready", async () => {
    await using before = await Agent.start(cluster, { flags: FAST });
    await before.untilReady();
    await before.stop("SIGKILL");
    expect((await (await bare({ name: before.name })).run(cluster.joinArgs())).exitCode).toBe(0);
  });

  test("leaves a kubelet's file alone if a key stands twice in it", async () => {
    const device = await bare({ flags: [] });
    const text = "kind: KubeletConfiguration\nmaxPods: 5\nmaxPods: 6\n";
    const file = await replaceFile(join(device.rootDir, "kubelet.yaml"), text);
    const { exitCode, stderr } = await device.run([...cluster.joinArgs(), `--config=${file}`, "--max-pods=7"]);
    expect([exitCode, stderr, await Bun.file(file).text()]).toEqual([2, expect.stringContaining("twice"), text]);
  });

  test("reads the token from a file or from standard input", async () => {
    const [fromFile, fromStdin] = [await bare(), await bare()];
    const file = await replaceFile(join(fromFile.rootDir, "token"), `${cluster.bootstrapToken}\r\n`);
    expect((await fromFile.run(cluster.joinArgs().toSpliced(2, 2, "--token-file", file))).exitCode).toBe(0);
    expect((await fromStdin.run(cluster.joinArgs("-"), { stdin: `${cluster.bootstrapToken}\n` })).exitCode).toBe(0);
  });

  test("sends the token nowhere when the CA's hash, the signature or the server's certificate is wrong", async () => {
    const impostorCa = await Authority.create();
    const serving = await impostorCa.issue("CN=kube-apiserver", { hosts: ["127.0.0.1"] });
    await using honest = await Relay.start(cluster, { terminate: "http2" });
    await using impostor = await Relay.start({ local: cluster.local, ca: cluster.ca, serving }, { terminate: "http2" });
    const device = await bare();
    const via = (relay, args) => device.run(args.with(1, `127.0.0.1:${relay.port}`));
    const mistyped = cluster.bootstrapToken.replace(/.$/, "z");
    const outcomes = [
      [await via(honest, cluster.joinArgs().with(5, impostorCa.pin)), `has the hash ${cluster.ca.pin}`],
      [await via(honest, cluster.joinArgs(mistyped)), "signature of cluster-info does not match"],
      [await via(impostor, cluster.joinArgs()), "not signed by the trusted CA"],
    ];
    for (const [{ exitCode, stderr }, message] of outcomes)
      expect([exitCode, stderr]).toEqual([1, expect.stringContaining(message)]);
    const seen = [...honest.balancer.requests, ...impostor.balancer.requests];
    expect(seen).toHaveLength(3);
    expect(JSON.stringify([seen, outcomes])).not.toContain(secret.slice(0, -1));
    expect(await readdir(device.rootDir)).toEqual([]);
  });

  test("refuses a malformed token, a token without its flag and a missing hash, and repeats no token", async () => {
    const device = await bare();
    for (const args of [
      cluster.joinArgs(`${cluster.bootstrapToken}X`),
      cluster.joinArgs().toSpliced(2, 1),
      cluster.joinArgs().with(2, "--token-file"),
      cluster.joinArgs().slice(0, 4),
    ]) {
      const { exitCode, stderr } = await device.run(args);
      expect([exitCode, stderr.includes(secret)]).toEqual([2, false]);
    }
  });

  test("shows how to approve a pending request, and resumes the same one after being killed", async () => {
    const device = await bare();
    const command = [
      await binary(),
      ...cluster.joinArgs(await createBootstrapToken(cluster.api, { autoApprove: false })),
      ...device.flags,
    ];
    const approval = (child) =>
      until("the approve command", () => /kubectl (certificate approve \S+)/.exec(child.stdout)?.[1]);
    const killed = new Child(command);
    const shown = await approval(killed);
    await killed.stop();
    const resumed = new Child(command);
    expect(await approval(resumed)).toBe(shown);
    await cluster.kubectl(shown.split(" "));
    expect([await resumed.exited, (await requestsOf(device)).length]).toEqual([0, 1]);
  });
});

describe.concurrent("--bootstrap-kubeconfig", () => {
  test("gets the first certificate from inside the agent, and is not needed after that", async () => {
    await using agent = await withBootstrap({ token: cluster.bootstrapToken });
    await agent.untilReady();
    await agent.until("the kubeconfig", () => Bun.file(agent.kubeconfigFile).text());
    await agent.until("one connection", async () => (await agent.status()).connection.openSockets === 1);
    await agent.stop();
    await agent.start();
    await agent.untilReady();
    expect([(await requestsOf(agent)).length, (await agent.status()).problems]).toEqual([1, []]);
  });

  test("goes on after a restart, a deleted request and a denied one, with one request at a time", async () => {
    await using agent = await withBootstrap({ token: await createBootstrapToken(cluster.api, { autoApprove: false }) });
    const pending = (otherThan) =>
      agent.until("a pending request", async () => {
        const name = (await agent.untilProblem("csr-pending")).remedy.split(" ").at(-1);
        return name !== otherThan && name;
      });
    const first = await pending();
    await agent.stop("SIGKILL");
    await agent.start([`--bootstrap-kubeconfig=${join(agent.rootDir, "bootstrap.conf")}`]);
    expect(await pending()).toBe(first);
    await cluster.api.delete(`${CSRS}/${first}`);
    const second = await pending(first);
    await cluster.kubectl(["certificate", "deny", second]);
    expect((await agent.untilProblem("csr-denied")).message).toContain(`${second} was denied`);
    await cluster.kubectl(["certificate", "approve", await pending(second)]);
    await agent.untilReady();
    expect(await requestsOf(agent)).toHaveLength(2);
  });

  test("with an exec plugin is the way back in after expiry", async () => {
    const name = uniqueName();
    const plugin = await Plugin.create(printing({ token: cluster.bootstrapToken }));
    await using agent = await withBootstrap(plugin.user(), { name, kubeconfig: await expiredFor(name) });
    await agent.untilReady();
    await untilRenewals(agent, 2);
    expect([(await agent.status()).credential.source, await plugin.runs()]).toEqual(["store", 1]);
  });

  test("replaces a kubeconfig that is left from another cluster, and keeps a copy", async () => {
    const name = uniqueName();
    const former = await Authority.create();
    const user = certificateUser(await former.issueNode(name, { notAfter: inSeconds(-60) }));
    const kubeconfig = cluster.kubeconfig(user, { "certificate-authority-data": btoa(former.cert) });
    await using agent = await withBootstrap({ token: cluster.bootstrapToken }, { name, kubeconfig });
    await agent.untilReady();
    expect(await Bun.file(`${agent.kubeconfigFile}.previous`).text()).toBe(kubeconfig);
  });

  test("takes over from a certificate that expires, or is rejected, while the agent runs", async () => {
    const [name, other] = [uniqueName(), uniqueName()];
    const user = { token: cluster.bootstrapToken };
    const kubeconfig = await cluster.nodeKubeconfig(name, { notAfter: inSeconds(12) });
    await using expiring = await withBootstrap(user, {
      name,
      kubeconfig,
      flags: [...FAST, "--rotate-certificates=false"],
    });
    const foreign = cluster.kubeconfig(certificateUser(await (await Authority.create()).issueNode(other)));
    await using rejected = await withBootstrap(user, { name: other, kubeconfig: foreign });
    for (const agent of [expiring, rejected]) {
      await untilRotations(agent, 1);
      await agent.untilReady();
      expect((await agent.status()).credential.source).toBe("store");
    }
  });
});

describe.concurrent("getting back in", () => {
  test("with nothing to fall back on it says what is needed, and notices the join", async () => {
    const name = uniqueName();
    await using agent = await (await bare({ name, kubeconfig: await expiredFor(name) })).start();
    expect((await agent.untilProblem("credential-expired")).remedy).toContain("limpet join");
    expect((await agent.get("/healthz")).text).toBe("ok");
    expect((await agent.run(cluster.joinArgs())).exitCode).toBe(0);
    await agent.untilReady();
    await agent.until("no problem", async () => (await agent.status()).problems.length === 0);
  });

  test("a store that is lost or damaged, while running or while off, is mended", async () => {
    await using agent = await bare();
    await agent.run(cluster.joinArgs());
    await agent.start();
    await agent.untilReady();
    const mended = () =>
      agent.until("a sound store", async () => {
        const { credential, problems, ready } = await agent.status();
        const whole = (await Bun.file(currentOf(agent)).text()).includes("END PRIVATE KEY");
        return ready && whole && credential.source === "store" && problems.length === 0;
      });
    await rm(join(agent.rootDir, "pki"), { recursive: true });
    await mended();
    await untilRenewals(agent, 1);
    await agent.stop();
    await Bun.write(currentOf(agent), (await Bun.file(currentOf(agent)).text()).slice(0, 300));
    await agent.start();
    await mended();
    expect(agent.log).toContain("problem=credential-invalid");
    expect(await requestsOf(agent)).toHaveLength(3);
  });
});

describe.concurrent.skipIf(lacksRoot("wrong clocks"))("a wrong clock", () => {
  test("that steps either way while running leaves the renewals in order, by the cluster's time", async () => {
    const clock = await WrongClock.at("+0");
    await using agent = await Agent.start(cluster, { flags: FAST, env: clock.env });
    await agent.untilReady();
    for (const offset of ["+3y", "-2h"]) {
      await clock.set(offset);
      const side = offset === "+3y" ? "ahead of" : "behind";
      await agent.until(`a clock that is ${side}`, async () =>
        (await agent.untilProblem("clock-wrong")).message.includes(side),
      );
      await untilRenewals(agent, 3);
    }
    const renewals = (await cluster.audit(agent.name)).filter(
      (e) => e.objectRef?.resource === "leases" && e.requestObject,
    );
    for (const { requestObject, requestReceivedTimestamp } of renewals) {
      expect(Math.abs(Date.parse(requestObject.spec.renewTime) - Date.parse(requestReceivedTimestamp))).toBeLessThan(
        30_000,
      );
    }
    expect(await agent.status()).toMatchObject({
      ready: true,
      heartbeat: { failures: 0 },
      credential: { rotations: 0 },
    });
  });
});
