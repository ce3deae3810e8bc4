import { describe, expect, test } from "bun:test";
import { once } from "node:events";
import { connect } from "node:tls";
import { LIMITS } from "../../../src/server/limits.ts";
import { ReviewCache } from "../../../src/server/review-cache.ts";
import { ask, dial, exchange, servedCertificate } from "../../support/callers.ts";
import { Authority } from "../../support/pki.ts";
import { until } from "../../support/wait.ts";
import { admin, ca, startRig } from "./rig.ts";

const statusOf = async (rig, path, asking) => (await ask(rig.port, path, asking)).status;
const guest = await ca.issue("CN=guest");

describe("the node API's authentication and authorization", () => {
  test.each([
    ["GET", "/containerLogs/ns/web/main", "get", ["proxy"]],
    ["POST", "/exec/ns/web/main", "create", ["proxy"]],
    ["GET", "/exec/ns/web/main", "create", ["proxy"]],
    ["GET", "/attach/ns/web/main", "create", ["proxy"]],
    ["GET", "/portForward/ns/web", "create", ["proxy"]],
    ["GET", "/pods/", "get", ["pods", "proxy"]],
    ["GET", "/healthz", "get", ["healthz", "proxy"]],
    ["GET", "/metrics/resource", "get", ["metrics"]],
    ["DELETE", "/constructor", "delete", ["proxy"]],
  ])("asks of %s %s whether the caller may %s %j", async (method, path, verb, subresources) => {
    using rig = await startRig();
    expect(await statusOf(rig, path, { ...guest, method })).toBe(403);
    expect(rig.reviews).toMatchObject(
      subresources.map((subresource) => ({
        ...{ user: "guest", groups: ["system:authenticated"] },
        resourceAttributes: { verb, resource: "nodes", subresource, name: "edge" },
      })),
    );
  });

  test("keeps each answer for its time, and says no once it cannot ask again", async () => {
    using rig = await startRig();
    const round = () =>
      Promise.all(
        [{ token: "good-secret" }, { token: "bad-secret" }, admin, guest].map((who) =>
          statusOf(rig, "/metrics/resource", who),
        ),
      );
    expect(await round()).toEqual([200, 401, 200, 403]);
    rig.beforeReview = () => Promise.reject(new Error("unreachable"));
    expect(await round()).toEqual([200, 401, 200, 403]);
    expect(rig.reviews).toHaveLength(5);
    rig.clock.skip(121_000);
    expect(await round()).toEqual([401, 401, 200, 403]);
    rig.clock.skip(180_000);
    expect(await round()).toEqual([401, 401, 403, 403]);
    rig.beforeReview = async () => {};
    expect(await round()).toEqual([200, 401, 200, 403]);
    expect(rig.logged.join()).toContain("cannot be reviewed");
    expect(rig.logged.join()).not.toContain("secret");
  });

  test("says no when a review gets no answer", async () => {
    using rig = await startRig();
    rig.beforeReview = () => new Promise(() => {});
    const answer = ask(rig.port, "/pods", admin);
    await until("the review", () => rig.reviews.length);
    rig.clock.skip(LIMITS.reviewMs);
    expect(await answer).toEqual({ status: 403, text: expect.stringContaining("could not ask the API server") });
  });

  test("reviews only so many unknown tokens, and still knows those that belong", async () => {
    using rig = await startRig(["--metered", "--authentication-token-webhook-cache-ttl=0s"]);
    expect(await statusOf(rig, "/pods", { token: "good" })).toBe(200);
    const statuses = await Promise.all(
      Array.from({ length: 60 }, (_, at) => statusOf(rig, "/pods", { token: `bad-${at}` })),
    );
    expect(new Set(statuses)).toEqual(new Set([401]));
    expect(rig.reviews.filter(({ token }) => token).length).toBeLessThanOrEqual(LIMITS.newTokens.burst + 2);
    expect(await statusOf(rig, "/pods", { token: "good" })).toBe(200);
  });

  test("takes no token when the webhook is off, and no certificate when there is no CA", async () => {
    using rig = await startRig(["--authentication-token-webhook=false"], { clusterCa: () => undefined });
    for (const who of [{ token: "good" }, admin]) expect(await statusOf(rig, "/pods", who)).toBe(401);
    expect(rig.reviews).toEqual([]);
  });

  test("stops trusting an open connection when its certificate expires, or the CA is replaced", async () => {
    let [aheadMs, clusterCa] = [0, ca.cert];
    using rig = await startRig([], { nowMs: () => Date.now() + aheadMs, clusterCa: () => clusterCa });
    const brief = await ca.issue("O=admins, CN=brief", { notAfter: new Date(Date.now() + 3_600_000) });
    const [first, second] = [await dial(rig.port, brief), await dial(rig.port, admin)];
    expect(await exchange(first, "/healthz")).toStartWith("HTTP/1.1 200");
    aheadMs = 7_200_000;
    expect(await exchange(first, "/healthz")).toStartWith("HTTP/1.1 401");
    expect(await exchange(second, "/healthz")).toStartWith("HTTP/1.1 200");
    clusterCa = guest.cert;
    rig.clock.skip(1000);
    expect(await exchange(second, "/healthz")).toStartWith("HTTP/1.1 401");
  });

  test("trusts an intermediate CA without its root, and then nothing else of that root", async () => {
    const [ours, sibling] = [await Authority.create("ours", {}, ca), await Authority.create("sibling", {}, ca)];
    const chained = async (issuer) => {
      const { cert, key } = await issuer.issue("O=admins, CN=admin");
      return { cert: cert + issuer.cert, key };
    };
    const callers = [await ours.issue("O=admins, CN=admin"), await chained(ours), await chained(sibling), admin];
    const statusesWith = async (trusted) => {
      using rig = await startRig([], { clusterCa: () => trusted.cert });
      return await Promise.all(callers.map((caller) => statusOf(rig, "/pods", caller)));
    };
    expect(await statusesWith(ours)).toEqual([200, 200, 401, 401]);
    expect(await statusesWith(ca)).toEqual([401, 200, 200, 200]);
  });

  test.each(["TLSv1.2", "TLSv1.3"])("judges a resumed %s session as it judged the first", async (maxVersion) => {
    using rig = await startRig();
    const stranger = await (await Authority.create()).issue("O=admins, CN=admin");
    for (const [caller, status] of [
      [stranger, 401],
      [{}, 401],
      [admin, 200],
    ]) {
      const options = { host: "127.0.0.1", port: rig.port, rejectUnauthorized: false, maxVersion, ...caller };
      const first = connect(options).on("error", () => {});
      const ticket = once(first, "session");
      expect(await exchange(first, "/healthz")).toStartWith(`HTTP/1.1 ${status}`);
      const second = connect({ ...options, session: (await ticket)[0] }).on("error", () => {});
      await once(second, "secureConnect");
      expect(second.isSessionReused()).toBe(true);
      expect(await exchange(second, "/healthz")).toStartWith(`HTTP/1.1 ${status}`);
    }
  });

  test.each([
    ["behind", 50],
    ["ahead", -10],
  ])("goes by the cluster's date on a device whose clock is years %s", async (_, years) => {
    const nowMs = () => Date.now() + years * 365 * 86_400_000;
    const days = (from, to) => ({
      notBefore: new Date(nowMs() + from * 86_400_000),
      notAfter: new Date(nowMs() + to * 86_400_000),
    });
    const [ours, forged] = [await Authority.create("ca", days(-9, 9)), await Authority.create("ca", days(-9, 9))];
    using rig = await startRig([], { nowMs, clusterCa: () => ours.cert });
    const statusWith = async (issuer, options) => statusOf(rig, "/pods", await issuer.issue("O=admins, CN=a", options));
    expect(await statusWith(ours, days(-1, 1))).toBe(200);
    expect(await statusWith(forged, days(-1, 1))).toBe(401);
    expect(await statusWith(ours, days(-2, -1))).toBe(401);
    expect(await statusWith(ours, days(1, 2))).toBe(401);
    expect(await statusWith(ours, { ...days(-1, 1), hosts: ["a.server"] })).toBe(401);
    const served = await servedCertificate(rig.port);
    expect(nowMs()).toBeWithin(served.validFromDate.getTime(), served.validToDate.getTime());
  });

  test("forgets the oldest answer when its cache is full", () => {
    const cache = new ReviewCache({ uptimeMs: () => 0 }, 2, 1000);
    for (const key of ["a", "b", "a", "c"]) cache.set(key, true);
    expect(["a", "b", "c"].map((key) => cache.get(key))).toEqual([true, undefined, true]);
  });
});

describe("the node API's routes", () => {
  test("find nothing by a name that is not a pod's or a container's", async () => {
    using rig = await startRig();
    await Bun.write(rig.run.logPath, "2030-01-01T00:00:00Z stdout F ours\n");
    expect(await ask(rig.port, "/containerLogs/ns/web/main", admin)).toEqual({ status: 200, text: "ours\n" });
    const names = [
      "ns/web/..",
      "ns/web/main/../main",
      "ns/web/..%2fmain",
      "ns/web/main%00",
      "ns%2fweb/main",
      "ns/web",
      "../../config.yaml",
    ];
    for (const name of names) expect(await statusOf(rig, `/containerLogs/${name}`, admin)).toBe(404);
    // Permission for metrics must not lead anywhere else.
    expect(await statusOf(rig, "/metrics/../containerLogs/ns/web/main", admin)).toBe(404);
  });

  test.each([
    "tailLines=-1",
    "tailLines=x",
    "limitBytes=0",
    "sinceSeconds=1.5",
    "sinceTime=yesterday",
    "stream=Stderr",
  ])("refuse %s", async (query) => {
    using rig = await startRig();
    expect(await statusOf(rig, `/containerLogs/ns/web/main?${query}`, admin)).toBe(400);
  });

  test.each([
    ["--v=0", [200, 101, 101, 101, 200]],
    ["--logs-only", [200, 405, 405, 405, 405]],
    ["--enable-debugging-handlers=false", [405, 405, 405, 405, 200]],
  ])("with %s answer logs, exec, attach, port-forward and pods with %j", async (flag, expected) => {
    using rig = await startRig([flag]);
    const upgrading = { ...admin, upgrade: true, method: "POST" };
    const statuses = await Promise.all([
      statusOf(rig, "/containerLogs/ns/web/main", admin),
      ...["/exec/ns/web/main?command=id&output=1", "/attach/ns/web/u1/main?output=1", "/portForward/ns/web"].map(
        (path) => statusOf(rig, path, upgrading),
      ),
      statusOf(rig, "/pods", admin),
    ]);
    expect(statuses).toEqual(expected);
  });

  test("ask the runtime for figures only when asked, and give the node's if it is down", async () => {
    using rig = await startRig();
    expect(rig.runtimeCalls).toEqual([]);
    const { text } = await ask(rig.port, "/metrics/resource", admin);
    expect(text).toMatch(/^node_memory_working_set_bytes \d+ \d{13}$/m);
    expect(text).toContain("\nresource_scrape_error 1\n");
  });
});
