/** How a server's dates are judged, in real handshakes. test/e2e/pki/trust.test.ts has all the other rules. */
import { expect, test } from "bun:test";
import { createSecureContext, createServer } from "node:tls";
import { pairOf, parseCertificates } from "../../../src/pki/pem.ts";
import { TrustedTime } from "../../../src/pki/trusted-time.ts";
import { ProblemError } from "../../../src/problems/problem.ts";
import { realClock } from "../../../src/system/clock.ts";
import { dial } from "../../../src/transport/dial/dial.ts";
import { realNetwork } from "../../../src/transport/real-network.ts";
import { CA, issue, SERVER, USAGE, usage } from "../../support/chains.ts";
import { listen } from "../../support/ports.ts";

const node = issue("node", undefined);

/** Dials as the agent does, and says what came of it and which credentials the server got. */
async function tryServer(leaf, ca, { floorInYears = -50, synchronised = false, maxVersion, checkUnexpired } = {}) {
  const got = [];
  const options = { cert: leaf.chain, key: leaf.key, requestCert: true, rejectUnauthorized: false, maxVersion };
  const server = createServer(options, (socket) => {
    if (socket.getPeerCertificate()?.subject) got.push("certificate");
    socket.on("error", () => {});
    socket.on("data", (request) => {
      if (request.includes("Bearer")) got.push("token");
      socket.write(`HTTP/1.1 200 OK\r\ndate: ${new Date().toUTCString()}\r\ncontent-length: 0\r\n\r\n`);
    });
  });
  const url = new URL(`https://127.0.0.1:${await listen(server)}`);
  const clock = { ...realClock(), isSynchronised: () => synchronised };
  const time = new TrustedTime(clock, 0, Date.now() + floorInYears * 365 * 86_400_000);
  const config = {
    endpoint: { server: url, serverName: "api.corp.test", ca, insecure: false },
    pair: { certificatePem: node.pem, keyPem: node.key },
    headers: { authorization: "Bearer secret" },
    checkUnexpired,
  };
  const { signal } = new AbortController();
  let outcome = "connected";
  try {
    const dialOptions = { stepTimeoutMs: 30_000, time };
    const connection = await dial(realNetwork(clock), clock, config, dialOptions, signal);
    await connection.send({ method: "GET", path: "/", headers: {}, kind: "call" }, signal);
    connection.forceClose(new Error("done"));
  } catch (error) {
    outcome = error.problem?.code ?? String(error);
  }
  await new Promise((resolve) => server.close(resolve));
  return { outcome, got };
}

function dialWith(caYears, years, options) {
  const root = issue("root", undefined, { extensions: CA, years: caYears });
  return tryServer(issue("server", root, { extensions: SERVER, years }), root.pem, options);
}

const CONNECTED = { outcome: "connected", got: ["certificate", "token"] };
const refused = (outcome = "server-untrusted") => ({ outcome, got: [] });

test("a synchronised clock judges dates strictly", async () => {
  expect(await dialWith([-20, 60], [50, 51], { synchronised: true })).toEqual(refused("clock-wrong"));
  expect(await dialWith([-20, 60], [-11, -10], { synchronised: true })).toEqual(refused());
});

test("a clock that is before the floor is not believed, though the kernel calls it synchronised", async () => {
  const options = { synchronised: true, floorInYears: 5 };
  expect(await dialWith([-1, 60], [5, 6], options)).toEqual(CONNECTED);
  expect(await dialWith([-1, 60], [-1, 1], options)).toEqual(refused());
});

test("a wrong clock does not keep a certificate from a server that has only TLS 1.2", async () => {
  expect(await dialWith([-1, 60], [50, 51], { maxVersion: "TLSv1.2" })).toEqual(CONNECTED);
});

test("a token that has expired by the end of the dial is not sent, and its socket is closed", async () => {
  const checkUnexpired = () => {
    throw new ProblemError("credential-expired", "it has expired");
  };
  const { outcome, got } = await dialWith([-1, 1], [-1, 1], { checkUnexpired });
  expect([outcome, got.includes("token")]).toEqual(["credential-expired", false]);
});

test("the node's own certificate is refused at once if TLS could not present it", () => {
  const pair = (key) => {
    const { pem, privateKey } = issue("node", undefined, { key, extensions: [usage(USAGE.encipher)] });
    return pairOf(parseCertificates(pem), privateKey);
  };
  expect(() => pair("P-256")).toThrow("keyUsage lacks digitalSignature");
  const { certificatePem: cert, keyPem: key } = pair(2048);
  expect(createSecureContext({ cert, key })).toBeDefined();
});

test("a server or a CA that expired before the floor is refused", async () => {
  expect(await dialWith([-20, 20], [-11, -10], { floorInYears: -10.1 })).toEqual(CONNECTED);
  expect(await dialWith([-20, 20], [-11, -10], { floorInYears: -9.9 })).toEqual(refused());
  expect(await dialWith([-20, -10], [-11, 5], { floorInYears: -9.9 })).toEqual(refused());
});

test("a chain that is never valid as a whole is refused", async () => {
  expect(await dialWith([10, 20], [30, 31])).toEqual(refused());
});

test("of a CA that was renewed with its key, the newer certificate counts", async () => {
  const old = issue("root", undefined, { extensions: CA, years: [-20, -10] });
  const renewed = issue("root", undefined, { extensions: CA, years: [-11, 60], key: old.privateKey });
  const leaf = issue("server", old, { extensions: SERVER, years: [-15, 51] });
  expect(await tryServer(leaf, old.pem + renewed.pem, { floorInYears: 0 })).toEqual(CONNECTED);
});
