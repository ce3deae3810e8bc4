/** The installed units under the real systemd. `npm run device` powers a whole device off. */
import { describe, expect, test } from "bun:test";
import { stringify } from "yaml";
import { binary } from "../../support/agent.ts";
import { condition, type Json, nodePath } from "../../support/api.ts";
import { container, isReady, mainStatus, podCluster, ROOMY, Site } from "../../support/pods.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { lacksRoot } from "../../support/tools.ts";

/** It writes down its start, its hook and SIGTERM, on which it exits with 0. */
function diarist(name: string, spec: Json, hookSeconds = 0): Json {
  const note = (word: string): string => `echo ${name} ${word} >>/data/diary`;
  const command = ["sh", "-c", `trap '${note("term")}; exit 0' TERM; ${note("start")}; sleep 3600 & wait`];
  const lifecycle = { preStop: { exec: { command: ["sh", "-c", `sleep ${hookSeconds}; ${note("hook")}`] } } };
  return {
    volumes: [{ name: "data", hostPath: { path: "/srv", type: "DirectoryOrCreate" } }],
    containers: [container({ command, lifecycle, volumeMounts: [{ name: "data", mountPath: "/data" }] })],
    ...spec,
  };
}

describe.skipIf(lacksRoot("a shutdown"))("a shutdown", () => {
  test("stops pods in order, past the unit's own time limit, and no exit that it causes is a success", async () => {
    const { network, cluster } = await podCluster();
    await using box = await SystemdBox.start({ network, runtime: true, systemdCgroup: true });
    await box.copy(await binary(), "/root/limpet");
    await box.write(
      "/etc/limpet/config.yaml",
      stringify({ ...ROOMY, containerRuntimeEndpoint: box.containerd.endpoint }),
    );
    // Every ordinary unit conflicts with it. Here nothing follows it, so the disk can still be read.
    await box.write("/etc/systemd/system/shutdown.target", "[Unit]\nDefaultDependencies=no\n");
    await box.write("/etc/systemd/system/limpet.service.d/brief.conf", "[Service]\nTimeoutStopSec=4s\n");
    // The tests' pause container ignores SIGTERM.
    await box.write("/etc/systemd/system/cri-containerd-.scope.d/brief.conf", "[Scope]\nTimeoutStopSec=1s\n");
    await box.must(["/root/limpet", "install"]);
    await box.must(["/root/limpet", ...cluster.joinArgs()]);
    await cluster.api.untilReady(box.name, () => box.journal("limpet"));
    const site = await Site.create(cluster, box);
    await Promise.all([
      site.run("job", diarist("job", { restartPolicy: "OnFailure" }, 5)),
      site.run("once", diarist("once", { restartPolicy: "Never" })),
      site.run("critical", diarist("critical", { priorityClassName: "system-node-critical" })),
    ]);
    const takeDiary = async (): Promise<string[]> => (await box.sh("cat /srv/diary; : >/srv/diary")).split("\n");
    const shutDown = async (): Promise<void> => {
      await box.systemctl("start", "shutdown.target");
      await site.until("job", "to be down", async () => !(await box.systemctl("list-jobs", "--no-legend")));
    };
    const untilRun = (name: string, count: number): Promise<Json> =>
      site.untilPod(name, `to be in run ${count}`, (pod) => isReady(pod) && mainStatus(pod).restartCount === count);

    // The unit's confinement must not keep device plugins out.
    await box.sh("test -S /var/lib/kubelet/device-plugins/kubelet.sock");
    await box.systemctl("restart", "limpet");
    expect((await takeDiary()).sort()).toEqual(["critical start", "job start", "once start"]);
    await shutDown();
    expect(await takeDiary()).toEqual([
      "once hook",
      "once term",
      "job hook",
      "job term",
      "critical hook",
      "critical term",
    ]);
    expect(condition(await cluster.api.get(nodePath(box.name)), "Ready").message).toBe("node is shutting down");
    await box.reboot();
    await Promise.all([untilRun("job", 1), untilRun("critical", 1)]);
    expect((await site.untilPhase("once", "Failed")).status.reason).toBe("Terminated");

    // With the service stopped, it is systemd that sends SIGTERM.
    await box.systemctl("stop", "limpet");
    await shutDown();
    expect(await takeDiary()).toContain("job term");
    await box.reboot();
    await untilRun("job", 2);
  }, 300_000);
});
