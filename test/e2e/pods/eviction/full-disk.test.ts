import { expect, test } from "bun:test";
import { join } from "node:path";
import { Host } from "../../../support/host.ts";
import { agentOptions, container, mainStatus, podCluster, startSite, staying } from "../../../support/pods.ts";
import { Renewals } from "../../../support/renewals.ts";
import { lacksRoot } from "../../../support/tools.ts";

test.skipIf(lacksRoot("a disk that a pod fills")).concurrent.each([
  ["an emptyDir", "/v/f"],
  ["its container's own files", "/f"],
])(
  "a pod that fills the agent's and the runtime's disk to the last byte with %s is evicted, and nothing else is lost",
  async (_, file) => {
    const { network, cluster } = await podCluster();
    await using host = await Host.start({ network });
    await host.stopRuntime("SIGTERM");
    await host.sh(`mount -t tmpfs -o size=64m tmpfs /var/lib; cp -a ${host.dir}/lib/containerd /var/lib`);
    await host.startRuntime();
    const { agent, site } = await startSite(cluster, host, {
      ...agentOptions({ evictionHard: { "nodefs.available": "10%" } }),
      flags: ["--root-dir=/var/lib/limpet", `--kubeconfig=${join(host.dir, "lib/limpet/kubeconfig")}`],
    });
    const bystander = await site.run("bystander");
    const command = staying(`until test -e /v/go; do sleep 0.1; done; while :; do cat /dev/zero >>${file}; done 2>&-`);
    const filler = await site.run("filler", {
      volumes: [{ name: "v", emptyDir: {} }],
      containers: [container({ command, volumeMounts: [{ name: "v", mountPath: "/v" }] })],
    });
    using renewals = await Renewals.record(cluster.api, agent.name);
    await host.sh(`touch /var/lib/limpet/pods/${filler.metadata.uid}/mounts/volumes/v/go`);

    const { status } = await site.untilPhase("filler", "Failed", 120_000);
    expect(status.message).toContain("low on resource: ephemeral-storage");
    const entry = host.path(`/var/lib/limpet/checkpoint/${filler.metadata.uid}.json`);
    await site.until("filler", "to be stored as evicted", async () => /"Failed"/.test(await Bun.file(entry).text()));
    await agent.until("the reserve to be made again", () => Bun.file(host.path("/var/lib/limpet/reserve")).exists());
    await renewals.next();
    expect(mainStatus(await site.get("bystander"))).toEqual(mainStatus(bystander));
  },
  300_000,
);
