/** New versions from a real registry, under the cluster's own controllers. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { parse } from "yaml";
import { REPOSITORY } from "../../../../build/compile.ts";
import type { Agent } from "../../../support/agent.ts";
import type { Json } from "../../../support/api.ts";
import { Host } from "../../../support/host.ts";
import {
  agentOptions,
  container,
  containerId,
  isReady,
  mainStatus,
  podCluster,
  type Site,
  startSite,
  staying,
} from "../../../support/pods.ts";
import { Registry } from "../../../support/registry.ts";
import { padded, RegistryLink } from "../../../support/registry-link.ts";
import { lacksRoot } from "../../../support/tools.ts";

const STORY_MS = 300_000;
const MANIFESTS = "/var/lib/manifests";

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
    await host.sh(`mkdir ${MANIFESTS}`);
    link = await RegistryLink.between(network, open, host.wire.address);
    ({ agent, site } = await startSite(cluster, host, agentOptions({ staticPodPath: MANIFESTS })));
  }, STORY_MS);
  afterAll(() => stack.disposeAsync());

  const history = async (): Promise<string> => (await agent.run(["events"])).stdout;
  const addLogin = (name: string, login: string): Promise<Json> =>
    site.add("secrets", name, { type: "kubernetes.io/dockerconfigjson", stringData: { ".dockerconfigjson": login } });

  test(
    "the manual's DaemonSet keeps its host port through a pull, a power cut and a second rollout, and then hands it over",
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
      for (const name of ["config-1", "config-2", "config-3"]) await site.add("configmaps", name, { data: { name } });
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
      await site.api.patch(site.path("daemonsets", "daemon"), { spec: { template: template(second, "3") } });
      await site.untilGone(successor.metadata.name);
      const last = await untilPod("a second successor to tell", (pod) => pod.status.message?.includes(first));
      await link.reset();
      await site.untilReady(last.metadata.name);
      await agent.until("the new version to begin", async () => (await runs()).includes("start 3"));
      expect(await runs()).toEqual(["start 1", "start 1", "stop 1", "start 3"]);
      expect(await history()).toMatch(/ImageChanged.*daemon:2".*in place of "\S+daemon:1"/);
      expect(agent.log).not.toMatch(/problem=pod-update-failing|cannot flush/);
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
      expect(await history()).toMatch(
        /Failed to pull image "\S+live:typo".*live:2" \(\w+\), in place of "\S+busybox:1"/s,
      );
    },
    STORY_MS,
  );

  test(
    "a static pod runs on through a bad tag and a restart of the agent, and swaps once the tag is mended",
    async () => {
      const script = `trap 'echo stop $V >>/log/runs; exit' TERM; echo start $V >>/log/runs; sleep 3600 & wait`;
      const write = (image: string, value: string): Promise<string> => {
        const env = [{ name: "V", value }];
        const volumeMounts = [{ name: "log", mountPath: "/log" }];
        const spec = {
          volumes: [{ name: "log", hostPath: { path: "/var/lib/static", type: "DirectoryOrCreate" } }],
          containers: [container({ image, command: ["sh", "-c", script], env, volumeMounts })],
        };
        const pod = { apiVersion: "v1", kind: "Pod", metadata: { name: "static", namespace: site.namespace }, spec };
        return host.sh(`cat >${MANIFESTS}/static.json <<'END'\n${JSON.stringify(pod)}\nEND`);
      };
      const runs = async (): Promise<string[]> => (await host.sh("cat /var/lib/static/runs")).trim().split("\n");
      const untilTold = (): Promise<boolean> =>
        agent.until("the bad tag to show", async () =>
          /Failed to pull.*typo/.test(JSON.stringify(await agent.status())),
        );
      await write(await open.push("static:1", padded(1000)), "1");
      await agent.until("the first version", async () => (await runs()).includes("start 1"));
      await write(`${open.address}/static:typo`, "2");
      await untilTold();
      await agent.stop();
      await agent.start();
      await untilTold();
      expect(await runs()).toEqual(["start 1"]);
      await write(await open.push("static:3", padded(1000)), "3");
      await agent.until("the third version", async () => (await runs()).includes("start 3"));
      expect(await runs()).toEqual(["start 1", "stop 1", "start 3"]);
    },
    STORY_MS,
  );

  test(
    "a tag that a Secret has moved gives a pod with no right to it the image that it ran before",
    async () => {
      const version = (text: string): Json => ({ files: { version: Buffer.from(text) } });
      const image = await locked.push("moved:1", version("old"));
      await host.containerd.ctr("images", "pull", "--plain-http", "--user", "team:right", image);
      const main = { image, command: staying("cat /version; echo") };
      const before = await site.run("stranger", { containers: [container(main)] });
      await locked.push("moved:1", version("new"));
      await addLogin("mover", locked.dockerConfig);
      const containers = [container({ ...main, imagePullPolicy: "Always" })];
      await site.run("mover", { imagePullSecrets: [{ name: "mover" }], containers });
      await site.untilOutput("mover", /new/);
      await agent.stop();
      await host.containerd.ctr("tasks", "kill", containerId(before));
      await agent.start();
      expect(await site.untilOutput("stranger", /old|new/, "main", 1)).toContain("old");
      await site.untilPod("stranger", "to run again", (pod) => isReady(pod) && mainStatus(pod).restartCount === 1);
    },
    STORY_MS,
  );

  test(
    "a pre-pull uses the Secret of a pod on the node, and the image stays private",
    async () => {
      const image = await locked.push("ahead:1", padded(1000));
      await addLogin("lender", locked.dockerConfig);
      await site.run("lender", { imagePullSecrets: [{ name: "lender" }] });
      const node = `/api/v1/nodes/${host.name}`;
      await site.api.patch(node, { metadata: { annotations: { "limpet/pre-pull": image } } });
      await agent.until("the Node to list the image", async () =>
        (await site.api.get(node)).status.images.some(({ names }: Json) => names.includes(image)),
      );
      const containers = [container({ image, imagePullPolicy: "Never" })];
      await site.create("outsider", { containers });
      await site.run("insider", { imagePullSecrets: [{ name: "lender" }], containers });
      await site.untilWaiting("outsider", "ErrImageNeverPull");
    },
    STORY_MS,
  );

  test(
    "an image that a Secret pulled runs only in pods that have the right, across a restart of the agent",
    async () => {
      const image = await locked.push("private:1", padded(1000));
      const wrong = JSON.stringify({ auths: { [locked.address]: { username: "team", password: "wrong" } } });
      const logins = { right: locked.dockerConfig, copy: locked.dockerConfig, wrong };
      for (const [name, login] of Object.entries(logins)) await addLogin(name, login);
      const spec = (secret?: string, fields: Json = {}): Json => ({
        imagePullSecrets: secret && [{ name: secret }],
        containers: [container({ image, ...fields })],
      });
      const owner = await site.run("owner", spec("right"));
      await agent.stop();
      await agent.start();
      const imageId = Object.keys(JSON.parse(await host.sh("cat /var/lib/limpet/images.json")).pulled).at(-1);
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
