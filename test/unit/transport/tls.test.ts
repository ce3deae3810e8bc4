/** Real handshakes on loopback. The certificates' dates stand in for a wrong clock. */
import "reflect-metadata";
import { describe, expect, test } from "bun:test";
import { KeyObject, X509Certificate } from "node:crypto";
import { createServer } from "node:tls";
import { AsnConvert } from "@peculiar/asn1-schema";
import { GeneralName, GeneralSubtree, GeneralSubtrees, NameConstraints } from "@peculiar/asn1-x509";
import * as x509 from "@peculiar/x509";
import { verifyChain } from "../../../src/pki/chain.ts";
import { TrustedTime } from "../../../src/pki/trusted-time.ts";
import { realClock } from "../../../src/system/clock.ts";
import { connectDespiteClock } from "../../../src/transport/clock-diagnosis.ts";
import { realNetwork } from "../../../src/transport/real-network.ts";
import { listen } from "../../support/ports.ts";

const YEAR = 365 * 86_400_000;
const years = (from, to) => ({
  notBefore: new Date(Date.now() + from * YEAR),
  notAfter: new Date(Date.now() + to * YEAR),
});
const ALGORITHM = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };
const { keyCertSign, digitalSignature, cRLSign } = x509.KeyUsageFlags;
const usage = (flags) => new x509.KeyUsagesExtension(flags, true);
const purpose = (name) => new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage[name]]);
const isCa = (yes, pathLength) => new x509.BasicConstraintsExtension(yes, pathLength, true);
const named = (value) => new x509.SubjectAlternativeNameExtension([{ type: "dns", value }]);
function constrained(kind, base) {
  const subtrees = new GeneralSubtrees([new GeneralSubtree({ base: new GeneralName(base) })]);
  return new x509.Extension("2.5.29.30", true, AsnConvert.serialize(new NameConstraints({ [kind]: subtrees })));
}
const onlyFor = (dNSName) => constrained("permittedSubtrees", { dNSName });
const CA = [isCa(true), usage(keyCertSign)];
const SERVER = [usage(digitalSignature), purpose("serverAuth"), named("api.test")];

/** `chain` is what its holder presents: the certificate and its issuers, without the root. */
async function make(name, issuer, extensions, dates, keys) {
  keys ??= await crypto.subtle.generateKey(ALGORITHM, true, ["sign", "verify"]);
  const certificate = await x509.X509CertificateGenerator.create({
    ...{ subject: `CN=${name}`, issuer: `CN=${issuer?.name ?? name}`, extensions, ...dates },
    ...{ signingAlgorithm: ALGORITHM, publicKey: keys.publicKey, signingKey: (issuer?.keys ?? keys).privateKey },
  });
  const pem = `${certificate.toString("pem")}\n`;
  const key = KeyObject.from(keys.privateKey).export({ type: "pkcs8", format: "pem" });
  return { name, keys, pem, key, issuer, chain: pem + (issuer?.issuer ? issuer.chain : "") };
}

const node = await make("node", undefined, [], years(-1, 1));

/** Dials as the agent does, and says what came of it and which credentials the server got. */
async function dial(
  leaf,
  ca,
  { floorMs = 0, synchronised = false, doubted = false, maxVersion, pair = true, time } = {},
) {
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
  time ??= new TrustedTime(clock, floorMs);
  if (doubted) time.doubtClock();
  const access = {
    endpoint: { server: url, serverName: "api.test", ca: ca.pem, insecure: false },
    pair: pair ? { certificatePem: node.pem, keyPem: node.key } : undefined,
    headers: { authorization: "Bearer secret" },
  };
  const { signal } = new AbortController();
  let outcome = "connected";
  try {
    const connection = await connectDespiteClock(
      realNetwork(clock),
      clock,
      access,
      { stepTimeoutMs: 30_000, time },
      signal,
    );
    await connection.send({ method: "GET", path: "/", headers: {}, kind: "call" }, signal);
    connection.forceClose(new Error("done"));
  } catch (error) {
    outcome = error.problem?.code ?? String(error);
  }
  await new Promise((resolve) => server.close(resolve));
  return { outcome, got };
}

const CONNECTED = { outcome: "connected", got: ["certificate", "token"] };
const refused = (outcome = "server-untrusted") => ({ outcome, got: [] });

// With the clock right, the TLS library alone judges: so each verdict below is also that library's own.
describe.each([
  ["right", years(-1, 1)],
  ["decades behind", years(50, 51)],
  ["years ahead", years(-11, -10)],
])("with a clock that is %s", (_, dates) => {
  const ca = (name, issuer, extensions = CA) => make(name, issuer, extensions, dates);
  const server = (issuer, extensions = SERVER) => make("server", issuer, extensions, dates);
  const direct = async (rootExtensions, extensions) => {
    const root = await ca("root", undefined, rootExtensions);
    return [await server(root, extensions), root];
  };
  const below = async (rootExtensions, extensions) => {
    const root = await ca("root", undefined, rootExtensions);
    return [await server(await ca("intermediate", root, extensions)), root];
  };

  test.each([
    ["that the CA signed", () => direct()],
    ["below an intermediate CA", () => below()],
    ["below as many CAs as the root allows", () => below([isCa(true, 1), usage(keyCertSign)])],
    ["whose CA has no root in the file", async () => below().then(([leaf]) => [leaf, leaf.issuer])],
    ["whose own certificate is the trusted one", () => server().then((leaf) => [leaf, leaf])],
    ["within its CA's name constraints", () => direct([...CA, onlyFor("api.test")])],
  ])("a server %s is trusted", async (_, build) => {
    expect(await dial(...(await build()))).toEqual(CONNECTED);
  });

  test.each([
    ["that signed itself", async () => [await server(), await ca("root")]],
    ["of a foreign CA", async () => [await server(await ca("other")), await ca("root")]],
    ["of a foreign CA with the trusted one's name", async () => [await server(await ca("root")), await ca("root")]],
    [
      "that presents its foreign root",
      async () => direct().then(async ([leaf, root]) => [{ ...leaf, chain: leaf.pem + root.pem }, await ca("root")]),
    ],
    [
      "that presents a true intermediate which did not sign it",
      async () => {
        const [[real, root], [forged]] = [await below(), await below()];
        return [{ ...forged, chain: forged.pem + real.issuer.pem }, root];
      },
    ],
    ["signed by a node's certificate", () => below(CA, [usage(digitalSignature), purpose("clientAuth")])],
    ["signed by a certificate with no extensions", () => below(CA, [])],
    ["signed by a certificate that says it is no CA", () => below(CA, [isCa(false), usage(keyCertSign)])],
    ["signed by a CA whose key may not sign certificates", () => below(CA, [isCa(true), usage(cRLSign)])],
    ["signed by a CA for clients only", () => below(CA, [...CA, purpose("clientAuth")])],
    ["below more CAs than the root allows", () => below([isCa(true, 0), usage(keyCertSign)])],
    ["with a client's certificate", () => direct(CA, [purpose("clientAuth"), named("api.test")])],
    [
      "with an unknown critical extension",
      () => direct(CA, [...SERVER, new x509.Extension("1.2.3.4", true, new Uint8Array([5, 0]))]),
    ],
    ["outside its CA's name constraints", () => direct([...CA, onlyFor("other.test")])],
    ["outside an intermediate's name constraints", () => below(CA, [...CA, onlyFor("other.test")])],
  ])("a server %s is refused, and gets no credential", async (_, build) => {
    const built = await build();
    for (const doubted of [false, true]) {
      expect(await dial(...built, { doubted })).toEqual(
        refused(expect.stringMatching(/^(server-untrusted|tls-failed)$/)),
      );
    }
  });

  test("a server of another name is refused, and gets no credential", async () => {
    const built = await direct(CA, [named("other.test")]);
    for (const doubted of [false, true])
      expect(await dial(...built, { doubted })).toEqual(refused("server-name-mismatch"));
  });

  test("an impostor cannot get the client's certificate by offering only TLS 1.2", async () => {
    const { outcome, got } = await dial(await server(await ca("other")), await ca("root"), { maxVersion: "TLSv1.2" });
    expect([outcome === "connected", got]).toEqual([false, []]);
  });

  test("a token works over TLS 1.2", async () => {
    expect(await dial(...(await direct()), { maxVersion: "TLSv1.2", pair: false })).toEqual({
      ...CONNECTED,
      got: ["token"],
    });
  });
});

describe("dates", () => {
  const dialWith = async (caDates, dates, options) => {
    const root = await make("root", undefined, CA, caDates);
    return dial(await make("server", root, SERVER, dates), root, options);
  };
  const floorIn = (count) => ({ floorMs: Date.now() + count * YEAR });

  test("are strict while the kernel says that the clock is synchronised", async () => {
    for (const doubted of [false, true]) {
      const options = { synchronised: true, doubted };
      expect(await dialWith(years(-20, 60), years(50, 51), options)).toEqual(refused("clock-wrong"));
      expect(await dialWith(years(-20, 60), years(-11, -10), options)).toEqual(refused());
    }
  });

  test("that fail with a server that has only TLS 1.2 are named, and the clock is tried again", async () => {
    const options = {
      maxVersion: "TLSv1.2",
      time: new TrustedTime({ ...realClock(), isSynchronised: () => false }, 0),
    };
    expect(await dialWith(years(-1, 60), years(50, 51), options)).toEqual(refused("clock-wrong"));
    expect(await dialWith(years(-1, 60), years(-1, 1), options)).toEqual(CONNECTED);
  });

  test("a floor that is too high does not outrank a synchronised clock", async () => {
    expect(await dialWith(years(-1, 1), years(-1, 1), { synchronised: true, ...floorIn(5) })).toEqual(CONNECTED);
  });

  test("a server or a CA that expired before the floor is refused", async () => {
    expect(await dialWith(years(-20, 20), years(-11, -10), floorIn(-10.1))).toEqual(CONNECTED);
    expect(await dialWith(years(-20, 20), years(-11, -10), floorIn(-9.9))).toEqual(refused());
    expect(await dialWith(years(-20, -10), years(-11, 5), floorIn(-9.9))).toEqual(refused());
  });

  test("so is one that a clock which is behind takes for valid", async () => {
    expect(await dialWith(years(-1, 9), years(-1, 1), floorIn(2))).toEqual(refused());
  });

  test("a chain that is never valid as a whole is refused", async () => {
    expect(await dialWith(years(10, 20), years(30, 31))).toEqual(refused());
  });

  test("of a CA that was renewed with its key, the newer certificate counts", async () => {
    const old = await make("root", undefined, CA, years(-20, -10));
    const renewed = await make("root", undefined, CA, years(-11, 60), old.keys);
    const leaf = await make("server", old, SERVER, years(50, 51));
    expect(await dial(leaf, { pem: old.pem + renewed.pem }, floorIn(0))).toEqual(CONNECTED);
  });
});

describe("a chain by itself", () => {
  async function verify(caExtensions, extensions, name) {
    const root = await make("root", undefined, [...CA, ...caExtensions], years(1, 2));
    const leaf = await make("server", root, extensions, years(1, 2));
    return () => verifyChain([new X509Certificate(leaf.pem)], root.pem, "server", name);
  }

  test("is refused if its key may not be used for TLS", async () => {
    expect(await verify([], [usage(cRLSign)], "api.test")).toThrow("may not be used for TLS");
  });

  test.each([
    [{ dNSName: "corp.test" }, ["corp.test", "API.corp.test", "a.corp.test."], ["evilcorp.test", "corp.test.evil"]],
    [{ dNSName: ".corp.test" }, ["a.corp.test"], ["acorp.test"]],
    [{ iPAddress: "10.1.0.0/16" }, ["10.1.200.3"], ["10.2.0.1", "fd00::1"]],
    [{ iPAddress: "fd00::/8" }, ["fd12::1"], ["fe80::1", "10.1.0.1"]],
  ])("is held to the name constraint %j", async (base, inside, outside) => {
    for (const name of [...inside, ...outside]) {
      const [allows, forbids] = inside.includes(name) ? ["permitted", "excluded"] : ["excluded", "permitted"];
      expect(await verify([constrained(`${allows}Subtrees`, base)], SERVER, name), name).not.toThrow();
      expect(await verify([constrained(`${forbids}Subtrees`, base)], SERVER, name), name).toThrow("may not vouch");
    }
  });
});

test.each([{}, { doubted: true }])(
  "either of two CAs with one name verifies the server, and no third does (%j)",
  async (options) => {
    const [old, next, third] = await Promise.all([1, 2, 3].map(() => make("kubernetes", undefined, CA, years(-1, 1))));
    // The dialer tries each alone in the file's order, so both orders are needed for the wrong one to come first.
    for (const pem of [old.pem + next.pem, next.pem + old.pem]) {
      const outcomes = [];
      for (const signer of [old, next, third]) {
        outcomes.push(await dial(await make("api", signer, SERVER, years(-1, 1)), { pem }, options));
      }
      expect(outcomes).toEqual([CONNECTED, CONNECTED, refused()]);
    }
  },
);
