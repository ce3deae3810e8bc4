/** State folders that released versions wrote; see test/fixtures/pods/write.ts. */
import { describe, expect, test } from "bun:test";
import { join } from "node:path";
import { RuntimeClient } from "../../../../src/cri/client.ts";
import { realClock } from "../../../../src/system/clock.ts";
import { Host } from "../../../support/host.ts";
import { BUSYBOX } from "../../../support/images.ts";
import { agentOptions, staying } from "../../../support/pods.ts";
import { lacksRoot } from "../../../support/tools.ts";

const FIXTURES = join(import.meta.dir, "../../../fixtures/pods");
const { signal } = new AbortController();

/** Starts sandboxes and containers with the names, labels and annotations that the released version gave them. */
async function startAsReleased(host, made) {
  const runtime = new RuntimeClient(host.containerd.socket, realClock());
  const call = (method, request) => runtime.call(method, request, signal);
  const uidOf = ({ labels }) => labels["io.kubernetes.pod.uid"];
  for (const sandbox of made.filter(({ kind }) => kind === "sandbox")) {
    const sandboxConfig = { ...sandbox, linux: { cgroupParent: `/kubepods/besteffort/pod${uidOf(sandbox)}` } };
    const { id: sandboxId } = await call("RunPodSandbox", { config: sandboxConfig });
    const main = made.find((it) => it.kind === "container" && uidOf(it) === uidOf(sandbox));
    const config = { ...main, image: { image: BUSYBOX }, command: staying() };
    await call("StartContainer", await call("CreateContainer", { sandboxId, config, sandboxConfig }));
  }
  runtime.close();
}

describe.skipIf(lacksRoot("released state")).concurrent("the pods that a released version stored", () => {
  const OUTPUTS = {
    files: "stored-textstored-bytesstored-secretrun run ca.crt",
    variables: "stored-text stored-secret 10.96.0.77",
    hardware: "/data",
  };

  test.each(["0.1.0", "0.2.0"])(
    "run on after an upgrade from %s, and return whole after a reboot with no network",
    async (version) => {
      const { nodeName, namespace, config, made } = await Bun.file(join(FIXTURES, `${version}.json`)).json();
      const names = made.filter(({ kind }) => kind === "sandbox").map(({ metadata }) => metadata.name);
      await using host = await Host.start();
      await host.sh(`mkdir /var/lib/limpet /var/lib/data; tar -xzf ${FIXTURES}/${version}.tar.gz -C /var/lib/limpet`);
      await startAsReleased(host, made);
      const tasks = await host.containerd.tasks();

      const agent = await host.startAgent(undefined, { ...agentOptions(config), name: nodeName });
      const untilStored = () =>
        agent.until("every pod to run and be stored", async () => {
          const { pods } = await agent.status();
          const running = pods.filter(({ ready, offline }) => ready && offline.starts);
          return running.length === names.length && pods;
        });
      expect(await untilStored()).toContainEqual(expect.objectContaining({ name: "done", phase: "Succeeded" }));
      expect(await host.containerd.tasks()).toEqual(tasks);
      expect(JSON.stringify((await agent.status()).problems)).not.toMatch(/checkpoint|pod-/);
      expect(await host.sh("grep -l -e stored-text -e 10.96.0.77 /var/lib/limpet/checkpoint/* || true")).toBe("");

      await host.reboot();
      await agent.start();
      await untilStored();
      for (const name of names) {
        const log = `/var/log/pods/${namespace}_${name}_*/main/1.log`;
        expect(await agent.until(`${name} to print`, () => host.sh(`cut -d' ' -f4- ${log}`))).toBe(OUTPUTS[name]);
      }
      expect((await host.containerd.tasks()).size).toBe(tasks.size);
    },
    180_000,
  );
});
