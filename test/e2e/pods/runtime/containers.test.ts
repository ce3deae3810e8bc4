/** What limpet asks of the runtime for a container: restarts, probes, handlers and profiles. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { RuntimeClient } from "../../../../src/cri/client.ts";
import { sandboxImageOf } from "../../../../src/pods/runtime/runtime-facts.ts";
import { realSystem } from "../../../../src/system/system.ts";
import type { Agent } from "../../../support/agent.ts";
import { type Json, nodePath } from "../../../support/api.ts";
import type { Cluster } from "../../../support/cluster.ts";
import { Host } from "../../../support/host.ts";
import { PAUSE } from "../../../support/images.ts";
import type { Network } from "../../../support/network.ts";
import {
  container,
  IN_SCRATCH,
  isReady,
  mainStatus,
  podCluster,
  type Site,
  startSite,
  staying,
} from "../../../support/pods.ts";
import { lacksRoot, program } from "../../../support/tools.ts";

const SCRATCH = { volumes: [{ name: "v", emptyDir: {} }] };
const QUICK = { periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1 };

describe.skipIf(lacksRoot("containers in the runtime"))("pods", () => {
  let network: Network;
  let cluster: Cluster;

  beforeAll(async () => {
    ({ network, cluster } = await podCluster());
  }, 240_000);

  describe("on one device", () => {
    let host: Host;
    let agent: Agent;
    let site: Site;

    beforeAll(async () => {
      host = await Host.start({ network });
      ({ agent, site } = await startSite(cluster, host));
    }, 240_000);

    afterAll(() => host?.[Symbol.asyncDispose](), 60_000);

    const untilRestarted = (name: string): Promise<Json> =>
      site.untilPod(name, "to be reported as restarted", (it) => isReady(it) && mainStatus(it).restartCount === 1);

    test.concurrent("a Job's container that a probe stops, and that exits with 0, is shown running again", async () => {
      const livenessProbe = { exec: { command: ["test", "!", "-e", "/tmp/sick"] }, ...QUICK };
      const pod = await site.run("sick", { restartPolicy: "OnFailure", containers: [container({ livenessProbe })] });
      await site.exec(pod, "touch /tmp/sick").catch(() => {});
      expect(mainStatus(await untilRestarted("sick")).lastState.terminated.exitCode).toBe(0);
    });

    test.concurrent("a container that may not restart is shown running again after its image is changed", async () => {
      await host.containerd.importImage("localhost/next:2", { files: { version: "2" } });
      await site.run("reimaged", { restartPolicy: "Never" });
      await cluster.kubectl(["-n", site.namespace, "set", "image", "pod/reimaged", "main=localhost/next:2"]);
      expect(mainStatus(await untilRestarted("reimaged")).image).toBe("localhost/next:2");
    });

    test.concurrent("a debug container whose program is missing is shown as ended, which kubectl waits for", async () => {
      await site.run("debugged");
      const debug = ["debug", "debugged", "--profile=baseline", "--image=localhost/busybox:1", "--", "bash"];
      await cluster.kubectl(["-n", site.namespace, ...debug]);
      const ended = (pod: Json): Json => pod.status.ephemeralContainerStatuses[0].state.terminated;
      expect(ended(await site.untilPod("debugged", "to report it", ended)).reason).toBe("StartError");
    });

    test.concurrent.each<[string, Json, RegExp]>([
      ["hook", { lifecycle: { postStart: { exec: { command: ["test", "-e", "/v/again"] } } } }, /^FailedPostStartHook/],
      ["probe", { startupProbe: { exec: { command: ["test", "-e", "/v/again"] }, ...QUICK } }, /failed startup probe/],
    ])("a container is restarted when the %s of its start fails", async (name, fields, event) => {
      const preStop = { exec: { command: ["touch", "/v/again"] } };
      const lifecycle = { ...fields.lifecycle, preStop };
      await site.create(name, { ...SCRATCH, containers: [container({ ...IN_SCRATCH, ...fields, lifecycle })] });
      await untilRestarted(name);
      expect(await site.untilEvent(name, event)).toMatch(event);
    });

    test.concurrent("a gRPC probe follows a real server's health service", async () => {
      const url = "http://0.0.0.0:2379";
      const server = container({
        command: ["/etcd", "--data-dir=/tmp/data", `--listen-client-urls=${url}`, `--advertise-client-urls=${url}`],
        volumeMounts: [{ name: "etcd", mountPath: "/etcd", readOnly: true }],
        readinessProbe: { grpc: { port: 2379 }, ...QUICK },
      });
      const other = container({ name: "other", readinessProbe: { grpc: { port: 2379, service: "none" }, ...QUICK } });
      const volumes = [{ name: "etcd", hostPath: { path: await program("etcd"), type: "File" } }];
      await site.create("grpc", { dnsPolicy: "Default", volumes, containers: [server, other] });
      await site.untilEvent("grpc", /Readiness probe failed: unknown service/);
      const pod = await site.untilPod("grpc", "to serve", (it) => mainStatus(it).ready);
      expect(pod.status.containerStatuses[1].ready).toBe(false);
    });

    test.concurrent("the API server takes a pod's token for that pod's", async () => {
      const pod = await site.run("known");
      const token = await site.exec(pod, "cat /var/run/secrets/kubernetes.io/serviceaccount/token");
      const { status } = await cluster.api.create("/apis/authentication.k8s.io/v1/tokenreviews", { spec: { token } });
      expect(status.user.extra["authentication.kubernetes.io/pod-uid"]).toEqual([pod.metadata.uid]);
      expect(await host.sh(`find ${agent.rootDir} -xdev -type f | xargs grep -lF ${token} || true`)).toBe("");
    });

    test.concurrent("a Secret in the name of a program that is missing is neither shown nor stored", async () => {
      await site.add("secrets", "s", { stringData: { KEY: "hunter2" } });
      const unsplit = container({ envFrom: [{ secretRef: { name: "s" } }], command: ["tool --password $(KEY)"] });
      await site.create("unsplit", { restartPolicy: "Never", containers: [unsplit] });
      const { status, metadata } = await site.untilPhase("unsplit", "Failed");
      const entry = await site.until("unsplit", "to be stored", async () => {
        const text = await Bun.file(join(agent.rootDir, `checkpoint/${metadata.uid}.json`)).text();
        return text.includes("StartError") && text;
      });
      expect(JSON.stringify([status, entry, agent.log, await site.events("unsplit")])).not.toContain("hunter2");
      expect(status.containerStatuses[0].state.terminated.message).toContain("first word of the command");
    });

    test.concurrent("containerd is told the Node's pod CIDR", async () => {
      await cluster.api.patch(nodePath(host.name), { spec: { podCIDR: "10.5.0.0/24", podCIDRs: ["10.5.0.0/24"] } });
      // It says this only when it is given one.
      const told = (): boolean | undefined =>
        host.runtimeProcess?.output.includes("No cni config template is specified");
      expect(await agent.until("containerd to hear of it", told)).toBe(true);
    });

    test.concurrent("a sandbox's status names its image, which containerd 2 tells nowhere else", async () => {
      await site.run("paused");
      const runtime = new RuntimeClient(host.containerd.socket, realSystem().clock);
      const { signal } = new AbortController();
      const filter = { labels: { "io.kubernetes.pod.name": "paused" } };
      const [{ id }] = (await runtime.call("ListPodSandbox", { filter }, signal)).sandboxes;
      expect(await sandboxImageOf(runtime, id, signal).finally(() => runtime.close())).toBe(PAUSE);
    });

    test.concurrent("a RuntimeClass chooses the runtime's handler", async () => {
      for (const handler of ["runc", "absent"]) {
        const name = `${site.namespace}-${handler}`;
        await cluster.api.create("/apis/node.k8s.io/v1/runtimeclasses", { metadata: { name }, handler });
        await site.until(handler, "to be accepted", () => site.create(handler, { runtimeClassName: name }));
      }
      await site.untilReady("runc");
      expect(await site.untilEvent("absent", /^FailedCreatePodSandBox/)).toContain('no runtime for "absent"');
    });

    test.concurrent("a seccomp profile from the device is applied", async () => {
      const syscalls = [{ names: ["mkdir", "mkdirat"], action: "SCMP_ACT_ERRNO" }];
      await Bun.write(
        join(agent.rootDir, "seccomp/a.json"),
        JSON.stringify({ defaultAction: "SCMP_ACT_ALLOW", syscalls }),
      );
      await site.run("confined", {
        securityContext: { seccompProfile: { type: "Localhost", localhostProfile: "a.json" } },
        containers: [container({ command: staying("mkdir /tmp/a 2>&1") })],
      });
      expect(await site.untilOutput("confined", /\n/)).toContain("Operation not permitted");
    });
  });
});
