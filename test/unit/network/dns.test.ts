import { expect, test } from "bun:test";
import { connect } from "node:net";
import { decode, encode } from "dns-packet";
import * as fc from "fast-check";
import { framed, messagesOf } from "../../../src/network/dns/framing.ts";
import { listen } from "../../../src/network/dns/listener.ts";
import { respond } from "../../../src/network/dns/responder.ts";
import { Upstream } from "../../../src/network/dns/upstream.ts";
import { realClock } from "../../../src/system/clock.ts";
import { parsePodCidr } from "../../../src/values/cidr.ts";
import { freePort } from "../../support/ports.ts";
import { localPod, service } from "./examples.ts";

const SERVICES = [
  service("web", { clusterIPs: ["10.96.0.5", "fd00::5"] }),
  service("set", { clusterIPs: ["None"] }),
  service("none", { clusterIPs: ["None"], selector: { app: "b" } }),
  service("alias", { clusterIPs: [], externalName: "web.site.svc.cluster.local" }),
  service("loop", { clusterIPs: [], externalName: "loop.site.svc.cluster.local" }),
];
const PODS = [localPod(2, { hostname: "first", subdomain: "set" }), localPod(3), localPod(4, { isReady: false })];
const query = (name, type = "A", id = 7) => encode({ type: "query", id, flags: 0x100, questions: [{ name, type }] });

function parts(zone = {}) {
  const services = new Map(SERVICES.map((each) => [`site/${each.metadata.name}`, each]));
  return {
    zone: () => ({ domain: "cluster.local", ranges: [parsePodCidr("172.16.213.0/24")], services, pods: PODS, ...zone }),
    upstream: { ask: async () => encode({ type: "response", flags: 5 }), searches: async () => ["lan"] },
    onService: async () => {},
  };
}

const shown = ({ data }) => (data.target ? `${data.target}:${data.port}` : String(data));
const SVC = "site.svc.cluster.local";

// The stand-in for the device's name server refuses all, so REFUSED means relayed.
test.each([
  [`web.${SVC}`, "A", "NOERROR 10.96.0.5"],
  [`WeB.${SVC}`, "AAAA", "NOERROR fd00::5"],
  [`web.${SVC}`, "MX", "NOERROR"],
  [`_web._tcp.web.${SVC}`, "SRV", `NOERROR web.${SVC}:80`],
  [`_web._udp.web.${SVC}`, "SRV", "NXDOMAIN"],
  ["5.0.96.10.in-addr.arpa", "PTR", `NOERROR web.${SVC}`],
  [`5${".0".repeat(29)}.d.f.ip6.arpa`, "PTR", `NOERROR web.${SVC}`],
  [`set.${SVC}`, "A", "NOERROR 172.16.213.2 172.16.213.3"],
  [`first.set.${SVC}`, "A", "NOERROR 172.16.213.2"],
  [`_web._tcp.set.${SVC}`, "SRV", `NOERROR first.set.${SVC}:8080 172-16-213-3.set.${SVC}:8080`],
  ["2.213.16.172.in-addr.arpa", "PTR", `NOERROR first.set.${SVC}`],
  ["9.213.16.172.in-addr.arpa", "PTR", "NXDOMAIN"],
  [`none.${SVC}`, "A", "NXDOMAIN"],
  [`alias.${SVC}`, "A", `NOERROR web.${SVC} 10.96.0.5`],
  ["172-16-213-2.site.pod.cluster.local", "A", "NOERROR 172.16.213.2"],
  ["dns-version.cluster.local", "TXT", "NOERROR 1.1.0"],
  [SVC, "A", "NOERROR"],
  [`example.com.${SVC}`, "A", "NXDOMAIN"],
  [`web.${SVC}.lan`, "A", "NXDOMAIN"],
  ["example.com", "A", "REFUSED"],
  ["1.2.0.192.in-addr.arpa", "PTR", "REFUSED"],
])("%s %s gives %s", async (name, type, expected) => {
  const { rcode, answers } = decode(await respond(query(name, type), "udp", parts()));
  expect([rcode, ...answers.map(shown)].join(" ")).toBe(expected);
});

test("a name is not denied before the Services are known", async () => {
  expect(decode(await respond(query(`web.${SVC}`), "udp", parts({ services: undefined }))).rcode).toBe("SERVFAIL");
});

test("an alias of itself ends", async () => {
  expect((await respond(query(`loop.${SVC}`), "tcp", parts())).length).toBeLessThan(1000);
});

test("a long reply is cut and marked over UDP, and whole over TCP", async () => {
  const many = parts({ pods: Array.from({ length: 100 }, (_, at) => localPod(at + 2)) });
  const cut = await respond(query(`set.${SVC}`), "udp", many);
  expect([cut.length <= 512, decode(cut).flag_tc, decode(cut).answers.length > 0]).toEqual([true, true, true]);
  expect(decode(await respond(query(`set.${SVC}`), "tcp", many)).answers).toHaveLength(100);
});

test("a damaged query gets a small reply or none", async () => {
  const damage = fc.array(fc.tuple(fc.nat(43), fc.nat(255)), { maxLength: 4 });
  const property = fc.asyncProperty(damage, fc.nat(60), async (changes, length) => {
    const bytes = query(`web.${SVC}`);
    for (const [at, byte] of changes) bytes[at] = byte;
    expect((await respond(bytes.subarray(0, length), "udp", parts()))?.length ?? 0).toBeLessThanOrEqual(512);
  });
  await fc.assert(property, { seed: 1, numRuns: 1000 });
});

async function serve(answer, signal) {
  const port = await freePort();
  await listen({ ip: "127.0.0.1", port }, answer, realClock(), signal);
  return port;
}

function upstreamOf(servers, port, signal, ownAddresses = []) {
  const disk = { read: async () => Buffer.from(servers.map((ip) => `nameserver ${ip}\n`).join("")) };
  return new Upstream({ system: { clock: realClock(), disk }, resolvConf: "file", ownAddresses, signal, port });
}

test.each(["udp", "tcp"])(
  "over %s the relay passes a dead server, keeps the answer, and never asks itself",
  async (transport) => {
    const stop = new AbortController();
    let asked = 0;
    const port = await serve((bytes, over) => {
      asked++;
      return respond(bytes, over, parts());
    }, stop.signal);
    const upstream = upstreamOf(["127.0.0.2", "127.0.0.1"], port, stop.signal);
    for (const id of [1, 2])
      expect(decode(await upstream.ask(query(`web.${SVC}`, "A", id), transport))).toMatchObject({
        id,
        answers: [{ data: "10.96.0.5" }],
      });
    expect(
      await upstreamOf(["127.0.0.1"], port, stop.signal, ["127.0.0.1"]).ask(query("a"), transport),
    ).toBeUndefined();
    expect(asked).toBe(1);
    stop.abort();
  },
);

test("queries that come in one TCP segment are all answered, and one over the limit ends the connection", async () => {
  const stop = new AbortController();
  const socket = connect(await serve((bytes, over) => respond(bytes, over, parts()), stop.signal), "127.0.0.1");
  socket.write(Buffer.concat([framed(query(SVC, "A", 1)), framed(query(SVC, "A", 2)), Buffer.from([255, 255])]));
  const ids = await Array.fromAsync(messagesOf(socket, 65_535), (reply) => decode(reply).id);
  expect(ids).toEqual([1, 2]);
  stop.abort();
});

test("the event loop has a turn between any two queries of a burst", async () => {
  const [stop, address] = [new AbortController(), { ip: "127.0.0.1", port: await freePort() }];
  const { promise: done, resolve } = Promise.withResolvers();
  const turnsSeen = [];
  let turns = 0;
  const count = () => stop.signal.aborted || setImmediate(count, turns++);
  const note = async () => void (turnsSeen.push(turns) === 50 && resolve());
  await listen(address, note, realClock, stop.signal);
  const caller = await Bun.udpSocket({});
  count();
  for (let id = 0; id < 50; id++) caller.send(query("cluster.local", "A", id), address.port, address.ip);
  await done;
  stop.abort();
  caller.close();
  expect(new Set(turnsSeen).size).toBe(50);
});
