/** The same server and kubeconfig, for kubectl and for limpet with a right and a wrong clock. */
import { describe, expect, test } from "bun:test";
import { join } from "node:path";
import { createServer } from "node:tls";
import * as fc from "fast-check";
import { sequence } from "../../../src/pki/der.ts";
import { toPem } from "../../../src/pki/pem.ts";
import { Agent } from "../../support/agent.ts";
import * as x from "../../support/chains.ts";
import { tempDir } from "../../support/cleanup.ts";
import { WrongClock } from "../../support/device.ts";
import { listen } from "../../support/ports.ts";
import { plainEnv, run } from "../../support/process.ts";
import { lacksRoot, program } from "../../support/tools.ts";

const { CA, SERVER, USAGE, issue, dns, names } = x;
// Go's rules have changed over the years, so this takes the pinned kubectl and not one on the path.
const kubectl = await program("kubectl", { env: { ...process.env, PATH: "" } });
const node = issue("system:node:edge", undefined, { years: [-1, 30] });

/** Which of the three clients sent its certificate or its token. */
async function whoTrusts({ leaf, ca, name = "api.corp.test", maxVersion, ecdhCurve, caFiles = {}, said = {} }) {
  let gotCredential = false;
  const options = {
    cert: leaf.chain,
    key: leaf.key,
    requestCert: true,
    rejectUnauthorized: false,
    maxVersion,
    ecdhCurve,
  };
  const server = createServer(options, (socket) => {
    gotCredential ||= Boolean(socket.getPeerCertificate()?.subject);
    socket.on("error", () => {});
    socket.on("data", (request) => {
      gotCredential ||= request.includes("Bearer");
      socket.end("HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
    });
  });
  const url = `https://127.0.0.1:${await listen(server)}`;
  const user = { "client-certificate-data": btoa(node.pem), "client-key-data": btoa(node.key), token: "secret" };
  const kubeconfig = JSON.stringify({
    clusters: [
      { name: "c", cluster: { server: url, "certificate-authority-data": ca && btoa(ca), "tls-server-name": name } },
    ],
    users: [{ name: "u", user }],
    contexts: [{ name: "c", context: { cluster: "c", user: "u" } }],
    "current-context": "c",
  });
  const device = await Agent.prepare(undefined, { name: "edge", kubeconfig });
  const env = {};
  for (const [variable, pem] of Object.entries(caFiles)) {
    env[variable] = join(tempDir("ca"), "ca.crt");
    await Bun.write(env[variable], pem);
  }
  const clients = {
    kubectl: () => run([kubectl, `--kubeconfig=${device.kubeconfigFile}`, "get", "--raw=/"], { env: plainEnv(env) }),
    limpet: () => device.run(["--once"], { env }),
    limpetIn1970: async () => device.run(["--once"], { env: { ...env, ...(await WrongClock.in1970()).env } }),
  };
  const verdicts = {};
  for (const [client, call] of Object.entries(clients)) {
    gotCredential = false;
    said[client] = await call();
    verdicts[client] = gotCredential;
  }
  server.close();
  return verdicts;
}

const all = (verdict) => ({ kubectl: verdict, limpet: verdict, limpetIn1970: verdict });
const ca = (...more) => ({ extensions: [...CA, ...more] });
const server = (...list) => ({ extensions: [names(...list)] });

/** Shapes from the root down to the server. */
function chain(...shapes) {
  const issued = [];
  for (const [at, shape] of shapes.entries()) {
    const extensions = at === shapes.length - 1 ? SERVER : CA;
    issued.push(issue(`level ${at}`, issued.at(-1), { extensions, ...shape }));
  }
  return { leaf: issued.at(-1), ca: issued[0].pem, issued };
}
const changed = (built, change) => ({ ...built, ...change(...built.issued) });
const ALL_OF_IPV6 = x.ip(...Array(32).fill(0));

const API = dns("api.corp.test");

const crossSigned = () =>
  changed(chain({}, {}, {}), (_, middle, leaf) => {
    const copy = issue(middle.name, issue("other root", undefined, ca()), { ...ca(), key: middle.privateKey });
    return { leaf: { ...leaf, chain: leaf.pem + copy.pem + middle.pem } };
  });

/** A sound chain, and beside it a certificate that no path needs. */
const withSpare = (shape) =>
  changed(chain({}, {}), (_, leaf) => ({ leaf: { ...leaf, chain: leaf.pem + issue("spare", undefined, shape).pem } }));
const withCaIn = (variable) => changed(chain({}, {}), (root) => ({ ca: undefined, caFiles: { [variable]: root.pem } }));
const UNKNOWN_CRITICAL = x.extension("1.2.3.4", Buffer.from([5, 0]), true);

const TRUSTED = {
  "of a CA in the system's store, if the kubeconfig names none": () => withCaIn("SSL_CERT_FILE"),
  "that also sends a certificate with an unknown critical extension": () => withSpare(ca(UNKNOWN_CRITICAL)),
  "with a P-521 key": () => chain({}, { key: "P-521" }),
  "with an Ed25519 key": () => chain({}, { key: "ed25519" }),
  "that exchanges keys only on P-521": () => ({ ...chain({}, {}), ecdhCurve: "P-521" }),
  "that has only P-521 and TLS 1.2": () => ({
    ...chain({ key: "P-521" }, { key: "P-521" }),
    ecdhCurve: "P-521",
    maxVersion: "TLSv1.2",
  }),
  "that the CA signed": () => chain({}, {}),
  "below two intermediate CAs, sent in the wrong order": () =>
    changed(chain({}, {}, {}, {}), (_, a, b, leaf) => ({ leaf: { ...leaf, chain: leaf.pem + a.pem + b.pem } })),
  "whose CA has no root in the file": () => changed(chain({}, {}, {}), (_, middle) => ({ ca: middle.pem })),
  "whose own certificate is the trusted one": () => chain({}),
  "of the second of two CAs with one name": () =>
    changed(chain({}, {}), (root) => ({ ca: chain({}, {}).ca + root.pem })),
  "of a root of version 1": () => chain({ version: 1 }, {}),
  "of a root that signed itself with SHA-1": () => chain({ hash: "sha1" }, {}),
  "of RSA, P-384 and Ed25519 CAs": () => chain({ key: 1024 }, { key: "P-384" }, { key: "ed25519" }, {}),
  "whose intermediate CA has an expired copy in the file": () =>
    changed(chain({}, {}, {}), (root, { name, privateKey }) => ({
      ca: issue(name, root, { ...ca(), key: privateKey, years: [-20, -10] }).pem + root.pem,
    })),
  "with an IPv4 address, of a CA that excludes all of IPv6": () => ({
    ...chain(ca(x.exclude(ALL_OF_IPV6)), server(x.ip(127, 0, 0, 1))),
    name: "127.0.0.1",
  }),
  "below critical policy constraints that it meets": () =>
    chain({}, ca(x.requirePolicy(0), x.policy("1.2.3")), { extensions: [...SERVER, x.policy("1.2.3")] }),
  "whose CA maps the policy that it demands": () =>
    chain({}, ca(x.requirePolicy(0), x.policy("1.2.3"), x.mapPolicy("1.2.3", "1.2.4")), {
      extensions: [...SERVER, x.policy("1.2.4")],
    }),
  "for any purpose, like its CA": () =>
    chain({}, ca(x.purpose("any")), { extensions: [x.purpose("any"), names(dns("api.corp.test"))] }),
  "with a wildcard": () => chain({}, server(dns("*.CORP.test"))),
  "of a CA whose constraint on subjects is not critical": () => chain(ca(x.permit(x.directory("other"), false)), {}),
  "whose cross-signed CA comes first under another root": () => crossSigned(),
  "whose cross-signed CA comes first under another root, over TLS 1.2": () => ({
    ...crossSigned(),
    maxVersion: "TLSv1.2",
  }),
  "whose CA follows a damaged one in the file": () =>
    changed(chain({}, {}), (root) => ({ ca: toPem("CERTIFICATE", Buffer.from("damaged")) + root.pem })),
  "with its IPv4 address in 16 bytes": () => ({
    ...chain({}, server(x.ip(...Array(10).fill(0), 255, 255, 127, 0, 0, 1))),
    name: "127.0.0.1",
  }),
  "that has only TLS 1.2": () => ({ ...chain({}, ca(x.purpose("any")), {}), maxVersion: "TLSv1.2" }),
};

const REFUSED = {
  "of a CA that only NODE_EXTRA_CA_CERTS names": () => withCaIn("NODE_EXTRA_CA_CERTS"),
  "that also sends a malformed certificate": () => withSpare({ serial: 200 }),
  "of another CA with the same name": () => ({ ...chain({}, {}), ca: chain({}, {}).ca }),
  "of another CA, that has only TLS 1.2": () => ({ ...chain({}, {}), ca: chain({}, {}).ca, maxVersion: "TLSv1.2" }),
  "that sends its own foreign root": () =>
    changed(chain({}, {}), (root, leaf) => ({ leaf: { ...leaf, chain: leaf.pem + root.pem }, ca: chain({}, {}).ca })),
  "that sends a true intermediate CA which did not sign it": () =>
    changed(chain({}, {}, {}), (_, middle) => {
      const forged = chain({}, {}, {}).leaf;
      return { leaf: { ...forged, chain: forged.pem + middle.pem } };
    }),
  "with only a common name": () => changed(chain({}, {}), (root) => ({ leaf: issue("api.corp.test", root) })),
  "with a partial wildcard": () => chain({}, server(dns("a*.corp.test"))),
  "with a wildcard for two labels": () => chain({}, server(dns("*.test"))),
  "with the name hidden in another": () => chain({}, server(dns("evil.test, DNS:api.corp.test"))),
  "with its address as a DNS name": () => ({ ...chain({}, server(dns("127.0.0.1"))), name: "127.0.0.1" }),
  "signed with SHA-1": () => chain({}, { hash: "sha1" }),
  "signed with SHA-1, that has only TLS 1.2": () => ({ ...chain({}, { hash: "sha1" }), maxVersion: "TLSv1.2" }),
  "below a CA signed with SHA-1": () => chain({ key: 1024 }, { hash: "sha1" }, {}),
  "below a CA with RSA-512": () => chain({}, { key: 512 }, {}),
  "signed by a node's certificate": () => chain({}, { extensions: [x.usage(USAGE.sign)] }, {}),
  "signed by an intermediate of version 1": () => chain({}, { version: 1 }, {}),
  "of a root of version 3 that does not say it is a CA": () =>
    chain({ extensions: [x.usage(USAGE.signCertificates)] }, {}),
  "of a CA whose key may not sign certificates": () => chain({ extensions: [x.isCa(), x.usage(USAGE.signLists)] }, {}),
  "of a root for clients only": () => chain(ca(x.purpose("client")), {}),
  "below more CAs than the root allows": () => chain({ extensions: [x.isCa(true, 0)] }, {}, {}),
  "with an unknown critical extension": () => chain({}, { extensions: [...SERVER, UNKNOWN_CRITICAL] }),
  "with a negative serial number": () => chain({}, { serial: 200 }),
  "that spells its issuer's name another way": () => chain({}, { printableIssuer: true }),
  "with a second name that its CA may not vouch for": () =>
    chain(ca(x.permit(dns("corp.test"))), server(dns("api.corp.test"), dns("evilcorp.test"))),
  "whose wildcard covers a name that its CA excludes": () =>
    chain(ca(x.exclude(dns("api.corp.test"))), server(dns("*.corp.test"))),
  "of a CA with a critical constraint on subjects": () => chain(ca(x.permit(x.directory("level 1"))), {}),
  "without the policy that its CA demands": () => chain({}, ca(x.requirePolicy(0), x.policy("1.2.3")), {}),
  "whose CA excludes its domain with a dot at the end": () => chain({}, ca(x.exclude(dns("corp.test."))), {}),
  "whose CA excludes its address without a mask": () => ({
    ...chain({}, ca(x.exclude(x.ip(127, 0, 0, 1))), server(x.ip(127, 0, 0, 1))),
    name: "127.0.0.1",
  }),
  "whose CA has a mask with holes": () => chain({}, ca(x.exclude(x.ip(10, 0, 0, 0, 255, 0, 255, 0))), {}),
  "whose CA has an empty list of name constraints": () => chain({}, ca(x.extension("2.5.29.30", sequence())), {}),
  "with an excluded name that ends in a dot": () =>
    chain(ca(x.exclude(dns("other.test"))), server(API, dns("a.other.test."))),
  "with a malformed mailbox below name constraints": () =>
    chain(ca(x.permit(dns("corp.test"))), server(API, x.email("nobody"))),
  "with an address in a URI below constraints on URIs": () =>
    chain(ca(x.exclude(x.uri("other.test"))), server(API, x.uri("https://10.0.0.1/"))),
  "with an address of three bytes": () => chain({}, server(API, x.ip(1, 2, 3))),
  "with a name that is not ASCII": () => chain({}, server(API, dns("é.test"))),
  "whose wildcard would stand for a malformed label": () => ({
    ...chain({}, server(dns("*.corp.test"))),
    name: "-a.corp.test",
  }),
  "whose CA allows a negative number of CAs": () => chain({}, { extensions: [x.isCa(true, 255)] }, {}),
  "that expired years ago": () => chain({ years: [-20, 1] }, { years: [-11, -10] }),
};

const maybe = (...choices) => fc.oneof({ weight: 2, arbitrary: fc.constant(undefined) }, fc.constantFrom(...choices));
const extensionsOf = (...parts) => fc.tuple(...parts).map((list) => ({ extensions: list.filter(Boolean) }));
const BASES = [
  ...["corp.test", ".corp.test", "test", "api.corp.test", ".api.corp.test", "other.test"].map(dns),
  x.ip(10, 0, 0, 0, 255, 0, 0, 0),
  ALL_OF_IPV6,
  x.email("corp.test"),
  x.uri(".corp.test"),
];
const MORE_NAMES = [
  dns("a.other.test"),
  x.ip(10, 1, 2, 3),
  x.ip(192, 0, 2, 1),
  x.email("a@corp.test"),
  x.uri("spiffe://a.corp.test/b"),
];
const POLICIES = fc.constantFrom(undefined, ...["1.2.3", "1.2.4", x.ANY_POLICY].map(x.policy));
const SOME_CA = extensionsOf(
  fc.constantFrom(x.isCa(), x.isCa(), x.isCa(true, 1), x.isCa(true, 2)),
  maybe(x.purpose("any"), x.purpose("server")),
  maybe(...BASES.flatMap((base) => [x.permit(base), x.exclude(base)])),
  POLICIES,
  maybe(...[0, 1, 2].flatMap((after) => [x.requirePolicy(after), x.inhibitMapping(after)])),
  maybe(x.mapPolicy("1.2.3", "1.2.4")),
  maybe(x.inhibitAnyPolicy(0), x.inhibitAnyPolicy(1)),
);
const SOME_SERVER = extensionsOf(
  fc.subarray(MORE_NAMES, { maxLength: 2 }).map((more) => names(dns("api.corp.test"), ...more)),
  maybe(x.purpose("any"), x.purpose("server")),
  POLICIES,
);
const CHAINS = Number(process.env.LIMPET_CHAINS ?? 60);

test.skipIf(lacksRoot("wrong clocks"))(
  "unlike kubectl, limpet needs digitalSignature in a server's keyUsage, and says so",
  async () => {
    const said = {};
    const built = chain({}, { key: 2048, extensions: [x.usage(USAGE.encipher), names(API)] });
    expect(await whoTrusts({ ...built, said })).toEqual({ ...all(false), kubectl: true });
    for (const { stdout } of [said.limpet, said.limpetIn1970])
      expect(stdout).toMatch(/keyUsage lacks digitalSignature.*Issue that certificate again/s);
  },
);

describe.skipIf(lacksRoot("wrong clocks"))("like kubectl, limpet", () => {
  test.each(Object.entries(TRUSTED))("trusts a server %s", async (_, build) => {
    expect(await whoTrusts(build())).toEqual(all(true));
  });

  test.each(Object.entries(REFUSED))("sends no credential to a server %s", async (_, build) => {
    expect(await whoTrusts(build())).toEqual(all(false));
  });

  test(
    "judges generated chains",
    async () => {
      const chains = fc.tuple(fc.array(SOME_CA, { minLength: 1, maxLength: 4 }), SOME_SERVER);
      let trusted = 0;
      for (const [cas, leaf] of await fc.sample(chains, { seed: 1, numRuns: CHAINS })) {
        const built = chain(...cas, leaf);
        const verdicts = await whoTrusts(built);
        expect(verdicts, built.leaf.chain + built.ca).toEqual(all(verdicts.kubectl));
        trusted += Number(verdicts.kubectl);
      }
      expect(trusted / CHAINS).toBeWithin(0.25, 0.85);
    },
    5000 * CHAINS,
  );
});
