/** Power cuts at random moments of each kind of work. Each is done once uncut, to learn how long it takes here. */
import { expect } from "bun:test";
import { CSRS, nodePath } from "../../support/api.ts";
import { isReady } from "../../support/pods.ts";
import { type Device, RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";

interface Work {
  prepare?(): Promise<unknown>;
  /** Resolves when the work is over. A power cut may leave it hanging, or make it fail. */
  perform(cut: AbortSignal): Promise<unknown>;
  /** What must hold afterwards, cut or not. It may return a note. */
  check(): Promise<unknown>;
}

const CURRENT_CERTIFICATE = "/var/lib/limpet/pki/kubelet-client-current.pem";

export async function underCuts(story: Story, { guest }: Device, name: string, work: Work): Promise<void> {
  let takesMs = 0;
  await story.step(`${name}, uncut`, async () => {
    await work.prepare?.();
    const startedMs = performance.now();
    await work.perform(new AbortController().signal);
    takesMs = performance.now() - startedMs;
    return work.check();
  });
  for (let round = 0; round < story.cuts; round++) {
    // Each round has its own stretch of the work. The last ones reach past its end, where writes are still unsynced.
    const atMs = 1.3 * takesMs * ((round + story.random()) / story.cuts);
    await story.step(`${name}, cut at ${(atMs / 1000).toFixed(1)} of ${(takesMs / 1000).toFixed(1)} s`, async () => {
      await work.prepare?.();
      const cut = new AbortController();
      const performed = work.perform(cut.signal).catch(() => {});
      await Bun.sleep(atMs);
      await guest.cutPower();
      cut.abort();
      await performed;
      await guest.boot();
      return work.check();
    });
  }
}

function joining(device: Device): Work {
  const { guest, cluster } = device;
  return {
    async prepare(): Promise<void> {
      await guest.sh("systemctl stop limpet; rm -rf /var/lib/limpet/*; sync; systemctl start limpet");
      await cluster.api.delete(nodePath(guest.name));
    },
    perform: () => guest.sh(device.joinCommand),
    async check(): Promise<string> {
      // The token is never stored, so a join that had not finished is run again, as its operator would.
      const joined = (await guest.run("test -e /var/lib/limpet/kubeconfig")).exitCode === 0;
      if (!joined) await guest.sh(device.joinCommand);
      await device.untilReady();
      return joined ? "it had joined" : "joined again";
    },
  };
}

function rotating(device: Device): Work {
  const { guest, cluster } = device;
  const signed = async (): Promise<number> =>
    (await cluster.api.list(CSRS)).filter((it) => it.status.certificate).length;
  let due = "";
  return {
    async prepare(): Promise<void> {
      const dates = { notBefore: new Date(Date.now() - 86_400_000), notAfter: new Date(Date.now() + 3_600_000) };
      const { cert, key } = await cluster.ca.issueNode(guest.name, dates);
      due = cert.trim();
      await guest.sh(`systemctl stop limpet; printf %s '${cert}${key}' >${CURRENT_CERTIFICATE}; sync`);
    },
    async perform(cut): Promise<void> {
      const before = await signed();
      await guest.sh("systemctl start limpet");
      while (!cut.aborted && (await signed()) === before) await Bun.sleep(50);
    },
    async check(): Promise<void> {
      await device.until(
        "a new certificate",
        async () => !(await guest.sh(`cat ${CURRENT_CERTIFICATE}`)).includes(due),
      );
      await device.untilReady();
      await device.untilRunning("resident");
    },
  };
}

function startingPod(device: Device): Work {
  const main = { volumeMounts: [{ name: "ca", mountPath: "/ca" }] };
  const spec = { volumes: [{ name: "ca", configMap: { name: "kube-root-ca.crt" } }] };
  return {
    async perform(cut): Promise<void> {
      await device.createPod("new", main, spec);
      while (!cut.aborted && !isReady(await device.pod("new"))) await Bun.sleep(100);
    },
    async check(): Promise<void> {
      await device.untilReady();
      for (const name of ["resident", "new"]) await device.untilRunning(name);
      expect(await device.exec("new", "cat /ca/ca.crt")).toBe(device.cluster.ca.cert.trim());
      await device.deletePods("new");
    },
  };
}

/** Each upgrade is to the binary that does not run, and brings a config of its own. */
function upgrading(device: Device): Work {
  const { guest } = device;
  const configs: Record<string, string> = { limpet: `${RUNS_PODS}maxPods: 40\n`, next: `${RUNS_PODS}maxPods: 50\n` };
  let target = "next";
  return {
    prepare: () => device.configure(configs[target] ?? ""),
    perform: () => guest.sh(`/media/${target} install --timeout 5m`),
    async check(): Promise<string> {
      await device.untilReady();
      await device.untilRunning("resident");
      expect(await guest.sh("find /etc/systemd/system/*.wants -name 'limpet-rollback*'")).toBe("");
      const runs = await device.runningBinary();
      expect(runs).toBeOneOf(["limpet", "next"]);
      if (runs !== target) return "the previous binary runs";
      expect(await guest.sh("cat /etc/limpet/config.yaml")).toBe(configs[target]?.trim() ?? "");
      target = target === "next" ? "limpet" : "next";
      return "the new binary runs";
    },
  };
}

export async function power(story: Story): Promise<void> {
  const device = await story.device({ binaries: ["next"] });
  await device.setUp();
  await underCuts(story, device, "join", joining(device));
  await device.runPod("resident");
  await underCuts(story, device, "rotation", rotating(device));
  await underCuts(story, device, "a pod's start", startingPod(device));
  await underCuts(story, device, "upgrade", upgrading(device));

  await story.step("a pod whose network's record came back empty can be deleted", async () => {
    await device.guest.sh("truncate --size=0 /var/lib/cni/results/*; sync");
    await device.guest.cutPower();
    await device.guest.boot();
    await device.untilReady();
    await device.deletePods("resident");
    await device.until("its sandbox to go", async () => !(await device.guest.sh("ls /var/lib/cni/results")).trim());
    expect(await device.problems()).toEqual([]);
  });
}
