/** A device without systemd or util-linux. */
import { describe, expect, test } from "bun:test";
import { binary } from "../../../support/agent.ts";
import { Host } from "../../../support/host.ts";
import { agentOptions, container, podCluster, startSite } from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";

describe.skipIf(lacksRoot("pods on a bare host"))("on private mounts, with BusyBox's programs", () => {
  test("mounts propagate as pods ask, and what the device lacks is reported", async () => {
    const { network, cluster } = await podCluster();
    await using host = await Host.start({ network });
    await host.sh(
      "mount --make-rprivate /; mkdir /run/bin; for p in mount umount; do ln -s /bin/busybox /run/bin/$p; done",
    );
    const options = {
      ...agentOptions({ cgroupDriver: "systemd", oomScoreAdj: 123 }),
      command: ["env", "PATH=/run/bin", await binary()],
    };
    const { agent, site } = await startSite(cluster, host, options);

    expect((await agent.untilProblem("host-program-missing")).message).toContain("need du,");
    expect((await agent.untilProblem("cgroup-driver-mismatch")).remedy).toContain("cgroupDriver: cgroupfs");
    const { checks } = JSON.parse((await agent.run(["--once", "--output=json"])).stdout);
    expect(checks.slice(-3).map(({ name, status }) => `${name} ${status}`)).toEqual([
      "cgroups ok",
      "cgroup-driver warn",
      "mounts fail",
    ]);
    expect(await Bun.file(`/proc/${agent.process.pid}/oom_score_adj`).text()).toBe("123\n");

    const volumeMounts = [
      { name: "v", mountPath: "/whole", mountPropagation: "HostToContainer" },
      { name: "v", mountPath: "/part", subPath: "part" },
    ];
    const pod = await site.run("a", {
      volumes: [{ name: "v", emptyDir: {} }],
      containers: [container({ volumeMounts })],
    });
    const subPathMount = await host.sh(`grep ${pod.metadata.uid}/mounts/subpaths /proc/self/mountinfo`);
    expect(subPathMount).toMatch(/ master:\d+ - /);
    expect(subPathMount).not.toContain("shared:");
    const volume = `${agent.rootDir}/pods/${pod.metadata.uid}/mounts/volumes/v`;
    await host.sh(`mkdir ${volume}/late; mount -t tmpfs tmpfs ${volume}/late; echo seen >${volume}/late/file`);
    expect(await site.exec(pod, "cat /whole/late/file")).toBe("seen");

    await cluster.api.delete(site.path("pods", "a"));
    await site.untilGone("a");
  }, 300_000);
});
