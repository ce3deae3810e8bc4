/** Poweroffs and reboots, with pods that write down what happens to them. */
import { expect } from "bun:test";
import { condition, type Json, nodePath } from "../../support/api.ts";
import { addClaim } from "../../support/claims.ts";
import { container, isReady, mainStatus, Site } from "../../support/pods.ts";
import { RUNS_PODS } from "../device.ts";
import type { Story } from "../story.ts";

const DATA = "/srv/data";
const NAMES = ["app", "job", "once", "critical"];

/** Each line of the diary is the device's uptime, a pod's name and a word. */
function noting(name: string, word: string): string {
  return `echo $(cut -d' ' -f1 /proc/uptime) ${name} ${word} >>/data/diary`;
}

function diarist(name: string, onTerm: string, fields: Json = {}, first = ":"): Json {
  const script = `trap "${noting(name, "term").replace("$", "\\$")}; ${onTerm}" TERM
    ${first} && ${noting(name, "start")}; while :; do sleep 3600 & wait; done`;
  return container({ command: ["sh", "-c", script], volumeMounts: [{ name: "data", mountPath: "/data" }], ...fields });
}

export async function shutdown(story: Story): Promise<void> {
  const device = await story.device();
  const { guest, cluster } = device;
  await device.setUp("limpet", `${RUNS_PODS}devices: {example.com/disk: [/dev/vdb]}\n`);
  const site = await Site.create(cluster, guest);
  const diary = async (): Promise<Record<string, number>> => {
    const lines = (await guest.sh(`cat ${DATA}/diary`)).split("\n").filter(Boolean);
    return Object.fromEntries(lines.map((line) => [line.replace(/^\S+ /, ""), Number.parseFloat(line)]));
  };
  const untilStarted = (names: string[]): Promise<unknown> =>
    device.until(`${names} to start`, async () => {
      const seen = await diary();
      return names.every((name) => seen[`${name} start`]);
    });
  const clearDiary = (): Promise<string> => guest.sh(`: >${DATA}/diary`);
  const runs = (): Promise<string[]> =>
    Promise.all(NAMES.map(async (name) => mainStatus(await site.get(name)).containerID));
  const expectOrderly = async (): Promise<string> => {
    const seen = await diary();
    const after = (earlier: string, later: string): number =>
      (seen[later] ?? Number.NaN) - (seen[earlier] ?? Number.NaN);
    expect(after("app hook", "app term")).toBeGreaterThan(3);
    expect(after("job term", "critical term")).toBeGreaterThan(10);
    // The app ignores SIGTERM, and has 20 s of the 300 that it asks for.
    expect(after("app hook", "critical term")).toBeWithin(10, 30);
    return `critical pods got SIGTERM ${after("app hook", "critical term").toFixed(0)} s after the first hook`;
  };

  await story.step("pods run on a local volume, and one that is not privileged reads a disk", async () => {
    await guest.sh(`mkdir -p ${DATA}; touch ${DATA}/diary`);
    const volumes = [await addClaim(site, "data", { local: { path: DATA } })];
    const shared = { volumes, tolerations: [{ operator: "Exists" }], automountServiceAccountToken: false };
    const lifecycle = { preStop: { exec: { command: ["sh", "-c", `${noting("app", "hook")}; sleep 3`] } } };
    const resources = { limits: { "example.com/disk": 1 } };
    const specs: Record<string, Json> = {
      job: { restartPolicy: "OnFailure", securityContext: { runAsUser: 1000, fsGroup: 2000 } },
      once: { restartPolicy: "Never" },
      critical: { priorityClassName: "system-node-critical" },
      app: {
        terminationGracePeriodSeconds: 300,
        containers: [diarist("app", ":", { lifecycle, resources }, "head -c 1 /dev/vdb")],
      },
    };
    for (const [name, spec] of Object.entries(specs)) {
      await site.create(name, { ...shared, containers: [diarist(name, "exit 0")], ...spec });
      await untilStarted([name]);
    }
    for (const name of NAMES) await device.until(`${name} to be Ready`, async () => isReady(await site.get(name)));
  });

  await story.step("stopping and starting the service leaves them alone", async () => {
    const before = await runs();
    await clearDiary();
    await guest.sh("systemctl stop limpet; systemctl start limpet");
    await device.untilReady();
    expect([await diary(), await runs(), await device.problems()]).toEqual([{}, before, []]);
  });

  await story.step("a poweroff marks the Node not ready, and fails only the pod that may not restart", async () => {
    await guest.shutDown("poweroff");
    const ready = condition(await cluster.api.get(nodePath(guest.name)), "Ready");
    expect([ready.status, ready.message]).toEqual(["False", "node is shutting down"]);
    const phases = await Promise.all(NAMES.map(async (name) => (await site.get(name)).status.phase));
    expect(phases).toEqual(["Running", "Running", "Failed", "Running"]);
  });

  await story.step("with no network they return, having stopped in order", async () => {
    await guest.setOnline(false);
    await guest.boot();
    await untilStarted(["app", "job", "critical"]);
    expect(await diary()).not.toContainKey("once start");
    return expectOrderly();
  });

  await story.step("a reboot with no network goes the same way, and the cluster then has them Ready", async () => {
    await clearDiary();
    const startedMs = performance.now();
    await guest.shutDown("reboot");
    const seconds = (performance.now() - startedMs) / 1000;
    await guest.setOnline(true);
    await guest.boot();
    for (const name of ["app", "job", "critical"]) {
      await device.until(`${name} to be Ready in its third run`, async () => {
        const pod = await site.get(name);
        return isReady(pod) && mainStatus(pod).restartCount === 2;
      });
    }
    await device.untilReady();
    expect(await device.problems()).toEqual([]);
    return `${await expectOrderly()}, and the device was down in ${seconds.toFixed(0)} s`;
  });

  await story.step("a poweroff while the service is stopped does not pass for a Job's success", async () => {
    await guest.sh("systemctl stop limpet");
    await clearDiary();
    // systemd would wait 90 s for the containers that ignore SIGTERM.
    await guest.sh(`printf '[Scope]\\nTimeoutStopSec=5s\\n' >/etc/systemd/system/cri-containerd-.scope.d/brief.conf
      systemctl daemon-reload`);
    await guest.shutDown("poweroff");
    await guest.boot();
    await untilStarted(["job"]);
    expect(await diary()).toContainKey("job term");
  });
}
