import { describe, expect, test } from "bun:test";
import { createPrivateKey, X509Certificate } from "node:crypto";
import { rm, stat } from "node:fs/promises";
import { join } from "node:path";
import { realSystem } from "../../../src/system/system.ts";
import { ask, dial, exchange, servedCertificate } from "../../support/callers.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Authority } from "../../support/pki.ts";
import { until } from "../../support/wait.ts";
import { admin, ca, skippingClock, startRig } from "./rig.ts";

const DAY_MS = 86_400_000;
const serialOf = async (rig) => (await servedCertificate(rig.port)).serialNumber;

describe("the self-signed certificate", () => {
  test("names the Node, and is replaced when an address changes or it nears its end", async () => {
    using rig = await startRig();
    const first = await servedCertificate(rig.port);
    expect([first.subjectAltName, first.verify(first.publicKey)]).toEqual(["DNS:edge, IP Address:127.0.0.1", true]);
    rig.ips = ["192.0.2.7", "2001:db8::a:7"];
    rig.clock.skip(1000);
    const second = await servedCertificate(rig.port);
    expect(rig.ips.map((ip) => second.checkIP(ip))).toEqual(rig.ips);
    rig.clock.skip(300 * DAY_MS);
    expect(await serialOf(rig)).toBe(second.serialNumber);
    rig.clock.skip(40 * DAY_MS);
    expect(await serialOf(rig)).not.toBe(second.serialNumber);
    rig.clock.skip(40 * 365 * DAY_MS);
    expect((await servedCertificate(rig.port)).validToDate.getTime()).toBeGreaterThan(rig.clock.wallMs());
  });

  test("that was made with the clock in 1970, or years ahead, is replaced once the clock is set", async () => {
    for (const wrongMs of [0, Date.now() + 3000 * DAY_MS]) {
      let nowMs = wrongMs;
      using rig = await startRig([], { nowMs: () => nowMs });
      const fitsToday = async () => {
        const { validFromDate, validToDate } = await servedCertificate(rig.port);
        return validFromDate < new Date() && new Date() < validToDate;
      };
      expect(await fitsToday()).toBe(false);
      nowMs = Date.now();
      rig.clock.skip(1000);
      expect(await fitsToday()).toBe(true);
    }
  });

  test.each(["before", "after"])(
    "never replaces a pair that somebody put in its place %s it was made",
    async (when) => {
      using rig = await startRig();
      if (when === "after") await serialOf(rig);
      const { cert, key } = await ca.issue("CN=edge.example", { hosts: ["edge.example"] });
      await Bun.write(join(rig.folder, "pki/kubelet.crt"), cert);
      await Bun.write(join(rig.folder, "pki/kubelet.key"), key);
      rig.ips = ["192.0.2.7"];
      rig.clock.skip(1000);
      expect(await serialOf(rig)).toBe(new X509Certificate(cert).serialNumber);
      expect(await Bun.file(join(rig.folder, "pki/kubelet.key")).text()).toBe(key);
    },
  );

  test("gives way to a pair of somebody's own, and to its successor, without a restart", async () => {
    using rig = await startRig();
    await serialOf(rig);
    for (const _ of ["first", "renewed"]) {
      const { cert, key } = await ca.issue("CN=edge.example", { hosts: ["edge.example"] });
      await Bun.write(join(rig.folder, "pki/kubelet.key"), key);
      rig.clock.skip(1000);
      await serialOf(rig);
      await Bun.write(join(rig.folder, "pki/kubelet.crt"), cert);
      rig.clock.skip(1000);
      expect(await serialOf(rig)).toBe(new X509Certificate(cert).serialNumber);
    }
  });

  test("outlasts a restart, and is made again if its files are torn", async () => {
    const folder = tempDir();
    const serialAfterStart = async () => {
      using rig = await startRig([`--cert-dir=${folder}`]);
      return await serialOf(rig);
    };
    const serial = await serialAfterStart();
    expect(await serialAfterStart()).toBe(serial);
    expect((await stat(join(folder, "kubelet.key"))).mode & 0o777).toBe(0o600);
    await Bun.write(join(folder, "kubelet.key"), admin.key);
    expect(await serialAfterStart()).not.toBe(serial);
  });
});

describe("certificate files", () => {
  test("are read again without a restart, and a half-replaced pair changes nothing", async () => {
    const [cert, key] = ["tls.crt", "tls.key"].map((name) => join(tempDir(), name));
    const [old, next] = await Promise.all(
      ["ec", "rsa"].map((keyType) => ca.issue("CN=edge", { hosts: ["edge"], keyType })),
    );
    using rig = await startRig([`--tls-cert-file=${cert}`, `--tls-private-key-file=${key}`]);
    expect(rig.problems.list()[0]?.message).toBe(`cannot use ${cert} (tlsCertFile): no such file or folder`);
    await expect(dial(rig.port)).rejects.toThrow();
    const serialWith = async (certificate, privateKey) => {
      await Promise.all([Bun.write(cert, certificate), Bun.write(key, privateKey)]);
      rig.clock.skip(1000);
      return serialOf(rig);
    };
    const serial = await serialWith(old.cert, old.key);
    const open = await dial(rig.port, admin);
    expect(await serialWith(next.cert, old.key)).toBe(serial);
    expect(rig.problems.list()[0]?.message).toContain("does not belong to the private key");
    expect(await serialWith(next.cert, next.key)).toBe(new X509Certificate(next.cert).serialNumber);
    expect(rig.problems.list()).toEqual([]);
    expect(await exchange(open, "/healthz")).toStartWith("HTTP/1.1 200");
  });

  test("for the client CA replace the cluster's, even while they cannot be read", async () => {
    const [file, other] = [join(tempDir(), "ca.crt"), await Authority.create("other")];
    const callers = [admin, await other.issue("O=admins, CN=admin")];
    using rig = await startRig([`--client-ca-file=${file}`]);
    const statuses = () => Promise.all(callers.map(async (caller) => (await ask(rig.port, "/pods", caller)).status));
    expect(await statuses()).toEqual([401, 401]);
    await Bun.write(file, other.cert);
    rig.clock.skip(1000);
    expect(await statuses()).toEqual([401, 200]);
  });
});

test("a signed certificate that cannot be stored is served, and stored once that is possible", async () => {
  const { cert, key } = await ca.issue("O=system:nodes, CN=system:node:edge", { hosts: ["edge", "127.0.0.1"] });
  const status = { certificate: btoa(cert), conditions: [{ type: "Approved", status: "True" }] };
  const blocked = join(tempDir(), "pki");
  await Bun.write(blocked, "a file in the folder's place");
  using rig = await startRig(["--rotate-server-certificates", `--cert-dir=${blocked}`], {
    api: { call: async () => ({ metadata: {}, status }) },
    system: { ...realSystem(), generateKey: () => createPrivateKey(key) },
  });
  await until("a certificate", () => rig.logged.some((line) => line.includes("serving certificate issued")));
  expect(await serialOf(rig)).toBe(new X509Certificate(cert).serialNumber);
  expect(rig.problems.list()).toMatchObject([{ code: "state-unwritable" }]);
  await rm(blocked);
  await until("the problem to go", () => rig.problems.list().length === 0);
  expect(await Bun.file(join(blocked, "kubelet-server-current.pem")).text()).toContain(cert.trim());
});

test("an issued certificate is renewed once for each bundle whose first CA did not issue it, restarts included", async () => {
  const [next, clientsOnly, folder] = [await Authority.create(), await Authority.create(), tempDir()];
  const pairs = await Promise.all(
    [ca, next, next, next].map((signer) => signer.issueNode("edge", { hosts: ["edge", "127.0.0.1"] })),
  );
  let [bundle, requests, looks] = [[ca], 0, 0];
  const conditions = [{ type: "Approved", status: "True" }];
  const start = async () => {
    const clock = skippingClock();
    const rig = await startRig(["--rotate-server-certificates", `--cert-dir=${folder}`], {
      api: { call: async () => ({ metadata: {}, status: { certificate: btoa(pairs[requests++].cert), conditions } }) },
      system: { ...realSystem(), clock, generateKey: () => createPrivateKey(pairs[requests].key) },
      clusterCa: () => bundle.map(({ cert }) => cert).join(""),
      nodeIps: () => ++looks && ["127.0.0.1"],
      hasOtherIssuer: ({ pair }) =>
        !new X509Certificate(pair.certificatePem).verify(new X509Certificate(bundle[0].cert).publicKey),
    });
    const settlesOn = async (count) => {
      const enough = looks + 60;
      await until("many looks", () => clock.skip(60_000) ?? looks > enough, { intervalMs: 5 });
      expect([requests, await serialOf(rig)]).toEqual([count, new X509Certificate(pairs[count - 1].cert).serialNumber]);
    };
    return { settlesOn, [Symbol.dispose]: rig[Symbol.dispose] };
  };
  {
    using device = await start();
    await device.settlesOn(1);
    bundle = [next, ca];
    await device.settlesOn(2);
    // As in k3s, one CA signs clients and another signs servers.
    bundle = [clientsOnly, next];
    await device.settlesOn(3);
  }
  using device = await start();
  await device.settlesOn(3);
});

test("a clock that is ahead does not renew an issued certificate before the API server has given the date", async () => {
  const { cert, key } = await ca.issueNode("edge", { hosts: ["edge", "127.0.0.1"] });
  const folder = tempDir();
  await Bun.write(join(folder, "kubelet-server-current.pem"), cert + key);
  let [isKnown, looks, requests] = [false, 0, 0];
  using rig = await startRig(["--rotate-server-certificates", `--cert-dir=${folder}`], {
    api: { call: () => new Promise(() => requests++) },
    nowMs: () => Date.now() + 3650 * 86_400_000,
    isDateKnown: () => ++looks && isKnown,
  });
  const after = (what, done) => until(what, () => rig.clock.skip(5000) ?? done());
  await after("a few looks at the date", () => looks > 2 || requests > 0);
  expect(requests).toBe(0);
  isKnown = true;
  await after("the request", () => requests === 1);
});
