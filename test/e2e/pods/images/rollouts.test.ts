/** New versions from a real registry, under the cluster's own controllers. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { parse } from "yaml";
import { REPOSITORY } from "../../../../build/compile.ts";
import type { Agent } from "../../../support/agent.ts";
import type { Json } from "../../../support/api.ts";
import { Host } from "../../../support/host.ts";
import {
  container,
  containerId,
  isReady,
  mainStatus,
  podCluster,
  type Site,
  startSite,
} from "../../../support/pods.ts";
import { Registry } from "../../../support/registry.ts";
import { padded, RegistryLink } from "../../../support/registry-link.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;

describe.skipIf(lacksRoot("rollouts"))("on a device", () => {
  const stack = new AsyncDisposableStack();
  let [host, agent, site]: [Host, Agent, Site] = [];
  let [open, locked, link]: [Registry, Registry, RegistryLink] = [];

  beforeAll(async () => {
    const { network, cluster } = await podCluster();
    open = stack.use(await Registry.start(network));
    locked = stack.use(await Registry.start(network, { username: "team", password: "right" }));
    host = stack.use(await Host.start({ network }));
    for (const { address } of [open, locked]) await host.containerd.trust(address);
    link = await RegistryLink.between(network, open, host.wire.address);
    ({ agent, site } = await startSite(cluster, host));
  }, STORY_MS);
  afterAll(() => stack.disposeAsync());

  test(
    "the manual's DaemonSet keeps its host port through a pull and a power cut, and then hands it over",
    async () => {
      const [first, second] = await Promise.all(["daemon:1", "daemon:2"].map((name) => open.push(name, padded(2e6))));
      const manual = await Bun.file(join(REPOSITORY, "docs/rollouts.md")).text();
      const { metadata } = parse(/```yaml\n(.*?)```/s.exec(manual)[1]).spec.template;
      const script = `trap 'echo stop $V >>/log/runs; exit' TERM; echo start $V >>/log/runs; httpd -f -p 8080 & wait`;
      const template = (image: string, version: string): Json => ({
        metadata: { ...metadata, labels: { app: "daemon" } },
        spec: {
          nodeSelector: { "kubernetes.io/hostname": host.name },
          volumes: [
            { name: "log", hostPath: { path: "/var/lib/daemon", type: "DirectoryOrCreate" } },
            { name: "config", configMap: { name: `config-${version}` } },
          ],
          containers: [
            container({
              image,
              command: ["sh", "-c", script],
              env: [{ name: "V", value: version }],
              ports: [{ containerPort: 8080, hostPort: 8080 }],
              volumeMounts: [
                { name: "log", mountPath: "/log" },
                { name: "config", mountPath: "/config" },
              ],
            }),
          ],
        },
      });
      const runs = async (): Promise<string[]> => (await host.sh("cat /var/lib/daemon/runs")).trim().split("\n");
      const untilPod = (what: string, holds: (pod: Json) => unknown): Promise<Json> =>
        agent.until(what, async () =>
          (await site.api.list(`${site.path("pods")}?labelSelector=app=daemon`)).find(holds),
        );
      // The node may no longer read the first, once the only pod that uses it is deleted.
      for (const name of ["config-1", "config-2"]) await site.add("configmaps", name, { data: { name } });
      await site.add("daemonsets", "daemon", {
        spec: { selector: { matchLabels: { app: "daemon" } }, template: template(first, "1") },
      });
      const old = await untilPod("the first pod", isReady);

      await link.allow(1e6);
      await site.api.patch(site.path("daemonsets", "daemon"), { spec: { template: template(second, "2") } });
      const successor = await untilPod("its successor to tell", (pod) =>
        /still runs.*Pulling image .*%/.test(mainStatus(pod).state.waiting?.message),
      );
      expect(successor.status.message).toContain(`${old.metadata.name} still runs ${first}`);
      expect(await site.get(old.metadata.name)).toBeUndefined();
      expect(await runs()).toEqual(["start 1"]);
      await host.reboot();
      await agent.start();
      await agent.until("the old version to return", async () => (await runs()).length === 2);
      await link.reset();
      await site.untilReady(successor.metadata.name);
      await agent.until("the new version to begin", async () => (await runs()).includes("start 2"));
      expect(await runs()).toEqual(["start 1", "start 1", "stop 1", "start 2"]);
      expect(agent.log).not.toContain("problem=pod-update-failing");
      await agent.until("the old pod to go", async () =>
        (await agent.status()).pods.every(({ name }: Json) => name !== old.metadata.name),
      );
    },
    STORY_MS,
  );

  test(
    "a live pod runs on through a bad tag and says so, and swaps once the tag is mended",
    async () => {
      const before = await site.run("live");
      const setImage = (image: string): Promise<Json> =>
        site.api.patch(site.path("pods", "live"), { spec: { containers: [{ name: "main", image }] } }, "strategic");
      await setImage(`${open.address}/live:typo`);
      const held = await site.untilPod("live", "to say so", (pod) =>
        /still runs.*Failed to pull/.test(pod.status.message),
      );
      expect([isReady(held), containerId(held)]).toEqual([true, containerId(before)]);
      const image = await open.push("live:2", padded(1000));
      await setImage(image);
      const swapped = await site.untilPod("live", "to swap", (pod) => isReady(pod) && mainStatus(pod).image === image);
      expect([swapped.status.message, mainStatus(swapped).restartCount]).toEqual([undefined, 1]);
    },
    STORY_MS,
  );

  test(
    "an image that a Secret pulled runs only in pods that have the right, across a restart of the agent",
    async () => {
      const image = await locked.push("private:1", padded(1000));
      const wrong = JSON.stringify({ auths: { [locked.address]: { username: "team", password: "wrong" } } });
      const logins = { right: locked.dockerConfig, copy: locked.dockerConfig, wrong };
      for (const [name, login] of Object.entries(logins))
        await site.add("secrets", name, {
          type: "kubernetes.io/dockerconfigjson",
          stringData: { ".dockerconfigjson": login },
        });
      const spec = (secret?: string, fields: Json = {}): Json => ({
        imagePullSecrets: secret && [{ name: secret }],
        containers: [container({ image, ...fields })],
      });
      const owner = await site.run("owner", spec("right"));
      await agent.stop();
      await agent.start();
      const [imageId] = /sha256:\w+/.exec(
        await host.sh('cat /var/lib/limpet/images.json | grep -o \'"sha256:[^}]*"open":false\''),
      );
      await site.create("none", spec());
      await site.create("wrong", spec("wrong"));
      await site.create("never", spec(undefined, { imagePullPolicy: "Never" }));
      await site.create("by-id", spec(undefined, { image: imageId, imagePullPolicy: "Never" }));
      await site.create("by-digest", spec(undefined, { image: mainStatus(owner).imageID }));
      for (const name of ["none", "wrong", "by-digest"])
        await site.untilEvent(name, /Failed to pull.*(401|authoriz|credential)/i);
      for (const name of ["never", "by-id"]) await site.untilWaiting(name, "ErrImageNeverPull");

      await locked.process.stop();
      await site.run("copy", spec("copy"));
      await site.api.patch(site.path("secrets", "right"), { stringData: { ".dockerconfigjson": wrong } });
      await site.run("rotated", spec("right"));
      expect(await host.sh("cat /var/lib/limpet/images.json")).not.toMatch(/right|team/);
    },
    STORY_MS,
  );
});
