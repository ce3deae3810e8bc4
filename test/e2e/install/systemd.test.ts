import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { compile, REPOSITORY } from "../../../build/compile.ts";
import { binary, limpet } from "../../support/agent.ts";
import { CSRS, LEASES } from "../../support/api.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Cluster } from "../../support/cluster.ts";
import { BUSYBOX } from "../../support/images.ts";
import { certificateUser } from "../../support/kubeconfig.ts";
import { Network } from "../../support/network.ts";
import { container, ROOMY, Site } from "../../support/pods.ts";
import { must } from "../../support/process.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { lacksRoot } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const INSTALLED = "/usr/local/bin/limpet";
const PREVIOUS = "/usr/local/lib/limpet/previous";
const CONFIG = "/etc/limpet/config.yaml";
const TRIAL_FILES = "-name 'limpet-trial*' -o -name 'limpet-rollback*' -o -name '*.previous'";
const NEXT_VERSION = "99.0.0";

test("install and uninstall refuse a mistyped flag, and explain themselves", async () => {
  expect(await limpet(["uninstall", "--prge"])).toMatchObject({
    exitCode: 2,
    stderr: expect.stringContaining("--purge"),
  });
  expect(await limpet(["install", "--timeout=soon"])).toMatchObject({
    exitCode: 2,
    stderr: expect.stringContaining("--timeout"),
  });
  expect(await limpet(["install", "--help"])).toMatchObject({
    exitCode: 0,
    stdout: expect.stringContaining("--no-start"),
  });
});

// Each test has a device of its own and mostly waits, so they run side by side.
describe.skipIf(lacksRoot("limpet under systemd")).concurrent("under systemd", () => {
  let network, cluster, next;

  beforeAll(async () => {
    network = await Network.create();
    cluster = await Cluster.start({ network });
    await binary();
    next = await compile({ outfile: join(tempDir("next"), "limpet"), version: NEXT_VERSION });
  }, 600_000);

  afterAll(async () => {
    await cluster?.stop();
    await network?.stop();
  });

  async function device(options = {}) {
    const box = await SystemdBox.start({ network, ...options });
    await box.copy(await binary(), "/root/limpet");
    return box;
  }

  async function succeeds(box, ...command) {
    const result = await box.run(command, { timeoutMs: 200_000 });
    if (result.exitCode !== 0)
      throw new Error(`${command}: ${result.stdout}${result.stderr}${await box.journal("limpet")}`);
    return result.stdout;
  }

  async function untilReady(box) {
    await succeeds(box, INSTALLED, "wait", "--ready", "--timeout=90s");
    return cluster.api.untilReady(box.name);
  }

  async function readyDevice(options, settings) {
    const box = await device(options);
    if (options?.runtime)
      await box.write(CONFIG, JSON.stringify({ containerRuntimeEndpoint: box.containerd.endpoint, ...settings }));
    if (options?.config) await box.write(CONFIG, options.config);
    await succeeds(box, "/root/limpet", ...cluster.joinArgs());
    await succeeds(box, "/root/limpet", "install");
    await untilReady(box);
    return box;
  }

  const mainPid = (box) => box.show("limpet", "MainPID");
  const runs = async (box, path) =>
    (await box.run(["cmp", "-s", `/proc/${await mainPid(box)}/exe`, path])).exitCode === 0;
  const exists = async (box, path) => (await box.run(["test", "-e", path])).exitCode === 0;

  /** Offers the next version, and arranges that it alone cannot reach the cluster, or does not run at all. */
  async function offerBadUpgrade(box, { crashes = false } = {}) {
    await box.copy(next, "/root/next");
    await box.write("/etc/nowhere", cluster.kubeconfig({ token: "x" }, { server: "https://127.0.0.1:1" }));
    const fault = crashes ? "{ echo crashed; exit 1; }" : "exec limpet --kubeconfig=/etc/nowhere";
    await box.write("/etc/launch", `limpet --version | grep -qF ${NEXT_VERSION} && ${fault}; exec limpet`);
    await box.write(
      "/etc/systemd/system/limpet.service.d/bad.conf",
      "[Service]\nExecStart=\nExecStart=/bin/sh /etc/launch\n",
    );
  }

  const untilTrialEnds = (box) =>
    until("the trial to end", async () => (await box.sh(`find /etc ${TRIAL_FILES}`)) === "", {
      intervalMs: 1000,
      explain: () => box.journal("limpet*"),
    });

  test("the unit is valid, and scores 2.5 or less for exposure", async () => {
    await using box = await device();
    await succeeds(box, "/root/limpet", "install", "--no-start");
    expect(await box.sh("systemd-analyze verify --recursive-errors=no limpet.service 2>&1")).toBe("");
    const unit = join(REPOSITORY, "build/limpet.service");
    const report = await must(["systemd-analyze", "security", "--offline=true", unit]);
    expect(Number(report.match(/exposure level for limpet.service: ([\d.]+)/)[1])).toBeLessThanOrEqual(2.5);
    expect(await box.show("limpet", "ActiveState")).toBe("inactive");
  });

  test("install says how to mend a state folder outside the sandbox, and names a flag that has no effect", async () => {
    await using box = await device();
    const { stdout, stderr } = await box.run(["/root/limpet", "install", "--root-dir=/data", "--pod-cidr=10.1.0.0/24"]);
    expect(stdout).toContain("--pod-cidr has no effect");
    expect(await box.sh(/run: sudo (limpet install .*)/.exec(stderr)[1])).toContain("It is running");
  });

  test("install, then join: Ready without privileges, untouched by a second install, and back after a reboot", async () => {
    await using box = await device();
    expect(await succeeds(box, "sh", "-c", "umask 077; /root/limpet install")).toContain("limpet join");
    await succeeds(box, "limpet", ...cluster.joinArgs());
    expect(await succeeds(box, "limpet", "wait", "--ready")).not.toContain("limpet join");
    await untilReady(box);

    const pid = await mainPid(box);
    const status = await box.sh(`cat /proc/${pid}/status`);
    expect(status).toMatch(/^Uid:\t[1-9]/m);
    expect(status).toMatch(/^CapBnd:\t0+$/m);
    await until("a status line", async () => /Ready/.test(await box.show("limpet", "StatusText")));
    expect(await succeeds(box, "limpet", "--once")).not.toContain("fail");

    expect(await succeeds(box, "/root/limpet", "install")).toContain("already installed");
    expect([await mainPid(box), await exists(box, PREVIOUS)]).toEqual([pid, false]);

    await box.reboot();
    await untilReady(box);
  });

  test("the unprivileged agent rotates a certificate that root stored before the install", async () => {
    await using box = await device();
    await succeeds(box, "/root/limpet", ...cluster.joinArgs());
    const current = "/var/lib/limpet/pki/kubelet-client-current.pem";
    const due = await cluster.ca.issueNode(box.name, {
      notBefore: new Date(Date.now() - 864e5),
      notAfter: new Date(Date.now() + 36e5),
    });
    await writeFile(box.path(await box.sh(`realpath ${current}`)), due.cert + due.key);
    await succeeds(box, "/root/limpet", "install");
    await untilReady(box);
    const explain = () => box.journal("limpet");
    await until("a new certificate", async () => !(await box.sh(`cat ${current}`)).includes(due.cert.trim()), {
      explain,
    });
    expect((await cluster.api.list(CSRS)).map((csr) => csr.spec.username)).toContain(`system:node:${box.name}`);
  });

  test("it starts with no API server, logs at levels, and ignores Bun's variables", async () => {
    await using box = await device();
    const user = certificateUser(await cluster.ca.issueNode(box.name));
    await box.write("/var/lib/limpet/kubeconfig", cluster.kubeconfig(user, { server: "https://127.0.0.1:1" }));
    await box.systemctl("set-environment", "BUN_BE_BUN=1");
    await succeeds(box, "/root/limpet", "install");
    expect(await box.show("limpet", "ActiveState")).toBe("active");
    await until("the cause in the status line", async () => /refused/.test(await box.show("limpet", "StatusText")));
    const warnings = await until("a warning in the journal", () => box.journal("limpet", "--priority=warning"));
    expect(warnings).toContain("refused");
    expect(warnings).not.toMatch(/^<\d>/m);
  });

  test("the watchdog replaces a frozen agent, and leaves a working one alone", async () => {
    await using frozen = await readyDevice();
    await using working = await readyDevice();
    await frozen.systemctl("restart", "limpet");
    const [frozenPid, workingPid] = [await mainPid(frozen), await mainPid(working)];
    await frozen.sh(`kill -STOP ${frozenPid}`);
    await until("a new process", async () => !["0", frozenPid].includes(await mainPid(frozen)), { intervalMs: 1000 });
    expect(await frozen.journal("limpet")).toContain("Watchdog timeout");
    await untilReady(frozen);
    expect(await mainPid(working)).toBe(workingPid);
  }, 240_000);

  const problems = async (box) =>
    (await (await fetch(`http://127.0.0.1:${await box.expose(10248)}/status`)).json()).problems;

  test("bad settings stop an install before it changes anything, and a service that was never Ready retries slowly", async () => {
    await using box = await device();
    await succeeds(box, "/root/limpet", "install");
    await box.copy(next, "/root/next");
    await box.write(CONFIG, "metred: true\n");
    expect(await box.run(["/root/next", "install"])).toMatchObject({
      exitCode: 2,
      stderr: expect.stringContaining("metered"),
    });
    expect(await runs(box, "/root/limpet")).toBe(true);

    await box.run(["systemctl", "restart", "limpet"]);
    const refusals = async () =>
      (await box.journal("limpet", "--output=short-monotonic")).match(/(?<=^\[ *)[\d.]+(?=\].*metred)/gm) ?? [];
    await until("two attempts", async () => (await refusals()).length >= 2, { intervalMs: 1000 });
    await box.write(CONFIG, "metered: true\n");
    const [first, second] = await refusals();
    expect(second - first).toBeGreaterThan(5);
    await succeeds(box, "limpet", "wait", "--timeout=60s");
  }, 240_000);

  test("with an unusable config the service runs on its last good one, says so, and takes a corrected one", async () => {
    await using box = await readyDevice({ config: "nodeLeaseDurationSeconds: 44\n" });
    const leaseSeconds = async () => (await cluster.api.get(`${LEASES}/${box.name}`)).spec.leaseDurationSeconds;
    await until("the config to be stored", () => exists(box, "/var/lib/limpet/last-good-config.yaml"));
    for (const [text, cause] of [
      ["", "it is empty"],
      ["nodeLeaseDurationSeconds: 4", "cut short"],
      ["healthzBindAddress: 192.0.2.1\n", "cannot listen"],
      ["rootDir: /usr/limpet\n", "cannot write"],
      ["meterd: true\n", "meterd: unknown key"],
    ]) {
      await box.write(CONFIG, text);
      await box.systemctl("restart", "limpet");
      expect(await problems(box)).toMatchObject([{ code: "config-invalid", message: expect.stringContaining(cause) }]);
    }
    await box.reboot();
    await until("Ready", async () => /is Ready; config-invalid: .*meterd/.test(await box.show("limpet", "StatusText")));
    expect(await leaseSeconds()).toBe(44);
    const events = `/api/v1/events?fieldSelector=involvedObject.name=${box.name},reason=InvalidConfig`;
    await until("an Event", async () => (await cluster.api.list(events)).some(({ message }) => /meterd/.test(message)));
    expect((await box.run(["limpet"])).exitCode).toBe(2);

    await box.write(CONFIG, "nodeLeaseDurationSeconds: 48\n");
    await until("the corrected config to be used", async () => (await leaseSeconds()) === 48);
    expect(await problems(box)).toEqual([]);
  }, 240_000);

  const OLD_CONFIG = "# Mine.\nmetered: true\nevictionHard:\n  memory.available: 1Mi\n";
  const NEW_CONFIG = `${OLD_CONFIG}  allocatableMemory.available: 1Mi\noomScoreAdj: -900\n`;

  test.each(["its trial ends", "the power is cut"])(
    "the previous version and its config return when %s",
    async (how) => {
      await using box = await readyDevice({ config: OLD_CONFIG });
      await offerBadUpgrade(box, { crashes: true });
      await box.write(CONFIG, NEW_CONFIG);
      const cut = how === "the power is cut";
      const install = await box.spawn(["/root/next", "install", `--timeout=${cut ? "10m" : "15s"}`]);
      await until("the trial", () => install.stdout.includes("Waiting"), { explain: () => install.output });
      if (cut) await box.reboot();
      else expect([await install.exited, install.stderr]).toEqual([1, expect.stringContaining("Ready again")]);
      await untilReady(box);
      expect(await runs(box, "/root/limpet")).toBe(true);
      expect(await box.must(["cat", CONFIG, `${CONFIG}.undone`])).toBe(OLD_CONFIG + NEW_CONFIG);
      expect((await problems(box)).map(({ code }) => code)).toEqual(cut ? ["change-undone"] : []);
    },
    240_000,
  );

  test("an upgrade between two runs of the agent is on trial too", async () => {
    await using box = await readyDevice();
    await box.copy(next, "/root/next");
    await box.systemctl("kill", "--kill-who=main", "limpet");
    await until("the agent to stop", async () => (await mainPid(box)) === "0");
    expect(await succeeds(box, "/root/next", "install")).toContain("The node is Ready.");
  }, 240_000);

  test("an upgrade of a stopped service is undone", async () => {
    await using box = await readyDevice();
    await offerBadUpgrade(box, { crashes: true });
    await box.systemctl("stop", "limpet");
    expect(await box.run(["/root/next", "install", "--timeout=1s"])).toMatchObject({
      exitCode: 1,
      stderr: expect.stringContaining("The node is Ready again. The change was undone."),
    });
    expect(await runs(box, "/root/limpet")).toBe(true);
  }, 240_000);

  test.each([
    ["crashes", true],
    ["cannot reach the cluster", false],
  ])(
    "an upgrade with --no-start that %s is undone after the next boot",
    async (_, crashes) => {
      await using box = await readyDevice({ config: OLD_CONFIG });
      await offerBadUpgrade(box, { crashes });
      await succeeds(box, "/root/next", "install", "--no-start", "--timeout=1s", "--max-pods=20");
      // With these the agent would go back to its last good flags, which hides a binary that cannot reach the cluster.
      await box.sh("rm /var/lib/limpet/last-good-config.yaml.json");
      // That starts the judge, which must not take the run that is Ready for one of the new version.
      await box.systemctl("start", "limpet");
      await until("the judge", async () => (await box.show("limpet-trial", "ActiveState")) === "active");
      await box.reboot();
      await untilTrialEnds(box);
      await until("the previous version", () => runs(box, "/root/limpet"));
      await untilReady(box);
      expect(await box.must(["cat", CONFIG])).toBe(OLD_CONFIG);

      const why = crashes ? "99.0.0, the service does not stay up" : "99.0.0, the node is not Ready";
      await until("the reason in an Event", async () =>
        (await cluster.api.events(box.name)).some(
          ({ reason, message }) => reason === "ChangeUndone" && message.includes(why),
        ),
      );
      expect(await problems(box)).toMatchObject([{ code: "change-undone", message: expect.stringContaining(why) }]);
      expect(await box.sh("limpet events")).toContain(why);
      await succeeds(box, "limpet", "install");
      await until("the problem to end", async () => (await problems(box)).length === 0);
    },
    300_000,
  );

  test("a second change during a trial keeps the way back to what was last Ready", async () => {
    await using box = await readyDevice({ config: OLD_CONFIG });
    await offerBadUpgrade(box, { crashes: true });
    await succeeds(box, "limpet", "install", "--no-start", "--max-pods=20");
    await succeeds(box, "/root/next", "install", "--no-start");
    await box.run(["systemctl", "restart", "limpet"]);
    expect((await box.run(["/root/next", "install", "--timeout=1s", "--max-pods=30"])).stderr).toContain("Ready again");
    expect([await runs(box, "/root/limpet"), await box.must(["cat", CONFIG])]).toEqual([true, OLD_CONFIG]);
    expect(await box.sh(`find /etc ${TRIAL_FILES}`)).toBe("");
  }, 240_000);

  test("an upgrade during an outage stays on trial, through a reboot, until the node is Ready with it", async () => {
    await using box = await readyDevice();
    await box.copy(next, "/root/next");
    await box.sh("systemctl stop limpet; ip link set eth0 down");
    expect(await succeeds(box, "/root/next", "install")).toContain("is on trial until");
    expect([await runs(box, "/root/next"), await box.show("limpet-trial", "ActiveState")]).toEqual([true, "active"]);
    await box.reboot();
    await untilTrialEnds(box);
    await untilReady(box);
    expect(await runs(box, "/root/next")).toBe(true);
  }, 240_000);

  test("a mistyped flag in a drop-in gives way to the last good flags", async () => {
    await using box = await readyDevice();
    await until("the config to be stored", () => exists(box, "/var/lib/limpet/last-good-config.yaml"));
    const dropIn = `[Service]\nExecStart=\nExecStart=${INSTALLED} --meterd\n`;
    await box.write("/etc/systemd/system/limpet.service.d/own.conf", dropIn);
    await box.sh("systemctl daemon-reload; systemctl restart limpet");
    await untilReady(box);
    expect(await problems(box)).toMatchObject([{ code: "config-invalid", message: expect.stringContaining("meterd") }]);
    expect((await box.run(["limpet", "--once"])).exitCode).toBe(2);
  });

  test("an upgrade whose config cannot be used fails its trial, though the agent is Ready on the last good one", async () => {
    await using box = await readyDevice({ config: OLD_CONFIG });
    await box.copy(next, "/root/next");
    await box.write(CONFIG, "rootDir: /usr/limpet\n");
    expect((await box.run(["/root/next", "install", "--timeout=15s"])).exitCode).toBe(1);
    expect([await runs(box, "/root/limpet"), await box.must(["cat", CONFIG])]).toEqual([true, OLD_CONFIG]);
    expect(await problems(box)).toEqual([]);
  }, 240_000);

  test.each([
    ["install", ["install", "--timeout=15s", "--hostname-override=typo"], false],
    ["install after an edit", ["install", "--timeout=15s"], true],
  ])(
    "a mistyped setting is undone by %s",
    async (_, command, isEdited) => {
      await using box = await readyDevice({ config: OLD_CONFIG });
      if (isEdited) await box.write(CONFIG, `${OLD_CONFIG}hostnameOverride: typo\n`);
      expect(await box.run(["limpet", ...command])).toMatchObject({
        exitCode: 1,
        stderr: expect.stringContaining("was undone"),
      });
      expect([await box.must(["cat", CONFIG]), await problems(box), await exists(box, PREVIOUS)]).toEqual([
        OLD_CONFIG,
        [],
        false,
      ]);
    },
    240_000,
  );

  test("a setting that cuts the node off after a plain restart gives way to the last good config, and pods run on", async () => {
    await using box = await readyDevice({ runtime: true });
    const site = await Site.create(cluster, box);
    const pod = await site.run("kept");
    const [good, tasks] = [await box.must(["cat", CONFIG]), await box.containerd.tasks()];
    await box.write(CONFIG, JSON.stringify({ ...JSON.parse(good), hostnameOverride: "typo" }));
    await box.systemctl("restart", "limpet");
    const line = new RegExp(`Node ${box.name} is Ready; config-invalid: the node did not return`);
    await until("the node to return", async () => line.test(await box.show("limpet", "StatusText")), {
      timeoutMs: 180_000,
      intervalMs: 1000,
      explain: () => box.journal("limpet"),
    });
    expect(await box.must(["cat", "/var/lib/limpet/last-good-config.yaml"])).toBe(good);
    expect(await site.exec(pod, "echo up")).toContain("up");
    expect([
      await box.containerd.tasks(),
      (await problems(box)).filter(({ severity }) => severity === "error").length,
    ]).toEqual([tasks, 1]);
  }, 300_000);

  test("a config file that is gone gives way to the last good one, until a bare install accepts that", async () => {
    await using box = await readyDevice({ config: "metered: true\n" });
    await until("the config to be stored", () => exists(box, "/var/lib/limpet/last-good-config.yaml"));
    await box.sh(`rm ${CONFIG}; systemctl restart limpet`);
    await untilReady(box);
    expect((await box.run(["limpet", "status"])).stdout).toContain("or missing");
    await succeeds(box, "limpet", "install");
    await untilReady(box);
    expect((await box.run(["limpet", "status"])).stdout).not.toContain("config-invalid");
  });

  test("an emptied kubeconfig gives way to the last good one, until it is written again", async () => {
    await using box = await readyDevice();
    const kubeconfig = "/var/lib/limpet/kubeconfig";
    await until("the kubeconfig to be stored", () => exists(box, "/var/lib/limpet/last-good-kubeconfig"));
    await box.sh(`cp ${kubeconfig} /root/kept; : >${kubeconfig}; systemctl restart limpet`);
    const line = () => box.show("limpet", "StatusText");
    await until("the node to return", async () =>
      /is Ready; config-invalid: .*kubeconfig: it is empty/.test(await line()),
    );
    await box.sh(`cat /root/kept >${kubeconfig}`);
    await until("the problem to end", async () => /is Ready$/.test(await line()));
  });

  test("a kubeconfig that cuts the node off after a restart gives way to the last good one, until it is corrected", async () => {
    await using box = await readyDevice();
    const kubeconfig = "/var/lib/limpet/kubeconfig";
    await until("the kubeconfig to be stored", () => exists(box, "/var/lib/limpet/last-good-kubeconfig"));
    await box.sh(
      `cp ${kubeconfig} /root/kept; sed 's|server: .*|server: https://127.0.0.1:1|' /root/kept >${kubeconfig}`,
    );
    await box.systemctl("restart", "limpet");
    const line = () => box.show("limpet", "StatusText");
    await until("the node to return", async () => /is Ready; config-invalid: .*changed kubeconfig/.test(await line()));
    await box.sh(`cat /root/kept >${kubeconfig}`);
    await until("the problem to end", async () => /is Ready$/.test(await line()));
  }, 300_000);

  test("a shortened config stops an upgrade, and a bare install accepts it", async () => {
    await using box = await readyDevice({ config: OLD_CONFIG });
    await box.copy(next, "/root/next");
    await box.write(CONFIG, "# Mine.\n");
    expect(await box.run(["/root/next", "install"])).toMatchObject({
      exitCode: 2,
      stderr: expect.stringContaining("empty"),
    });
    expect(await succeeds(box, "limpet", "install")).toContain("The node is Ready");
    expect(await problems(box)).toEqual([]);
  }, 240_000);

  test("a trial that gave the node its runtime is undone though a volume is mounted", async () => {
    await using box = await readyDevice({ runtime: true }, { containerRuntimeEndpoint: undefined, ...ROOMY });
    const runtime = `--container-runtime-endpoint=${box.containerd.endpoint}`;
    await succeeds(box, "limpet", "install", "--no-start", runtime);
    await box.sh("mkdir -p /var/lib/limpet/pods/volume; mount -t tmpfs tmpfs /var/lib/limpet/pods/volume");
    await box.sh("systemctl enable limpet-rollback; systemctl restart limpet-rollback");
    expect(await box.sh(`find /etc ${TRIAL_FILES}; grep -c containerRuntimeEndpoint ${CONFIG} || true`)).toBe("0");
    expect(await box.show("limpet", "DynamicUser")).toBe("no");
  });

  test("settings are on trial with no health port too", async () => {
    await using box = await readyDevice();
    expect(await succeeds(box, "limpet", "install", "--healthz-port=0")).toContain("The node is Ready");
    const { stderr } = await box.run(["limpet", "install", "--timeout=10s", "--hostname-override=typo"]);
    expect(stderr).toContain("was undone");
  }, 240_000);

  test("the node keeps its name when the host name changes", async () => {
    await using box = await readyDevice();
    await box.sh("hostname from-dhcp; systemctl restart limpet");
    await untilReady(box);
    expect(await box.show("limpet", "StatusText")).toStartWith(`Node ${box.name} `);
  });

  test("--once fails on a token file that only root can read, as the service does", async () => {
    await using box = await device();
    const { name, tokens } = cluster.takeTokenNode();
    await box.write("/etc/token", tokens[0]);
    await box.write("/var/lib/limpet/kubeconfig", cluster.kubeconfig({ tokenFile: "/etc/token" }));
    await box.sh("chmod 600 /etc/token");
    await box.run(["/root/limpet", "install", `--hostname-override=${name}`]);
    expect(await box.run(["limpet", "--once"])).toMatchObject({
      exitCode: 2,
      stdout: expect.stringContaining("/etc/token: permission denied"),
    });
    expect((await box.run(["limpet", "--once", "--v=4"])).stdout).toContain("/etc/token: permission denied");
    await box.sh("chmod 644 /etc/token; systemctl restart limpet; limpet wait --ready");
    expect(await succeeds(box, "limpet", "--once")).toContain("All checks passed");
    expect(await box.sh("find /run -name 'limpet-once*'")).toBe("");
  });

  test("a report of a stopped service strikes out its present and its last good secrets", async () => {
    await using box = await readyDevice();
    const state = "/var/lib/limpet";
    await until("the kubeconfig to be stored", () => exists(box, `${state}/last-good-kubeconfig`));
    await box.write("/etc/plugin", '#!/bin/sh\necho "denied $A, $B, $C, old-variable, old-token" >&2; exit 1');
    await box.write("/etc/secrets", "B = 'from a file'\nC=also#in-the-file\n");
    await box.write(
      "/etc/systemd/system/limpet.service.d/own.conf",
      '[Service]\nEnvironment="A=from the $unit"\nEnvironmentFile=/etc/secr*\n',
    );
    await box.sh("chmod 755 /etc/plugin; systemctl daemon-reload; systemctl stop limpet");
    const exec = { apiVersion: "client.authentication.k8s.io/v1", command: "/etc/plugin", interactiveMode: "Never" };
    const lastGood = { version: 1, flags: [], variables: { OLD: "old-variable" }, dropIns: [] };
    const stored = "/var/lib/private/limpet";
    await box.write(`${stored}/kubeconfig`, cluster.kubeconfig({ exec }));
    await box.write(`${stored}/last-good-kubeconfig`, cluster.kubeconfig({ token: "old-token" }));
    await box.write(`${stored}/last-good-config.yaml.json`, JSON.stringify(lastGood));
    const report = await box.sh(`rm -r ${state}/pki; limpet report --file=/root/r.tgz; tar -xzOf /root/r.tgz`);
    expect(report).toContain(`denied ${Array(5).fill("[redacted]").join(", ")}`);
  });

  test("--once has the flags and environment of the service's drop-ins", async () => {
    await using box = await readyDevice();
    await box.write("/etc/flagged", "");
    const dropIn =
      "[Service]\nEnvironment=HTTPS_PROXY=http://127.0.0.1:1\nExecStart=\nExecStart=/usr/local/bin/limpet \\\n  --config=/etc/flagged\n";
    await box.write("/etc/systemd/system/limpet.service.d/own.conf", dropIn);
    await box.systemctl("daemon-reload");
    expect(await box.run(["limpet", "--once"])).toMatchObject({
      exitCode: 1,
      stdout: expect.stringMatching(/\/etc\/flagged.*proxy-failed/s),
    });
  });

  test("--once has the unit's environment, and not that of the running agent", async () => {
    await using box = await readyDevice();
    const dropIn = "[Service]\nEnvironment=HTTPS_PROXY=http://127.0.0.1:1\n";
    await box.write("/etc/systemd/system/limpet.service.d/own.conf", dropIn);
    await box.systemctl("daemon-reload");
    expect((await box.run(["limpet", "--once"])).stdout).toContain("proxy-failed");
  });

  test("--once passes a setting to the service's copy as it is typed", async () => {
    await using box = await readyDevice();
    const folder = '/etc/%n $HOME "a\\b"\nExecStartPre=/bin/false';
    const { stdout } = await box.run(["limpet", "--once", "--output=json", `--config-dir=${folder}`]);
    expect(JSON.parse(stdout).checks[0].problem.message).toContain('/etc/%n $HOME "a\\b"');
  });

  test("--once runs the unit's ExecStartPre, whatever that prints", async () => {
    await using box = await readyDevice();
    const withPre = async (command) => {
      await box.write("/etc/systemd/system/limpet.service.d/own.conf", `[Service]\nExecStartPre=${command}\n`);
      await box.systemctl("daemon-reload");
      return box.run(["limpet", "--once"]);
    };
    expect((await withPre("/usr/bin/seq 9999")).exitCode).toBe(0);
    expect(await withPre("/bin/false")).toMatchObject({ exitCode: 1, stdout: expect.stringContaining("ExecStartPre") });
  });

  test("--once fails on the error of an agent that has no health port", async () => {
    await using box = await readyDevice();
    await succeeds(box, "limpet", "install", "--healthz-port=0");
    await box.sh(`cp ${CONFIG} /etc/good; echo 'meterd: true' >>${CONFIG}; systemctl restart limpet`);
    await until("the fallback", async () => /config-invalid/.test(await box.show("limpet", "StatusText")));
    expect((await box.run(["limpet", "--once", "--config=/etc/good"])).stdout).toMatch(/fail +agent .*meterd/);
  });

  test("--once fails while the agent has an error that its own checks do not meet", async () => {
    await using box = await readyDevice({ config: OLD_CONFIG });
    await box.write(CONFIG, "healthzBindAddress: 192.0.2.1\n");
    await box.systemctl("restart", "limpet");
    expect(await box.run(["limpet", "--once"])).toMatchObject({
      exitCode: 2,
      stdout: expect.stringMatching(/fail +agent .*cannot listen/),
    });
  });

  test("--once fails while the service keeps exiting, though a stopped one passes", async () => {
    await using box = await readyDevice();
    await box.systemctl("stop", "limpet");
    await succeeds(box, "limpet", "--once");
    await box.write("/etc/systemd/system/limpet.service.d/broken.conf", "[Service]\nExecStartPre=/bin/false\n");
    await box.sh("systemctl daemon-reload; systemctl start limpet || true");
    expect(await box.run(["limpet", "--once"])).toMatchObject({
      exitCode: 1,
      stdout: expect.stringContaining("service-failing"),
    });
  });

  test("--purge removes the key behind a linked state folder, and nothing of others", async () => {
    await using box = await device();
    await box.sh("mkdir '/my data'; touch '/my data/precious'; ln -s '/my data' /var/lib/limpet");
    await succeeds(box, "/root/limpet", ...cluster.joinArgs());
    const pod = `/my data/pods/${crypto.randomUUID()}`;
    await box.sh(`mkdir -p /kept '${pod}/volume' '/my data/checkpoint'; mount --bind /kept '/my data/checkpoint'`);
    expect((await box.run(["/root/limpet", "uninstall", "--purge"])).stderr).toContain(
      "/my data/checkpoint is still mounted",
    );
    await box.sh("umount '/my data/checkpoint'");
    expect(await succeeds(box, "/root/limpet", "uninstall", "--purge")).toContain("/my data stays");
    expect(await box.sh("ls -A /var/lib/limpet/")).toBe("precious");
  });

  test("--purge leaves the operator's files and mounts in limpet's folders", async () => {
    await using box = await readyDevice({ config: OLD_CONFIG });
    const files = [
      "/etc/limpet/release.pub",
      ...["data/db", "mounted/db", "pki/ca.key", "pods/notes"].map((name) => `/var/lib/limpet/${name}`),
    ];
    await box.sh(
      "cd /var/lib/limpet; mkdir -p /data data mounted pods; mount --bind /data mounted; touch .node.json.tmp",
    );
    await box.must(["touch", ...files]);
    expect(await succeeds(box, "limpet", "uninstall", "--purge")).toContain("/etc/limpet stays");
    expect(await box.sh("find /etc/limpet /var/lib/limpet/ ! -type d | sort")).toBe(files.join("\n"));
  });

  test("reset stops the service and its pods, a join starts it again, and --purge needs no drain", async () => {
    await using box = await readyDevice({ runtime: true }, ROOMY);
    const site = await Site.create(cluster, box);
    await box.sh("mkdir -p /data/sub; touch /data/sub/precious");
    await site.run("daemon", {
      containers: [container({ volumeMounts: [{ name: "data", mountPath: "/data", subPath: "sub" }] })],
      volumes: [{ name: "data", hostPath: { path: "/data" } }],
    });
    await succeeds(box, "limpet", "report", "--file=/root/report.tgz");
    expect(await box.sh("tar -xzOf /root/report.tgz limpet-report/agent.log")).toContain("limpet started");
    await succeeds(box, "limpet", "reset", "--force");
    expect([await mainPid(box), (await box.containerd.tasks()).size, await box.sh("ls -A /var/lib/limpet/")]).toEqual([
      "0",
      0,
      "",
    ]);

    expect(await box.sh("find /var/lib /sys/fs/cgroup/ -maxdepth 2 -name kubelet -o -name 'kubepods*'")).toBe("");

    expect(await succeeds(box, "limpet", ...cluster.joinArgs())).toContain("The service is running");
    await until("the pod to run again", async () => (await box.containerd.tasks()).size === 2);
    await succeeds(box, "limpet", "uninstall", "--purge");
    expect([(await box.containerd.tasks()).size, await box.sh("find /var/lib -name limpet; ls /data/sub")]).toEqual([
      0,
      "precious",
    ]);
  }, 240_000);

  test("the unprivileged service serves the cluster, takes --only-on-trial settings, and outlives a bad config", async () => {
    await using box = await readyDevice();
    expect(await succeeds(box, "limpet", "install", "--only-on-trial", "--enable-server", "--max-pods=20")).toContain(
      "The node is Ready",
    );
    expect(await box.sh(`stat -c %u /proc/${await mainPid(box)}`)).not.toBe("0");
    const served = () => cluster.kubectl(["get", "--raw", `/api/v1/nodes/${box.name}/proxy/events`]);
    expect(await until("the history to be served", served)).toContain("AgentStopped");
    await box.sh(`echo 'maxPods: [' >>${CONFIG}; systemctl restart limpet`);
    expect(await succeeds(box, "limpet", "status")).toContain("config-invalid");
    await succeeds(box, "limpet", "reset", "--force");
    expect(await box.sh("ls -A /var/lib/limpet/")).toBe("");
  }, 240_000);

  test("the scopes of CRI-O are not ordered before the service that CRI-O orders them after", async () => {
    await using box = await device();
    await succeeds(box, "/root/limpet", "install", "--no-start", "--container-runtime-endpoint=/run/crio/crio.sock");
    const before = await box.sh(
      "systemd-run --quiet --scope --unit=crio-1 -p After=crio.service systemctl show -p Before crio-1.scope",
    );
    expect([before.includes("limpet.service"), before.includes("crio.service")]).toEqual([true, false]);
  });

  test.each(["0.1.0", "0.2.0"])("the units that %s installed are all replaced or removed", async (version) => {
    await using box = await device();
    const plant = () =>
      must(["cp", "-r", join(REPOSITORY, `test/fixtures/device-${version}/etc/systemd`), box.path("/etc")]);
    const units = () => box.sh("cd /etc/systemd/system; find . -path '*limpet*' -type f | sort | xargs -r sha256sum");
    const install = () =>
      succeeds(box, "/root/limpet", "install", "--no-start", "--container-runtime-endpoint=/run/cri.sock");
    await install();
    const fresh = await units();
    await plant();
    expect(await units()).not.toBe(fresh);
    await install();
    expect(await units()).toBe(fresh);
    await plant();
    await succeeds(box, "/root/limpet", "uninstall");
    expect(await units()).toBe("");
  });

  test("an old systemd gets a unit without the system call filter, and one that is too old is refused", async () => {
    await using box = await device();
    const pretend = async (version) => {
      const script = `#!/bin/sh\n[ "$1" = --version ] && echo systemd ${version} || exec /usr/bin/systemctl "$@"\n`;
      await box.write("/usr/local/sbin/systemctl", script);
      await box.must(["chmod", "+x", "/usr/local/sbin/systemctl"]);
      return box.run(["/root/limpet", "install"]);
    };
    expect(await pretend(219)).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("systemd 235 or later") });
    expect(await exists(box, INSTALLED)).toBe(false);
    expect((await pretend(237)).exitCode).toBe(0);
    expect(await box.show("limpet", "SystemCallFilter")).not.toContain("openat");
    expect((await pretend(239)).exitCode).toBe(0);
    expect(await box.show("limpet", "SystemCallFilter")).toContain("openat");
  });

  test("an upgrade keeps the previous binary, which can put itself back", async () => {
    await using box = await readyDevice();
    await box.copy(next, "/root/next");
    expect(await succeeds(box, "/root/next", "install")).toContain("The node is Ready");
    expect((await untilReady(box)).status.nodeInfo.kubeletVersion).toEndWith(`limpet.${NEXT_VERSION}`);
    await box.reboot();
    await untilReady(box);
    expect(await runs(box, "/root/next")).toBe(true);

    await succeeds(box, PREVIOUS, "install");
    expect(await runs(box, "/root/limpet")).toBe(true);
  }, 240_000);

  test.each([
    ["never reaches the cluster is undone, even if the SSH session drops", { signal: "SIGHUP", says: "refused" }],
    ["cannot even start is undone", { crashes: true, says: "crashed" }],
    ["is interrupted by Ctrl-C is undone", { signal: "SIGINT", timeout: "10m", says: "interrupted" }],
  ])(
    "an upgrade that %s",
    async (_, { crashes, signal, timeout = "20s", says }) => {
      await using box = await readyDevice();
      await offerBadUpgrade(box, { crashes });
      const install = await box.spawn(["/root/next", "install", `--timeout=${timeout}`]);
      await until("the trial", () => install.stdout.includes("Waiting"), { explain: () => install.output });
      if (signal) install.signal(signal);
      expect([await install.exited, install.stderr]).toEqual([1, expect.stringContaining(says)]);
      await untilReady(box);
      expect([
        await runs(box, "/root/limpet"),
        await exists(box, "/etc/systemd/system/limpet-rollback.service"),
      ]).toEqual([true, false]);
    },
    240_000,
  );

  test("an upgrade onto a full disk says so, and leaves the running agent alone", async () => {
    await using box = await readyDevice();
    await box.copy(next, "/root/next");
    const room = Bun.file(next).size + 5e6;
    await box.sh(`mount -t tmpfs -o size=${room},mode=755 tmpfs /usr/local/bin; cp /root/limpet ${INSTALLED}`);
    const pid = await mainPid(box);
    expect(await box.run(["/root/next", "install"])).toMatchObject({
      exitCode: 1,
      stderr: expect.stringContaining("the disk is full"),
    });
    expect([await mainPid(box), await box.sh("ls -A /usr/local/bin")]).toEqual([pid, "limpet"]);
    expect(await exists(box, "/etc/systemd/system/limpet-rollback.service")).toBe(false);
  }, 240_000);

  test("a power cut during an upgrade boots into the previous binary; a second install meanwhile is refused", async () => {
    await using box = await readyDevice();
    await offerBadUpgrade(box);
    const install = await box.spawn(["/root/next", "install", "--timeout=10m"]);
    await until("the trial", () => install.stdout.includes("Waiting"), { explain: () => install.output });
    expect(await box.run(["/root/next", "install"])).toMatchObject({
      exitCode: 1,
      stderr: expect.stringContaining("another install"),
    });
    await box.reboot();
    await untilReady(box);
    expect([await runs(box, "/root/limpet"), await exists(box, "/etc/systemd/system/limpet-rollback.service")]).toEqual(
      [true, false],
    );
  }, 240_000);

  test("uninstall keeps the identity; --purge removes it, but never through a mount", async () => {
    await using box = await readyDevice();
    const unprivileged = await box.run([
      "setpriv",
      "--reuid=65534",
      "--regid=65534",
      "--clear-groups",
      INSTALLED,
      "uninstall",
    ]);
    expect(unprivileged).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("sudo limpet uninstall") });
    await succeeds(box, "limpet", "uninstall");
    expect(
      await box.sh("find /etc/systemd /usr/local/bin /usr/local/lib/limpet -name '*limpet*' 2>/dev/null || true"),
    ).toBe("");
    expect(await mainPid(box)).toBe("0");
    await succeeds(box, "/root/limpet", "install");
    await untilReady(box);

    await box.sh(
      "mkdir -p /data /var/lib/limpet/objects; touch /data/precious; mount --bind /data /var/lib/limpet/objects",
    );
    expect(await box.run(["limpet", "uninstall", "--purge"])).toMatchObject({
      exitCode: 1,
      stderr: expect.stringContaining("mounted"),
    });
    await box.sh("umount /var/lib/limpet/objects");
    await succeeds(box, "limpet", "uninstall", "--purge");
    expect([await box.sh("find /var/lib /etc -name '*limpet*'"), await exists(box, "/data/precious")]).toEqual([
      "",
      true,
    ]);
  }, 240_000);

  test.each(["cgroupfs", "systemd"])(
    "with a runtime on %s, a pod keeps its volumes and process through a restart and upgrades, online and offline",
    async (cgroupDriver) => {
      const settings = { cgroupDriver };
      await using box = await readyDevice({ runtime: true, systemdCgroup: cgroupDriver === "systemd" }, settings);
      const { name } = box;
      const pods = "/api/v1/namespaces/default/pods";
      await cluster.api.create("/api/v1/namespaces/default/secrets", {
        metadata: { name },
        stringData: { word: "sesame" },
      });
      const volumeMounts = [
        { name: "secret", mountPath: "/secret" },
        { name: "secret", mountPath: "/word", subPath: "word" },
        { name: "scratch", mountPath: "/scratch" },
      ];
      const command = ["sh", "-c", "echo mine >/scratch/file; echo up; exec sleep 3600"];
      await cluster.api.create(pods, {
        metadata: { name },
        spec: {
          nodeName: name,
          securityContext: { runAsUser: 1000, fsGroup: 2000 },
          containers: [
            { name: "main", image: BUSYBOX, command, volumeMounts, resources: { limits: { memory: "32Mi" } } },
          ],
          volumes: [
            { name: "secret", secret: { secretName: name, defaultMode: 0o440 } },
            { name: "scratch", emptyDir: { medium: "Memory" } },
          ],
        },
      });
      const running = async () =>
        (await cluster.api.get(`${pods}/${name}`)).status.containerStatuses?.find((each) => each.ready);
      const id = (await until("the pod to run", running, { explain: () => box.journal("limpet") })).containerID.split(
        "//",
      )[1];
      const read = () =>
        box.containerd.ctr(
          "tasks",
          "exec",
          `--exec-id=${crypto.randomUUID()}`,
          id,
          "cat",
          "/secret/word",
          "/word",
          "/scratch/file",
        );
      expect(await until("the volumes", read)).toBe("sesamesesamemine\n");
      const tasks = await box.containerd.tasks();
      expect(await cluster.kubectl(["logs", name])).toBe("up\n");
      expect(await cluster.kubectl(["exec", name, "--", "cat", "/word"])).toBe("sesame");
      expect(await cluster.api.text(`/api/v1/nodes/${name}/proxy/metrics/resource`)).toContain(
        "resource_scrape_error 0",
      );
      expect(await box.journal("limpet", "--priority=warning")).not.toMatch(/permi|denied/i);
      expect(await succeeds(box, "limpet", "--once")).toMatch(/^ok +runtime .*^ok +agent /ms);

      await box.systemctl("restart", "limpet");
      await untilReady(box);
      await box.copy(next, "/root/next");
      await succeeds(box, "/root/next", "install");
      expect([await read(), await box.containerd.tasks()]).toEqual(["sesamesesamemine\n", tasks]);

      await box.wire.cut();
      // An agent that has not noticed the cut yet is Ready, and the install would then be undone for losing that.
      await box.systemctl("restart", "limpet");
      await succeeds(box, PREVIOUS, "install");
      expect(await runs(box, "/root/limpet")).toBe(true);
      const adopted = async () =>
        JSON.parse((await box.run(["limpet", "status", "--output=json"])).stdout).pods[0].ready;
      await until("the pod to be adopted", adopted, { explain: () => box.journal("limpet") });
      expect([await read(), await box.containerd.tasks()]).toEqual(["sesamesesamemine\n", tasks]);
      await box.wire.heal();
      await untilReady(box);
      expect(await box.containerd.tasks()).toEqual(tasks);

      await box.write(CONFIG, "");
      expect(await box.run(["limpet", "install"])).toMatchObject({
        exitCode: 1,
        stderr: expect.stringContaining("mounted"),
      });
      await cluster.api.delete(`${pods}/${name}`, { gracePeriodSeconds: 1 });
      await until(
        "the pod's files to go",
        async () => !(await box.sh("find /var/lib/limpet/pods /var/lib/limpet/checkpoint -mindepth 1")),
      );
      expect(await succeeds(box, "limpet", "install")).toContain("unprivileged");
      await untilReady(box);
      expect(await box.sh(`cat /proc/${await mainPid(box)}/status`)).toMatch(/^Uid:\t[1-9]/m);
    },
    240_000,
  );
});
