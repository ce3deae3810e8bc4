/** A site that works with no cloud. */
import { expect } from "bun:test";
import { server } from "../../support/device-network.ts";
import { staying } from "../../support/pods.ts";
import { RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";

export async function network(story: Story): Promise<void> {
  const device = await story.device();
  const { guest, cluster } = device;
  const noToken = { automountServiceAccountToken: false };
  const heard = "cat /run/heard/reply 2>/dev/null || true";
  const untilHeard = (): Promise<unknown> =>
    device.until("the client to hear the broker", async () => (await guest.sh(heard)) === "broker");

  await story.step("a broker and its client talk by name, and the forecast says that they would offline", async () => {
    await device.setUp("limpet", `${RUNS_PODS}podNetwork: device\n`);
    const spec = { selector: { app: "broker" }, ports: [{ port: 1883, targetPort: "web" }] };
    await cluster.api.create("/api/v1/namespaces/default/services", { metadata: { name: "broker" }, spec });
    const [broker] = server("broker", { readinessProbe: { tcpSocket: { port: "web" } } }).containers;
    const { metadata } = await device.createPod("broker", broker, noToken);
    await cluster.api.patch(`/api/v1/namespaces/default/pods/${metadata.name}`, {
      metadata: { labels: spec.selector },
    });
    const command = staying("until wget -qO /heard/reply http://broker:1883; do sleep 1; done");
    const volumes = [{ name: "heard", hostPath: { path: "/run/heard", type: "DirectoryOrCreate" } }];
    await device.createPod(
      "client",
      { command, volumeMounts: [{ name: "heard", mountPath: "/heard" }] },
      { ...noToken, volumes },
    );
    await untilHeard();
    await device.until("the forecast to be yes", async () => {
      const { pods, problems } = await device.status();
      return pods.filter(({ offline }) => offline.survives).length === 2 && problems.length === 0;
    });
  });

  await story.step("they talk again after a power cut with no uplink", async () => {
    await guest.cutPower();
    await guest.setOnline(false);
    await guest.boot();
    await untilHeard();
    expect((await device.status()).ready).toBe(false);
    return `the agent has ${(await device.memoryMib("RssAnon")).toFixed(1)} MiB of RssAnon`;
  });

  await story.step("back online, --once reaches the agent's DNS from a test pod", async () => {
    await guest.setOnline(true);
    await device.untilReady();
    expect(await guest.sh("limpet --once")).toMatch(/and the agent's DNS.*All checks passed/s);
  });
}
