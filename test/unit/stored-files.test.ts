/**
 * test/fixtures/device-VERSION holds what that released binary wrote on a throw-away device: after `join`, `install`
 * and a cordon, and for 0.2.0 a second join with a `--root-dir` and a release that failed. Its keys open nothing.
 */
import { describe, expect, test } from "bun:test";
import { X509Certificate } from "node:crypto";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { LastGoodConfig } from "../../src/agent/last-good-config.ts";
import { failureOf, readHistory } from "../../src/agent/upgrade-history.ts";
import { NO_ARGUMENTS, parseArguments } from "../../src/config/arguments.ts";
import { parseKubeconfig } from "../../src/config/kubeconfig.ts";
import { loadSettings, SETTING_FLAGS } from "../../src/config/settings.ts";
import { CertificateStore } from "../../src/identity/store.ts";
import { CaStore } from "../../src/identity/trust/ca-store.ts";
import { CordonMemory } from "../../src/node/cordon-memory.ts";
import { joinCertificates, parseCertificates, parsePublicKeys } from "../../src/pki/pem.ts";
import { TimeFile } from "../../src/pki/time-file.ts";
import { realSystem } from "../../src/system/system.ts";
import { readManifest } from "../../src/upgrade/manifest.ts";

const ROOT = "/var/lib/limpet";

/** A system that reads that device's files at their own paths, and can change none. */
function device(version, replaced = {}) {
  const real = realSystem();
  const inside = (path) => join(import.meta.dir, `../fixtures/device-${version}`, path);
  const disk = {
    read: async (path, maxBytes) =>
      path in replaced ? Buffer.from(replaced[path]) : real.disk.read(inside(path), maxBytes),
    list: (path) => real.disk.list(inside(path)),
  };
  const system = { ...real, disk, env: {}, machine: { hostname: () => "from-dhcp" } };
  return { system, disk, read: (path) => readFile(inside(path)) };
}

describe.each(["0.1.0", "0.2.0"])("what %s stored opens", (version) => {
  const { system, disk, read } = device(version);
  const name = `edge-${version.replaceAll(".", "-")}`;

  test("the config file, with the node's name from its certificate", async () => {
    expect(await loadSettings(NO_ARGUMENTS, system)).toMatchObject({ metered: true, nodeName: name });
  });

  test("the kubeconfig, whose CA issued the stored certificate", async () => {
    const { cluster, user } = parseKubeconfig(`${ROOT}/kubeconfig`, await read(`${ROOT}/kubeconfig`));
    const store = new CertificateStore(disk, `${ROOT}/pki`);
    const { subject, pair } = await store.current();
    expect([cluster.server.hostname, user.pair.key.path, subject]).toEqual([
      "10.77.0.1",
      store.currentPath,
      `system:node:${name}`,
    ]);
    expect(new X509Certificate(pair.certificatePem).verify(parseCertificates(cluster.ca.bytes)[0].publicKey)).toBe(
      true,
    );
    expect(await store.previous()).toHaveLength(1);
  });

  test("node.json", async () => {
    expect((await CordonMemory.load(disk, ROOT, name)).cordoned).toBe(true);
  });
});

describe("what only 0.2.0 stored opens", () => {
  const { system, disk, read } = device("0.2.0");

  test("ca.json", async () => {
    const [first] = parseCertificates(parseKubeconfig("k", await read(`${ROOT}/kubeconfig`)).cluster.ca.bytes);
    const trusted = await new CaStore(disk, ROOT).caFor(joinCertificates([first]));
    expect(parseCertificates(trusted).map(({ subject }) => subject)).toEqual(["CN=kubernetes", "CN=next"]);
  });

  test("time.json", async () => {
    expect((await TimeFile.load(system, ROOT)).storedMs).toBe(Date.parse("2026-12-30T04:56:04Z"));
  });

  test("cluster.json and settings.yaml", async () => {
    const bare = device("0.2.0", { "/etc/limpet/config.yaml": "" }).system;
    expect(await loadSettings(parseArguments(["--root-dir=/srv/limpet"], SETTING_FLAGS), bare)).toMatchObject({
      clusterDNS: ["10.96.0.10"],
      clusterDomain: "cluster.local",
      nodeName: "by-hand",
      maxPods: 7,
      registerWithTaints: [{ key: "a", value: "b", effect: "NoSchedule" }],
    });
  });

  test("the last good config", async () => {
    const damaged = device("0.2.0", { "/etc/limpet/config.yaml": "\n" }).system;
    const env = { LIMPET_LAST_GOOD_CONFIG: `${ROOT}/last-good-config.yaml` };
    expect(await new LastGoodConfig(NO_ARGUMENTS, { ...damaged, env }).start(async (setup) => setup)).toMatchObject({
      refusal: { code: "config-invalid" },
      settings: {
        metered: true,
        nodeLabels: { site: "harbour" },
        caConfigMap: { namespace: "kube-system", name: "limpet-ca" },
        "upgrade.key": "/etc/limpet/release.pub",
      },
    });
  });

  test("the upgrade history, and the release.json that it tells of", async () => {
    const [bytes, signature] = [await read("/srv/releases/release.json"), await read("/srv/releases/release.json.sig")];
    const manifest = readManifest(
      { bytes, signature, where: "" },
      parsePublicKeys(await read("/etc/limpet/release.pub")),
      "",
    );
    expect(manifest).toEqual(JSON.parse(bytes));
    const { release } = await readHistory(disk);
    expect(release).toMatchObject({
      version: manifest.version,
      sha256: manifest.platforms["linux-x64"].sha256,
      trials: 1,
    });
    expect(failureOf(release)).toContain("does not run");
  });
});
