/** Claims on local and hostPath volumes, beside the real kubelet and through reboots. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { REPOSITORY } from "../../../../build/compile.ts";
import { purgeTable } from "../../../../src/install/purge.ts";
import type { Agent } from "../../../support/agent.ts";
import { type Json, nodePath } from "../../../support/api.ts";
import { addClaim, addVolume, SMALL_CLAIM } from "../../../support/claims.ts";
import type { Cluster } from "../../../support/cluster.ts";
import { Host } from "../../../support/host.ts";
import type { Network } from "../../../support/network.ts";
import { container, podCluster, Site, startSite, staying } from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 240_000;
const DATA = "/var/lib/data";

function mounting(volume: Json, script = ""): Json {
  const volumeMounts = [{ name: volume.name, mountPath: "/v" }];
  return { volumes: [volume], containers: [container({ volumeMounts, command: staying(script) })] };
}

describe.skipIf(lacksRoot("claims")).concurrent("claims", () => {
  const stack = new AsyncDisposableStack();
  let network: Network;
  let cluster: Cluster;
  let host: Host;
  let agent: Agent;
  let site: Site;

  /** No program serves this mount, so every call waits until the descriptor is closed. */
  async function whileHung(path: string, body: () => Promise<void>): Promise<void> {
    const options = "fd=3,rootmode=40000,user_id=0,group_id=0";
    const script = `exec 3<>/dev/fuse; mount -i -t fuse -o ${options} nas ${path}; echo mounted; exec sleep 600`;
    const nas = await host.spawn(["sh", "-ec", script]);
    try {
      await agent.until("the mount", () => nas.output.includes("mounted"));
      await body();
    } finally {
      await nas.stop("SIGKILL");
      await host.sh(`umount -l ${path}`);
    }
  }

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
    host = stack.use(await Host.start({ network }));
    ({ agent, site } = await startSite(cluster, host));
  }, STORY_MS);
  afterAll(() => stack.disposeAsync());

  test(
    "show a container what the kubelet's do, and their data outlasts the pod",
    async () => {
      await using peer = await Host.start({ network });
      await peer.startKubelet(cluster);
      await cluster.api.untilReady(peer.name);
      const LIST = "find . | sort | xargs stat -c '%n %F %a %u:%g'";
      const see = async (device: Host, at: Site): Promise<string[]> => {
        await device.sh(`umask 022; mkdir -p ${DATA}/like; cd ${DATA}/like; echo other >outside; chmod 600 outside
          for d in local host locked brief; do
            mkdir -p $d/deep; echo $d >$d/deep/file; chmod 600 $d/deep/file; ln -s ${DATA}/like/outside $d/link
          done`);
        const where = (name: string): Json => ({ path: `${DATA}/like/${name}` });
        await addVolume(at, "like-brief", { local: where("brief") });
        const template = { spec: { ...SMALL_CLAIM, volumeName: `${at.namespace}-like-brief` } };
        await addClaim(at, "locked", { local: where("locked") });
        const volumes = [
          await addClaim(at, "local", { local: where("local") }),
          await addClaim(at, "host", { hostPath: where("host") }),
          await addClaim(at, "made", { hostPath: { ...where("made"), type: "DirectoryOrCreate" } }),
          { name: "locked", persistentVolumeClaim: { claimName: "locked", readOnly: true } },
          { name: "brief", ephemeral: { volumeClaimTemplate: template } },
        ];
        const volumeMounts = [
          ...volumes.map(({ name }) => ({ name, mountPath: `/v/${name}` })),
          { name: "local", mountPath: "/v/part", subPath: "new/part" },
          { name: "local", mountPath: "/v/view", subPath: "deep", readOnly: true },
        ];
        const command = staying(`cd /v; { for d in *; do touch $d/written; done; ${LIST}; } 2>&1; echo DONE`);
        const securityContext = { runAsUser: 1000, fsGroup: 2000 };
        await at.create("like", { volumes, securityContext, containers: [container({ volumeMounts, command })] });
        const inside = await at.untilOutput("like", /DONE/);
        const before = await device.sh(`cd ${DATA}/like; ${LIST}`);
        await at.api.delete(at.path("pods", "like"));
        await at.untilGone("like");
        expect(await device.sh(`cd ${DATA}/like; ${LIST}`)).toBe(before);
        return [inside, before];
      };
      const [ours, theirs] = await Promise.all([see(host, site), see(peer, await Site.create(cluster, peer))]);
      expect(ours).toEqual(theirs);
      for (const line of [
        "./local/deep/file regular file 660 0:2000",
        "./brief/written regular empty file",
        "./host/deep/file regular file 600 0:0",
        "locked/written: Read-only file system",
        "view/written: Read-only file system",
      ])
        expect(ours[0]).toContain(line);
      expect(ours[1]).toContain("./outside regular file 600 0:0");
    },
    STORY_MS,
  );

  test(
    "serve local-path-provisioner: its helper makes the folder, a scheduled pod uses it, and its helper removes it",
    async () => {
      const [parent, folder] = [`${DATA}/provisioner`, `${DATA}/provisioner/pvc-1`];
      const data = { setup: 'mkdir -m 0777 -p "$VOL_DIR"', teardown: 'rm -rf "$VOL_DIR"' };
      await site.add("configmaps", "scripts", { data });
      const helper = async (script: string): Promise<void> => {
        const items = Object.keys(data).map((key) => ({ key, path: key }));
        const volumeMounts = [
          { name: "data", mountPath: parent },
          { name: "script", mountPath: "/script" },
        ];
        const env = [{ name: "VOL_DIR", value: folder }];
        await site.create(script, {
          restartPolicy: "Never",
          priorityClassName: "system-node-critical",
          tolerations: [{ operator: "Exists" }],
          volumes: [
            { name: "data", hostPath: { path: parent, type: "DirectoryOrCreate" } },
            { name: "script", configMap: { name: "scripts", items } },
          ],
          containers: [container({ command: ["/bin/sh", `/script/${script}`], env, volumeMounts })],
        });
        await site.untilPhase(script, "Succeeded");
        await site.api.delete(site.path("pods", script));
      };
      const storageClassName = site.namespace;
      await site.api.create("/apis/storage.k8s.io/v1/storageclasses", {
        metadata: { name: storageClassName },
        provisioner: "rancher.io/local-path",
        volumeBindingMode: "WaitForFirstConsumer",
      });
      await site.add("persistentvolumeclaims", "dynamic", { spec: { ...SMALL_CLAIM, storageClassName } });
      await site.create("user", {
        ...mounting({ name: "v", persistentVolumeClaim: { claimName: "dynamic" } }, "echo kept >/v/file; echo DONE"),
        nodeName: undefined,
        nodeSelector: { "kubernetes.io/hostname": host.name },
        securityContext: { runAsUser: 1000 },
      });
      const { metadata } = await site.until("user", "to have a node chosen for its claim", async () => {
        const claim = await site.api.get(site.path("persistentvolumeclaims", "dynamic"));
        return claim.metadata.annotations["volume.kubernetes.io/selected-node"] === host.name && claim;
      });
      await helper("setup");
      const claimRef = { namespace: site.namespace, name: "dynamic", uid: metadata.uid };
      const hostPath = { path: folder, type: "DirectoryOrCreate" };
      await addVolume(site, "dynamic", { storageClassName, claimRef, hostPath });
      await site.untilOutput("user", /DONE/);
      await site.api.delete(site.path("pods", "user"));
      await site.untilGone("user");
      expect(await host.sh(`cat ${folder}/file`)).toBe("kept");
      await helper("teardown");
      expect(await host.sh(`ls ${parent}`)).toBe("");
    },
    STORY_MS,
  );

  test(
    "keep a pod waiting, and say why, for a missing path or another node's volume",
    async () => {
      const path = `${DATA}/late`;
      await site.create("early", mounting(await addClaim(site, "late", { local: { path } })));
      await site.create("astray", mounting(await addClaim(site, "far", { local: { path: "/tmp" } }, "elsewhere")));
      await site.untilEvent("early", /^FailedMount.*data\/late of the PersistentVolume .* does not exist/);
      await agent.until("the problem", async () =>
        (await agent.status()).problems.some(({ message }: Json) => message.includes(path)),
      );
      await host.sh(`mkdir -p ${DATA}; mkdir ${path}`);
      await site.untilReady("early");
      await site.untilEvent("astray", /^FailedMount.*node affinity/);
      expect((await site.get("astray")).status.phase).toBe("Pending");
    },
    STORY_MS,
  );

  test(
    "on a file system that hangs hold up neither scrapes nor other pods, and their own pod says why it waits",
    async () => {
      const path = `${DATA}/nas`;
      await host.sh(`mkdir -p ${path}`);
      const volume = await addClaim(site, "nas", { local: { path } });
      await site.run("reader", mounting(volume));
      const scrape = (): Promise<string> => cluster.api.text(`${nodePath(host.name)}/proxy/metrics`);
      expect(await scrape()).toContain('persistentvolumeclaim="nas"');
      await whileHung(path, async () => {
        await site.create("writer", mounting(volume));
        for (const text of await Promise.all(Array.from({ length: 8 }, scrape)))
          expect(text).not.toContain('persistentvolumeclaim="nas"');
        await site.run("bystander");
        await site.untilEvent("writer", /^FailedMount.*data\/nas does not answer/);
      });
      await site.untilReady("writer");
    },
    STORY_MS,
  );

  test(
    "share their guard with a plain hostPath, whose pods wait, show as a problem and can be deleted while it hangs",
    async () => {
      const path = `${DATA}/share`;
      await host.sh(`mkdir -p ${path}`);
      const onPath = (hostPath: Json, script = ""): Json => mounting({ name: "v", hostPath }, script);
      const untilProblem = (pod: string): Promise<unknown> =>
        agent.until(`a problem for ${pod}`, async () => {
          const said = new RegExp(`${pod} cannot start: .*data/share\\S* does not answer`);
          return (await agent.status()).problems.some(({ message }: Json) => said.test(message));
        });
      const restarting = await site.run(
        "restarting",
        onPath({ path }, "while [ ! -e /stop ]; do sleep 0.2; done; exit 1"),
      );
      await whileHung(path, async () => {
        // More than the agent has threads for its work on files.
        const typed = Array.from({ length: 8 }, (_, index) => `typed-${index}`);
        for (const name of typed)
          await site.create(name, onPath({ path: `${path}/${name}`, type: "DirectoryOrCreate" }));
        await site.create("untyped", onPath({ path }));
        await site.exec(restarting, "touch /stop").catch(() => {});
        await site.run("neighbour");
        for (const name of ["typed-0", "untyped", "restarting"]) await untilProblem(name);
        for (const name of typed) await cluster.api.delete(site.path("pods", name));
        for (const name of typed) await site.untilGone(name);
      });
      await site.untilReady("untyped");
      await site.untilReady("restarting");
    },
    STORY_MS,
  );

  test("outlast a purge of the Debian package while a subPath is mounted, though /var/lib is a link", async () => {
    await using device = await Host.start({ runtime: false });
    const subPath = `limpet/pods/${crypto.randomUUID()}/subpath`;
    await device.sh(`mount -t tmpfs tmpfs /var; mkdir -p /var/disk/${subPath} /var/data; ln -s disk /var/lib
      echo kept >/var/data/file; mount --bind /var/data /var/lib/${subPath}`);
    const template = await Bun.file(`${REPOSITORY}/build/debian/postrm`).text();
    const script = template.replace("@PURGED@", purgeTable());
    const purge = ["sh", "-c", script, "postrm", "purge"];
    expect((await device.run(purge)).stderr).toContain("still mounted");
    await device.sh(`umount /var/lib/${subPath}`);
    await device.must(purge);
    expect(await device.sh("ls /var/disk; cat /var/data/file")).toBe("kept");
  });

  test.each([
    ["csi", { csi: { driver: "disk.example.com", volumeHandle: "1" } }, "the CSI driver disk.example.com"],
    ["nfs", { nfs: { server: "127.0.0.1", path: "/" } }, "spec.nfs"],
    ["options", { local: { path: "/tmp" }, mountOptions: ["noexec"] }, "spec.mountOptions"],
  ])(
    "are refused by name for %s",
    async (name, spec, named) => {
      await site.create(name, mounting(await addClaim(site, name, spec)));
      const { status } = await site.untilPhase(name, "Failed");
      expect([status.reason, status.message]).toEqual(["UnsupportedField", expect.stringContaining(named)]);
    },
    STORY_MS,
  );

  test(
    "return offline with their data once their disk is mounted",
    async () => {
      await using device = await Host.start({ network });
      const { agent: own, site: at } = await startSite(cluster, device);
      const mountDisk = "mount --bind /var/lib/disk /var/lib/mnt";
      await device.sh(`mkdir /var/lib/disk /var/lib/mnt; ${mountDisk}`);
      const volume = await addClaim(at, "data", { local: { path: "/var/lib/mnt" } });
      await Promise.all([at.run("broker", mounting(volume, "echo run >>/v/runs; cat /v/runs")), at.run("plain")]);
      const pods = async (of: Agent): Promise<Json[]> => (await of.status()).pods;
      await own.until("both to be stored", async () => (await pods(own)).every((pod) => pod.offline.starts));
      await device.wire.cut();
      await device.reboot();

      await own.start();
      expect((await own.untilProblem("pod-not-starting")).message).toContain("/var/lib/mnt, which is not mounted");
      expect(await device.sh(`ls /var/lib/mnt; ${mountDisk}`)).toBe("");
      await at.untilOutput("broker", /^run\nrun\n/, "main", 1);
    },
    STORY_MS,
  );
});
