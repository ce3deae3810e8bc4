/** limpet under its own name, on a device where the real kubelet has had pods. */
import { describe, expect, test } from "bun:test";
import { Host } from "../../../support/host.ts";
import { agentOptions, container, podCluster, Site } from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";
import { until } from "../../../support/wait.ts";

const PODS = "/var/lib/kubelet/pods";

describe.skipIf(lacksRoot("a kubelet's leftovers"))("a pod that the kubelet left with no container", () => {
  test("is unmounted once that kubelet has stopped and the pod is gone, and no data goes", async () => {
    const { network, cluster } = await podCluster();
    await using host = await Host.start({ network });
    const kubelet = await host.startKubelet(cluster);
    const site = await Site.create(cluster, host);
    await site.add("secrets", "secret", { stringData: { key: "old" } });
    const volumes = [
      ...["secret", "lacking"].map((name) => ({ name, secret: { secretName: name } })),
      { name: "disk", emptyDir: {} },
    ];
    const volumeMounts = volumes.map(({ name }) => ({ name, mountPath: `/${name}` }));
    const { uid } = (await site.create("stuck", { volumes, containers: [container({ volumeMounts })] })).metadata;
    const mounted = (pattern) => host.sh(`grep -c '${pattern}' /proc/mounts || true`).then(Number);
    await until("the pod's Secret", () => mounted(`${uid}.*secret/secret`));
    const [scratch, claim] = ["empty-dir/disk", "local-volume/data"].map(
      (name) => `${PODS}/${uid}/volumes/kubernetes.io~${name}`,
    );

    // As another node, limpet knows nothing of the pod. It sweeps its own folder, then the kubelet's.
    const beside = await host.prepareAgent(cluster, {
      ...agentOptions({}, ["--port=10251"]),
      name: `${host.name}-beside`,
    });
    await host.sh("mkdir -p /var/lib/limpet/pods/orphan");
    await beside.start();
    await until("a sweep", () => host.sh("! test -e /var/lib/limpet/pods/orphan && echo gone"), { timeoutMs: 90_000 });
    await Bun.sleep(2000);
    expect(await mounted(`${uid}.*secret/secret`)).toBe(1);
    await beside.stop();

    await kubelet.stop("SIGTERM");
    await cluster.api.delete(`${site.path("pods", "stuck")}?gracePeriodSeconds=0`);
    await host.sh(`mkdir -p /run/data/inner ${claim}; echo kept | tee /run/data/file >${scratch}/file
      mount --bind /run/data /run/data; mount --make-shared /run/data; mount --bind /run/data ${claim}
      mount -t tmpfs tmpfs /run/data/inner; echo kept >/run/data/inner/file`);
    // This stands for a pod on another runtime, in a cgroup as systemd names it.
    const busy = `${PODS}/1-2/volumes/kubernetes.io~secret/busy`;
    await host.sh(`mkdir -p ${busy}; mount -t tmpfs tmpfs ${busy}
      cd /sys/fs/cgroup; [ -d pids ] && cd pids; mkdir other-pod1_2.slice
      sleep 3600 >/dev/null 2>&1 & echo $! >other-pod1_2.slice/cgroup.procs`);
    await host.startAgent(cluster, agentOptions());
    await until("the mounts to go", async () => (await mounted(uid)) === 0, { timeoutMs: 90_000 });
    expect(await mounted(busy)).toBe(1);
    expect(await host.sh(`cat ${scratch}/file /run/data/file /run/data/inner/file`)).toBe("kept\nkept\nkept");
  }, 300_000);
});
