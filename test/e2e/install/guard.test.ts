import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { binary } from "../../support/agent.ts";
import { Cluster } from "../../support/cluster.ts";
import { Network } from "../../support/network.ts";
import { container, ROOMY, Site } from "../../support/pods.ts";
import { nextBinary } from "../../support/releases.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { lacksRoot } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const INSTALLED = "/usr/local/bin/limpet";
const LAST_GOOD = "/usr/local/lib/limpet/last-good";
const UNIT = "/etc/systemd/system/limpet.service";
const OWN = `${UNIT}.d/own.conf`;
const RESTART = "systemctl daemon-reload; systemctl restart --no-block limpet || true";

describe.skipIf(lacksRoot("limpet under systemd")).concurrent("a change by hand", () => {
  let network, cluster;

  beforeAll(async () => {
    network = await Network.create();
    cluster = await Cluster.start({ network });
    await Promise.all([binary(), nextBinary()]);
  }, 600_000);

  afterAll(async () => {
    await cluster?.stop();
    await network?.stop();
  });

  const waitFor = (box, what, check) =>
    until(what, check, { timeoutMs: 240_000, intervalMs: 2000, explain: () => box.journal("limpet*") });
  const untilGuardEnds = (box) =>
    waitFor(box, "the guard to end", async () => (await box.show("limpet-guard", "ActiveState")) === "inactive");
  const untilStatus = (box, pattern) =>
    waitFor(box, `the status ${pattern}`, async () => {
      const line = await box.show("limpet", "StatusText");
      return (await box.show("limpet", "ActiveState")) === "active" && pattern.test(line) && line;
    });
  const untilUndone = (box) => untilStatus(box, /is Ready; change-undone/);
  const untilKept = async (box) => {
    await waitFor(box, "the change to stay", async () => /which stays/.test(await box.journal("limpet-guard")));
    await untilGuardEnds(box);
  };
  const isSame = async (box, one, other) => (await box.run(["cmp", "-s", one, other])).exitCode === 0;
  const runs = async (box, path) => isSame(box, `/proc/${await box.show("limpet", "MainPID")}/exe`, path);

  async function readyDevice({ runtime = false } = {}) {
    const box = await SystemdBox.start({ network, runtime });
    await box.copy(await binary(), "/root/limpet");
    const settings = runtime ? { containerRuntimeEndpoint: box.containerd.endpoint, ...ROOMY } : { metered: true };
    await box.write("/etc/limpet/config.yaml", JSON.stringify(settings));
    await box.must(["/root/limpet", ...cluster.joinArgs()]);
    await box.sh("/root/limpet install; limpet wait --ready --timeout=90s");
    await waitFor(box, "the config to be stored", () => box.sh("ls /var/lib/limpet/last-good-config.yaml"));
    await untilGuardEnds(box);
    return box;
  }

  test.each([
    ["keeps exiting", "[Service]\nExecStartPre=/bin/false\n", "does not stay up"],
    ["exits once", "[Service]\nRestart=no\nWorkingDirectory=/nowhere\n", "systemd does not start"],
    ["has a condition that is not met", "[Unit]\nConditionPathExists=/nowhere\n", "systemd does not start"],
    ["is skipped", "[Service]\nExecCondition=/bin/false\n", "systemd does not start"],
    ["needs a unit that fails", "[Unit]\nRequires=fails.service\nAfter=fails.service\n", "systemd does not start"],
    ["has no network", "[Service]\nPrivateNetwork=yes\n", "what ran before reaches the cluster"],
  ])("a drop-in under which the service %s is set aside, though the guard is killed", async (_, dropIn, why) => {
    await using box = await readyDevice();
    await box.write("/etc/systemd/system/fails.service", "[Service]\nType=oneshot\nExecStart=/bin/false\n");
    await box.write(OWN, dropIn);
    await box.sh(`${RESTART}; sleep 2; systemctl kill --signal=SIGKILL limpet-guard`);
    expect(await untilUndone(box)).toMatch(new RegExp(`a change to ${OWN}, .*${why}`));
    expect(await box.sh(`cd ${UNIT}.d; ls; cat own.conf.undone`)).toBe(`own.conf.undone\n${dropIn.trim()}`);
    await until("an Event", async () =>
      (await cluster.api.events(box.name)).some(({ reason }) => reason === "ChangeUndone"),
    );
  });

  test.each([
    ["the agent ends", (box) => box.systemctl("kill", "--signal=SIGKILL", "limpet")],
    ["the device restarts", (box) => box.reboot()],
  ])("a unit that systemd cannot load is put right when %s", async (_, end) => {
    await using box = await readyDevice();
    await box.write(OWN, `[Service]\nExecStart=${INSTALLED} --v=2\n`);
    await box.sh(RESTART);
    expect(await box.show("limpet", "LoadState")).toBe("bad-setting");
    await end(box);
    expect(await untilUndone(box)).toContain(OWN);
  });

  test("a unit and a binary that a power cut has emptied are put back, and the pod keeps its process", async () => {
    await using box = await readyDevice({ runtime: true });
    await (await Site.create(cluster, box)).run("kept");
    const [unit, tasks] = [await box.sh(`cat ${UNIT}`), await box.containerd.tasks()];
    await box.sh(`: >${UNIT}; rm ${INSTALLED}; : >${INSTALLED}; systemctl daemon-reload`);
    await box.sh(`kill -KILL ${await box.show("limpet", "MainPID")}`);
    expect(await untilUndone(box)).toContain(`${INSTALLED} and ${UNIT}`);
    expect([await box.sh(`cat ${UNIT}`), await runs(box, "/root/limpet"), await box.containerd.tasks()]).toEqual([
      unit,
      true,
      tasks,
    ]);
  });

  test("no other user gets the host's data, and the rights to run pods return after systemctl revert", async () => {
    await using box = await readyDevice({ runtime: true });
    await box.sh("mkdir -p /data/sub; touch /data/sub/db; chown -R 1234:1234 /data");
    await (await Site.create(cluster, box)).run("kept", {
      containers: [container({ volumeMounts: [{ name: "data", mountPath: "/data", subPath: "sub" }] })],
      volumes: [{ name: "data", hostPath: { path: "/data" } }],
    });
    await box.write(OWN, "[Service]\nUser=nobody\nGroup=nogroup\n");
    await box.sh(`systemctl daemon-reload; limpet --once; systemctl revert limpet; ${RESTART}`);
    expect(await untilUndone(box)).toContain("10-pods.conf is cut short or gone");
    expect(await box.sh("stat -c %u:%g /data/sub/db")).toBe("1234:1234");
  });

  test("a drop-in that hides the runtime is set aside, wherever systemd reads it from", async () => {
    await using box = await readyDevice({ runtime: true });
    const path = "/usr/local/lib/systemd/system/limpet.service.d/own.conf";
    const dropIn = `[Service]\nInaccessiblePaths=${box.containerd.endpoint.replace("unix://", "")}`;
    await box.sh(`echo '${dropIn}' >${path}; ${RESTART}`);
    expect(await untilUndone(box)).toContain(path);
  });

  test("a unit that is cut short is put back though the agent runs, and so is a copy that does not run", async () => {
    await using box = await readyDevice();
    await box.sh(`: >${LAST_GOOD}/limpet; chmod -x ${LAST_GOOD}/limpet; systemctl start limpet-guard`);
    await untilGuardEnds(box);
    await box.sh(`sed -i '/^ExecStart=/q' ${UNIT}; ${RESTART}`);
    expect(await untilUndone(box)).toContain("is cut short");
    expect([await box.show("limpet", "Restart"), await isSame(box, `${LAST_GOOD}/limpet`, INSTALLED)]).toEqual([
      "always",
      true,
    ]);
  });

  test("a drop-in that works until the device restarts is set aside then", async () => {
    await using box = await readyDevice();
    await box.write(OWN, "[Service]\nReadWritePaths=/run/site\n");
    await box.sh(`mkdir /run/site; ${RESTART}`);
    await untilKept(box);
    await box.reboot();
    expect(await untilUndone(box)).toContain(`${OWN}, and a reboot`);
  });

  test("changes that work stay, and are what a later bad one goes back to", async () => {
    await using box = await readyDevice();
    await box.copy(await nextBinary(), "/root/next");
    const good = "[Service]\nEnvironment=TOKEN=sesame";
    await box.write(OWN, good);
    await box.sh(`chmod 600 ${OWN}; systemctl stop limpet; cp /root/next ${INSTALLED}; ${RESTART}`);
    await untilKept(box);
    expect(await box.sh(`stat -c %a ${LAST_GOOD}/installation.json`)).toBe("600");

    await box.sh(`systemctl stop limpet; head -c 1M /root/next >${INSTALLED}; echo Oops >${OWN}; ${RESTART}`);
    await untilUndone(box);
    expect([await runs(box, "/root/next"), await box.sh(`stat -c %a ${OWN}; cat ${OWN}`)]).toEqual([
      true,
      `600\n${good}`,
    ]);
    expect(await box.journal("limpet*")).not.toContain("sesame");

    await box.sh(`(echo; echo Nice=1) >>${OWN}; ${RESTART}`);
    await untilStatus(box, /is Ready$/);
  });

  test("a change that no run has used, or from which the agent falls back, is not kept, and a stopped service stays so", async () => {
    await using box = await readyDevice();
    const record = () => box.sh(`cat ${LAST_GOOD}/installation.json`);
    const before = await record();
    await box.write("/etc/systemd/system/needed.service", "[Service]\nExecStart=/bin/sleep 1000\n");
    for (const [dropIn, command] of [
      [`[Service]\nExecStart=\nExecStart=${INSTALLED} --meterd`, "restart limpet"],
      ["[Service]\nExecStartPre=/bin/false", "start limpet"],
      ["[Unit]\nRequires=needed.service", "stop limpet needed"],
      ["[Service]\nExecStartPre=/bin/sleep 1000", "start --no-block limpet; sleep 2; systemctl stop limpet"],
    ]) {
      await box.write(OWN, dropIn);
      await box.sh(`systemctl daemon-reload; systemctl ${command}; systemctl start limpet-guard`);
      await untilGuardEnds(box);
      expect([await record(), await box.sh(`ls ${UNIT}.d`)]).toEqual([before, "own.conf"]);
    }
    expect(await box.show("limpet", "ActiveState")).toMatch(/^(inactive|failed)$/);
  });

  test("an environment file under which the agent cannot start is overridden until it is corrected", async () => {
    await using box = await readyDevice();
    await box.write(OWN, "[Service]\nEnvironmentFile=/etc/shared\n");
    await box.sh(`echo SITE=old >/etc/shared; ${RESTART}`);
    await untilKept(box);
    const site = async () =>
      box.sh(`grep -az SITE= /proc/${await box.show("limpet", "MainPID")}/environ | tr -d '\\0'`);

    // With this the C library's loader lists the program's libraries, and does not run it.
    await box.sh(`echo LD_TRACE_LOADED_OBJECTS=1 >/etc/shared; ${RESTART}`);
    expect(await untilUndone(box)).toContain("the environment files");
    expect([await site(), await box.sh("cat /etc/shared")]).toEqual(["SITE=old", "LD_TRACE_LOADED_OBJECTS=1"]);

    expect(await box.sh("limpet install")).toContain("nothing has changed");
    await box.sh(`echo SITE=new >/etc/shared; ${RESTART}`);
    await waitFor(box, "the new value", async () => (await site()) === "SITE=new");
    await untilGuardEnds(box);

    await box.sh("limpet reset --force");
    await untilGuardEnds(box);
    expect(await box.sh(`ls ${LAST_GOOD}`)).toBe("limpet");
  });

  test("a copy that does not fit is a problem, until there is room", async () => {
    await using box = await readyDevice();
    await box.copy(await nextBinary(), "/root/next");
    const size = Bun.file(await binary()).size;
    const folder = "/usr/local/lib/limpet";
    await box.sh(`cp -a ${folder} /root/kept; mount -t tmpfs -o size=${size + 5e6},mode=755 tmpfs ${folder}
      cp -a /root/kept/. ${folder}`);
    expect((await box.run(["/root/next", "install"])).stderr).toContain("the disk is full");
    await untilStatus(box, /is Ready; guard-failing: .*the disk is full/);
    await box.sh(`mount -o remount,size=${3 * size} ${folder}`);
    await untilStatus(box, /is Ready$/);
    expect(await isSame(box, `${LAST_GOOD}/limpet`, "/root/next")).toBe(true);
  });

  test("a trial whose installer is killed is undone", async () => {
    await using box = await readyDevice();
    const install = await box.spawn(["limpet", "install", "--timeout=10m", "--hostname-override=typo"]);
    await waitFor(box, "the trial", async () => /Node typo/.test(await box.show("limpet", "StatusText")));
    await box.sh("kill -KILL $(pgrep -f '^limpet install')");
    await install.exited;
    expect(await untilUndone(box)).toContain("the installer was killed");
    expect(await box.sh("cat /etc/limpet/config.yaml")).not.toContain("typo");
  });
});
