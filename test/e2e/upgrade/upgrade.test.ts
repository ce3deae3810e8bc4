import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { generateKeyPairSync, sign } from "node:crypto";
import { readdir, readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:net";
import { join } from "node:path";
import { version } from "../../../package.json";
import { binary, limpet } from "../../support/agent.ts";
import { nodePath } from "../../support/api.ts";
import { tempDir } from "../../support/cleanup.ts";
import { Cluster } from "../../support/cluster.ts";
import { WrongClock } from "../../support/device.ts";
import { Network } from "../../support/network.ts";
import { Authority } from "../../support/pki.ts";
import { freePort, listen } from "../../support/ports.ts";
import { Child, plainEnv, run } from "../../support/process.ts";
import { Relay } from "../../support/relay.ts";
import {
  amended,
  fileEnding,
  makeRelease,
  NEXT_VERSION,
  nextBinary,
  OWN_PLATFORM,
  RELEASE_KEY,
  RELEASE_PUBLIC_KEY,
  WebServer,
} from "../../support/releases.ts";
import { SystemdBox } from "../../support/systemd-box.ts";
import { DEBIAN_PACKAGES, debianPackages, lacksRoot } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const release = await makeRelease([await binary()]);
const [DELTA, WHOLE] = [fileEnding(release, ".delta"), fileEnding(release, ".zst")];
const next = await readFile(await nextBinary());
const keyFile = join(tempDir("key"), "release.pub");
await writeFile(keyFile, RELEASE_PUBLIC_KEY);

const flipped = (bytes, at) => Buffer.from(bytes).fill(bytes[at] ^ 1, at, at + 1);
const both = (harm) => ({ [DELTA]: harm(release[DELTA]), [WHOLE]: harm(release[WHOLE]) });
const withoutDelta = amended(release, ({ platforms }) => {
  platforms[OWN_PLATFORM].downloads[1].base = "0".repeat(64);
});

async function download(from, { folder = tempDir("download"), key = keyFile, ...options } = {}) {
  const path = join(folder, "limpet");
  const result = await limpet(["upgrade", "--from", from, "--key", key, "--download-only", path], options);
  const got = await readFile(path).catch(() => undefined);
  return { ...result, folder, isNext: got?.equals(next) ?? false, left: await readdir(folder) };
}

const FETCHED = { exitCode: 0, stderr: "", isNext: true, left: ["limpet"] };
const refused = (why, left = []) => ({ exitCode: 1, stderr: expect.stringMatching(why), left });

describe("upgrade --download-only", () => {
  test("takes the delta for the running binary, and the result runs", async () => {
    using server = await WebServer.start(release);
    const result = await download(server.url);
    expect(result).toMatchObject({ ...FETCHED, stdout: expect.not.stringContaining("\r") });
    expect(server.downloads.map(({ file }) => file)).toEqual([DELTA]);
    expect((await run([join(result.folder, "limpet"), "--version"])).stdout).toContain(NEXT_VERSION);
  });

  test.each([
    ["is from another binary", withoutDelta],
    ["is not on the server", { ...release, [DELTA]: undefined }],
    ["is damaged", { ...release, [DELTA]: flipped(release[DELTA], 5000) }],
    ["is cut short", { ...release, [DELTA]: release[DELTA].subarray(0, 5000) }],
  ])("takes the whole file if the delta %s", async (_, files) => {
    using server = await WebServer.start(files);
    expect(await download(`${server.url}/release.json`)).toMatchObject(FETCHED);
    expect(server.downloads.at(-1).file).toBe(WHOLE);
  });

  test("the whole file is an ordinary .zst file", () => {
    expect(Buffer.from(Bun.zstdDecompressSync(release[WHOLE])).equals(next)).toBe(true);
  });

  const stranger = generateKeyPairSync("ed25519").privateKey;
  const manifest = release["release.json"];
  test.each([
    ["another key's signature", { "release.json.sig": sign(null, manifest, stranger) }, /not signed by the key/],
    ["a changed manifest", { "release.json": Buffer.from(`${manifest} `) }, /not signed by the key/],
    ["an empty signature", { "release.json.sig": Buffer.alloc(0) }, /not signed by the key/],
    ["no signature", { "release.json.sig": undefined }, /release.json.sig: the server answered 404/],
    ["an endless manifest", { "release.json": Buffer.alloc(1 << 20) }, /over the limit/],
    ["an older version", amended(release, (it) => Object.assign(it, { version: "0.0.9" })), /older than/],
    [
      "a pre-release of this version",
      amended(release, (it) => Object.assign(it, { version: `${version}-rc.1` })),
      /older/,
    ],
    ["a later format", amended(release, (it) => Object.assign(it, { format: 2 })), /format is not/],
    [
      "another platform alone",
      amended(release, (it) =>
        Object.assign(it, { platforms: { [`${OWN_PLATFORM}-musl`]: it.platforms[OWN_PLATFORM] } }),
      ),
      /and this device needs linux-/,
    ],
    [
      "a file outside its folder",
      amended(release, (it) => Object.assign(it.platforms[OWN_PLATFORM].downloads[1], { file: "../x" })),
      /downloads.1.file/,
    ],
  ])("refuses %s before it downloads anything", async (_, files, why) => {
    using server = await WebServer.start({ ...release, ...files });
    expect(await download(server.url)).toMatchObject(refused(why));
    expect(server.downloads).toEqual([]);
  });

  test.each([
    ["changed", both((bytes) => flipped(bytes, 5000)), /not the file that was signed/],
    ["shorter", both((bytes) => bytes.subarray(0, 5000)), /shorter than/],
    ["longer", both((bytes) => Buffer.concat([bytes, Buffer.alloc(9)])), /longer than/],
    [
      "signed, but gives another binary",
      amended(release, (it) => Object.assign(it.platforms[OWN_PLATFORM], { sha256: "0".repeat(64) })),
      /not the one that was signed/,
    ],
  ])("leaves nothing of a download that is %s", async (_, files, why) => {
    using server = await WebServer.start({ ...release, ...files });
    expect(await download(server.url)).toMatchObject(refused(why));
  });

  test.each([
    ["interim replies", "", "HTTP/1.1 102 Processing\r\n\r\n".repeat(1000)],
    ["chunk extensions", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", `1;${"x".repeat(8000)}\r\na\r\n`],
  ])("gives up a server that sends endless %s", async (_, head, filler) => {
    let sentBytes = 0;
    const server = createServer((socket) => {
      const pour = () => {
        do sentBytes += filler.length;
        while (socket.write(filler));
      };
      socket.on("error", () => {}).on("drain", pour);
      socket.once("data", () => socket.write(head, pour));
    });
    const result = await download(`http://127.0.0.1:${await listen(server)}/`).finally(() => server.close());
    expect(result).toMatchObject(refused(/far more than the file/));
    // Most of that is what the two sockets' buffers hold.
    expect(sentBytes).toBeLessThan(40e6);
  });

  test("refuses another machine's binary that was released under this platform's name", async () => {
    const path = join(tempDir("other"), "limpet");
    await writeFile(path, flipped(next.subarray(0, 4096), 18));
    using server = await WebServer.start(
      await makeRelease([], { binaries: { [OWN_PLATFORM]: { path, previous: [] } } }),
    );
    expect(await download(server.url)).toMatchObject(refused(/not for linux-/));
  });

  test("has nothing to do for its own version", async () => {
    using server = await WebServer.start(amended(release, (it) => Object.assign(it, { version })));
    expect(await download(server.url)).toMatchObject({
      exitCode: 0,
      stdout: `limpet ${version} is up to date.\n`,
      left: [],
    });
  });

  test("resumes cut downloads, and gets no byte twice", async () => {
    using server = await WebServer.start(release);
    server.cuts = [1000, 0, 20_000];
    expect(await download(server.url)).toMatchObject(FETCHED);
    expect(server.downloads.map(({ headers }) => headers.range)).toEqual([
      undefined,
      "bytes=1000-",
      "bytes=1000-",
      "bytes=21000-",
    ]);
  });

  test("finishes from a server without Range requests, and gives up before that costs many copies", async () => {
    using server = await WebServer.start(release);
    Object.assign(server, { hasRanges: false, cuts: [20_000, 1000] });
    expect(await download(server.url)).toMatchObject(FETCHED);
    server.cuts = Array.from({ length: 20 }, (_, at) => release[DELTA].length - 100 + at);
    expect(await download(server.url)).toMatchObject({ exitCode: 1, isNext: false });
    expect(server.cuts.length).toBe(14);
  });

  test("goes on where a killed run stopped, and starts again if that part has been damaged", async () => {
    using server = await WebServer.start(release);
    const folder = tempDir("download");
    server.intercept = (request, response) =>
      request.url.endsWith(".delta") && response.writeHead(200).write(release[DELTA].subarray(0, 9000)) !== undefined;
    const args = ["upgrade", "--from", server.url, "--key", keyFile, "--download-only", join(folder, "limpet")];
    const killed = new Child([await binary(), ...args], { env: plainEnv() });
    const part = await until("a part", async () =>
      (await readdir(folder)).find((it) => Bun.file(join(folder, it)).size === 9000),
    );
    await killed.stop();
    const damaged = tempDir("download");
    await writeFile(join(damaged, part), Buffer.alloc(9000));
    server.intercept = () => false;
    for (const each of [folder, damaged]) expect(await download(server.url, { folder: each })).toMatchObject(FETCHED);
    expect(server.downloads.slice(1).map(({ headers }) => headers.range)).toEqual([
      "bytes=9000-",
      "bytes=9000-",
      undefined,
    ]);
  });

  test("follows a redirect, sends a login to its own server alone, and never shows it", async () => {
    using files = await WebServer.start(release);
    using front = await WebServer.start({});
    front.intercept = ({ url }, response) => response.writeHead(302, { location: new URL(url, files.url).href }).end();
    const from = front.url.replace("//", "//edge:s3cret%21@");
    expect(await download(from)).toMatchObject(FETCHED);
    const logins = ({ requests }) => [...new Set(requests.map(({ headers }) => headers.authorization))];
    expect([logins(front), logins(files)]).toEqual([[`Basic ${btoa("edge:s3cret!")}`], [undefined]]);
    front.intercept = ({ url }, response) => response.writeHead(302, { location: url }).end();
    const { stdout, stderr } = await download(from);
    expect(stderr).toContain("answered 302");
    expect(stdout + stderr).not.toContain("s3cret");
  });

  test.each([
    ["a private key", RELEASE_KEY.export({ type: "pkcs8", format: "pem" }), /private key/],
    [
      "an RSA key",
      generateKeyPairSync("rsa", { modulusLength: 1024 }).publicKey.export({ type: "spki", format: "pem" }),
      /not Ed25519/,
    ],
    ["nothing", "", /no PEM public key/],
  ])("names a key file that holds %s", async (_, text, why) => {
    const key = join(tempDir("key"), "wrong.pub");
    await writeFile(key, text);
    const { exitCode, stderr } = await download("http://127.0.0.1:1/", { key });
    expect([exitCode, stderr.includes(key), why.test(stderr)]).toEqual([2, true, true]);
  });

  test("takes any key of a file that has several, as Windows saves it", async () => {
    using server = await WebServer.start(release);
    const key = join(tempDir("key"), "two.pub");
    const retired = generateKeyPairSync("ed25519").publicKey.export({ type: "spki", format: "pem" });
    await writeFile(key, `\ufeff${retired}${RELEASE_PUBLIC_KEY}`.replaceAll("\n", "\r\n"));
    expect(await download(server.url, { key })).toMatchObject(FETCHED);
  });

  test("does not put the binary in the place of a pipe or a device", async () => {
    const folder = tempDir("download");
    await run(["mkfifo", join(folder, "pipe")]);
    using server = await WebServer.start(release);
    for (const path of [join(folder, "pipe"), join(folder, "missing/")]) {
      const result = await limpet(["upgrade", "--from", server.url, "--key", keyFile, "--download-only", path]);
      expect(result).toMatchObject({ exitCode: 2, stderr: expect.stringContaining("Name a file") });
    }
  });

  test("shows its progress on a terminal", async () => {
    using server = await WebServer.start(release);
    let shown = "";
    const args = ["upgrade", "--from", server.url, "--key", keyFile, "--download-only", join(tempDir(), "limpet")];
    const terminal = { data: (_, bytes) => (shown += Buffer.from(bytes)) };
    expect(await Bun.spawn([await binary(), ...args], { env: plainEnv(), terminal }).exited).toBe(0);
    await until("the progress line", () => /\r.*100% +\S+ \S+ of /.test(shown), { explain: () => shown });
  });

  describe.skipIf(lacksRoot("upgrades through a proxy, and with a wrong clock"))("as root", () => {
    let ca, pair, NODE_EXTRA_CA_CERTS;

    beforeAll(async () => {
      ca = await Authority.create("web");
      pair = await ca.issue("CN=web", { hosts: ["127.0.0.1", "0.0.0.0"] });
      NODE_EXTRA_CA_CERTS = join(tempDir("ca"), "ca.crt");
      await writeFile(NODE_EXTRA_CA_CERTS, ca.cert);
    });

    test("HTTPS works in 1970 and years ahead, and a foreign signer is refused all the same", async () => {
      using server = await WebServer.start(release, pair);
      for (const { env } of [await WrongClock.in1970(), await WrongClock.at("+15y")]) {
        expect(await download(server.url, { env: { ...env, NODE_EXTRA_CA_CERTS } })).toMatchObject(FETCHED);
        expect(await download(server.url, { env })).toMatchObject(refused(/not signed by the trusted CA/));
      }
    });

    test("HTTP and HTTPS go through a proxy that tunnels to one port only", async () => {
      await debianPackages(...DEBIAN_PACKAGES.proxies);
      using plain = await WebServer.start(release);
      using secure = await WebServer.start(release, pair);
      const [port, config] = [await freePort(), join(tempDir("proxy"), "conf")];
      await writeFile(
        config,
        `Port ${port}\nListen 127.0.0.1\nLogLevel Info\nBasicAuth edge word\nConnectPort ${secure.port}\n`,
      );
      const proxy = new Child(["tinyproxy", "-d", "-c", config]);
      await until("the proxy", () => proxy.output.includes("Accepting connections"), { explain: () => proxy.output });
      const url = `http://edge:word@127.0.0.1:${port}`;
      for (const server of [plain, secure]) {
        // The unspecified address reaches this machine, and unlike loopback it is not exempt from the proxy.
        const from = server.url.replace("127.0.0.1", "0.0.0.0");
        const env = { http_proxy: url, HTTPS_PROXY: url, NODE_EXTRA_CA_CERTS };
        expect(await download(from, { env })).toMatchObject(FETCHED);
      }
      await proxy.stop();
      expect(proxy.output).toContain(`GET http://0.0.0.0:${plain.port}/limpet/${DELTA}`);
      expect(proxy.output).toContain(`CONNECT 0.0.0.0:${secure.port}`);
    });
  });
});

describe.skipIf(lacksRoot("upgrades under systemd")).concurrent("under systemd", () => {
  const INSTALLED = "/usr/local/bin/limpet";
  const HISTORY = "/usr/local/lib/limpet/upgrade/history.json";
  let network, cluster;

  beforeAll(async () => {
    network = await Network.create();
    cluster = await Cluster.start({ network });
  }, 600_000);

  afterAll(async () => {
    await cluster?.stop();
    await network?.stop();
  });

  /** A Ready device with the timer, whose link to the cluster can be broken apart from that to the releases. */
  async function fleetDevice(files = release, { wasRunning = false } = {}) {
    const stack = new AsyncDisposableStack();
    const server = stack.use(await WebServer.start(files));
    const relay = stack.use(await Relay.start(cluster));
    for (const { port } of [server, relay]) await network.publish(port);
    const box = stack.use(await SystemdBox.start({ network }));
    await box.copy(await binary(), "/root/limpet");
    await box.write("/etc/limpet/release.pub", RELEASE_PUBLIC_KEY);
    const from = `http://${network.address}:${server.port}/limpet/`;
    await box.must(["/root/limpet", ...cluster.joinArgs().with(1, `${network.address}:${relay.port}`)]);
    const untilReady = () => box.must([INSTALLED, "wait", "--ready", "--timeout=90s"]);
    if (wasRunning) await box.must(["/root/limpet", "install"]).then(untilReady);
    await box.write("/etc/limpet/config.yaml", `upgrade:\n  from: ${from}\n  key: release.pub\n`);
    await box.must(["/root/limpet", "install"]);
    await untilReady();
    return {
      ...{ box, server, relay, untilReady, [Symbol.asyncDispose]: () => stack.disposeAsync() },
      check: (...flags) => box.run([INSTALLED, "upgrade", "--unattended", ...flags]),
      runs: async () => (await box.must([`/proc/${await box.show("limpet", "MainPID")}/exe`, "--help"])).split(" ")[1],
      history: async () => JSON.parse(await box.must(["cat", HISTORY])).release,
      untilLabel: (wanted) =>
        until(
          `the label ${wanted}`,
          async () => (await cluster.api.get(nodePath(box.name))).metadata.labels["limpet/failed-upgrade"] === wanted,
        ),
    };
  }

  const heldBack = (why) => ({ exitCode: 0, stdout: expect.stringMatching(why) });

  test("the timer's service upgrades within the rollout, and leaves a device that was taken back by hand", async () => {
    await using device = await fleetDevice(amended(release, (it) => Object.assign(it, { rolloutPercent: 0 })));
    const { box, server } = device;
    expect(await box.systemctl("is-enabled", "limpet-upgrade.timer")).toBe("enabled");
    expect(await box.show("limpet-upgrade.timer", "SubState")).toBe("waiting");
    // A device that boots with the same wrong date each time never reaches a date on the calendar.
    expect(await box.show("limpet-upgrade.timer", "NextElapseUSecMonotonic")).not.toMatch(/^(0|infinity)$/);
    expect(await device.check()).toMatchObject(heldBack(/for 0% of the fleet/));
    expect(server.downloads).toEqual([]);

    server.files = release;
    await box.systemctl("start", "limpet-upgrade.service");
    expect(await box.journal("limpet-upgrade")).toContain(`Upgraded from ${version} to ${NEXT_VERSION}.`);
    expect([await device.runs(), server.downloads.map(({ file }) => file)]).toEqual([NEXT_VERSION, [DELTA]]);
    expect(await box.must(["ls", "-A", join(HISTORY, "..")])).toBe("history.json\n");
    expect(await device.check()).toMatchObject(heldBack(/up to date/));

    await box.must(["/usr/local/lib/limpet/previous", "install"]);
    expect(await device.check()).toMatchObject(heldBack(/taken back from it by hand/));
    await box.write("/etc/limpet/release.pub", "<html>");
    expect(await box.run([INSTALLED, "install"])).toMatchObject({
      exitCode: 0,
      stderr: expect.stringMatching(/release.pub.*no PEM public key/),
    });
    await box.write("/etc/limpet/config.yaml", `upgrade:\n  from: ${server.url}\n`);
    expect((await box.run([INSTALLED, "install"])).stderr).toContain("needs upgrade.key");
    expect(await box.must(["find", "/etc/systemd/system", "-name", "limpet-upgrade*"])).toBe("");
  }, 300_000);

  test("a version that fails by itself is undone, shows on the Node and is not tried again, behind a proxy", async () => {
    await using device = await fleetDevice();
    const { box, server, relay } = device;
    await debianPackages(...DEBIAN_PACKAGES.proxies);
    const [port, config] = [await freePort(), join(tempDir("proxy"), "conf")];
    await writeFile(config, `Port ${port}\nListen ${network.address}\n`);
    const proxy = new Child(network.wrap(["tinyproxy", "-d", "-c", config]));
    await using _ = { [Symbol.asyncDispose]: () => proxy.stop() };
    await network.sh(`nft 'add table ip direct
      add chain ip direct input { type filter hook input priority 0; }
      add rule ip direct input ip saddr ${box.wire.address} tcp dport { ${relay.port}, ${server.port} } reject with tcp reset'`);
    const url = `http://${network.address}:${port}`;
    await box.write("/etc/proxy", `HTTP_PROXY=${url}\n`);
    await box.write(
      "/etc/systemd/system/limpet.service.d/proxy.conf",
      `[Service]\nEnvironment=HTTPS_PROXY=${url}\nEnvironmentFile=/etc/proxy\n`,
    );
    await box.systemctl("daemon-reload");
    await box.systemctl("restart", "limpet");
    await device.untilReady();
    await box.write("/etc/launch", `! limpet --version | grep -qF ${NEXT_VERSION} || exit 1; exec limpet`);
    await box.write(
      "/etc/systemd/system/limpet.service.d/bad.conf",
      "[Service]\nExecStart=\nExecStart=/bin/sh /etc/launch\n",
    );
    expect(await device.check("--timeout=12s")).toMatchObject({
      exitCode: 1,
      stderr: expect.stringContaining("was undone"),
    });
    expect([await device.runs(), await device.history()]).toMatchObject([version, { state: "failed" }]);
    expect(await device.check()).toMatchObject(heldBack(/it has failed on this device/));
    expect(server.downloads.length).toBe(1);
    await device.untilLabel(NEXT_VERSION);
    await until("an Event", async () =>
      (await cluster.api.events(box.name)).some(({ reason }) => reason === "UpgradeFailed"),
    );

    await box.must(["rm", "/etc/systemd/system/limpet.service.d/bad.conf"]);
    expect(await box.run([INSTALLED, "upgrade"])).toMatchObject({ exitCode: 0 });
    await device.untilLabel(undefined);
  }, 300_000);

  test("a trial that an outage spoils is tried again with no new download, and none begins while the node is not Ready", async () => {
    // A rollback brings back the config with which the agent was last Ready, which must be one that has the timer.
    await using device = await fleetDevice(release, { wasRunning: true });
    const { box, server, relay } = device;
    const pid = await box.show("limpet", "MainPID");
    const checked = device.check("--timeout=12s");
    await until("the trial", async () => (await box.show("limpet", "MainPID")) !== pid, { intervalMs: 20 });
    await relay.refuse();
    await box.systemctl("restart", "limpet");
    expect(await checked).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("could not be reached") });
    expect(await box.must(["ls", "/etc/systemd/system/timers.target.wants"])).toContain("limpet-upgrade.timer");
    expect(await device.check()).toMatchObject(heldBack(/not known to be Ready/));
    await relay.heal();
    await device.untilReady();
    expect(await device.check()).toMatchObject({ exitCode: 0 });
    expect([await device.runs(), server.downloads.length]).toEqual([NEXT_VERSION, 1]);
  }, 300_000);

  test("trials that are lost are given up after the third, and an installer that dies is undone at once", async () => {
    await using device = await fleetDevice();
    const { box } = device;
    const onTrial = async () => {
      const checked = device.check().catch(() => {});
      await until("the trial", async () => (await device.runs()) === NEXT_VERSION, { intervalMs: 50 });
      return { checked };
    };
    const { checked } = await onTrial();
    const installer = await box.must(["pgrep", "-f", "^/usr/local/lib/limpet/upgrade/limpet install"]);
    await box.must(["kill", "-KILL", installer.trim()]);
    expect(await checked).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("was killed") });
    for (const _ of [2, 3]) {
      await device.untilReady();
      expect(await device.runs()).toBe(version);
      await onTrial();
      await box.powerCut();
      await box.boot();
    }
    await device.untilReady();
    expect(await device.check()).toMatchObject(heldBack(/3 trials were lost, the last because the device went off/));
    await device.untilLabel(NEXT_VERSION);
  }, 300_000);

  test("a full disk and a bad file leave the agent alone, show as a problem, and cost few downloads", async () => {
    await using device = await fleetDevice({ ...release, ...both((bytes) => bytes.subarray(0, 5000)) });
    const { box, server } = device;
    const pid = await box.show("limpet", "MainPID");
    await box.must([
      "sh",
      "-ec",
      `mkdir -p ${join(HISTORY, "..")}; mount -t tmpfs -o size=100m,mode=755 none ${join(HISTORY, "..")}`,
    ]);
    expect(await device.check()).toMatchObject({
      exitCode: 1,
      stderr: expect.stringContaining("the disk is too full"),
    });
    expect(server.downloads).toEqual([]);
    await box.must(["umount", join(HISTORY, "..")]);
    for (let day = 0; day < 8; day++) expect((await device.check()).exitCode).toBe(1);
    expect(server.downloads.filter(({ file, headers }) => file === WHOLE && !headers.range).length).toBe(4);
    await until("the problem", async () => /upgrade-check-failed/.test((await box.run([INSTALLED, "status"])).stdout));

    // As a binary for a newer C library does, this one ends with 1 before it has done anything.
    const binaries = { [OWN_PLATFORM]: { path: Bun.which("false"), previous: [] } };
    server.files = await makeRelease([], { binaries });
    expect(await device.check()).toMatchObject({ exitCode: 1, stderr: expect.stringContaining("does not run") });
    expect(await device.check()).toMatchObject(heldBack(/it has failed on this device/));
    await box.must([INSTALLED, "install"]);
    expect(await box.show("limpet", "MainPID")).toBe(pid);

    const faults = [];
    for (let day = 0; day < 3; day++) {
      await device.check("--from=http://127.0.0.1:1/");
      faults.push(JSON.parse(await box.must(["cat", HISTORY])).fault);
    }
    expect(faults).toEqual([undefined, undefined, expect.stringContaining("127.0.0.1:1")]);
  }, 300_000);
});
