import { expect, test } from "bun:test";
import { textIn } from "../world/disk.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../world/time.ts";
import { CURRENT, ROOT, USER, World } from "../world/world.ts";
import { CONFIG_MAP, FOLLOWS, kubeconfigCa, label, publish, runCaRotations, storedCa } from "./ca-rotation.ts";

async function following(options = {}) {
  const world = await World.ready({ flags: FOLLOWS, ...options });
  const { roles } = world.authority;
  const [old, next] = [roles.server, world.authority.newCa()];
  roles.clients = [old, next];
  const adopts = async (bundle) => {
    const id = publish(world, bundle);
    await world.until("labelled", () => label(world, "ca-bundle") === id, MINUTE);
    await world.run(10 * SECOND);
  };
  const serveWith = (ca) => {
    roles.server = ca;
    world.wire.resetFlows();
  };
  await adopts([old]);
  return { world, roles, old, next, adopts, serveWith };
}

const untilProblem = (world, code) => world.until(code, () => world.problems.includes(code), 2 * MINUTE);

test.each([1, 2, 3, 4, 5, 6])(
  "seed %d: rotations end under storms of faults, and never strand the device",
  async (seed) => {
    expect((await runCaRotations({ seed })).storms).toBeGreaterThan(5);
  },
);

test("a long spell of 401s does not leave the device on the previous certificate, whose CA has gone", async () => {
  const { world, roles, old, next, adopts } = await following();
  roles.signer = next;
  await adopts([next, old]);
  roles.clients = [next];
  const relent = world.server.inject(() => ({ status: 401 }));
  await world.run(2 * HOUR);
  relent();
  await world.untilRenewal(70 * SECOND);
});

test("a new certificate that a killed agent did not sync is on disk before the Node says so", async () => {
  const { world, roles, old, next } = await following();
  roles.signer = next;
  const issuerOnDisk = (image) => world.authority.grantInFile(textIn(image, CURRENT));
  const before = issuerOnDisk(world.disk.live);
  const stop = world.disk.written.subscribe(() => issuerOnDisk(world.disk.live) !== before && world.device.kill());
  const id = publish(world, [next, old]);
  await world.until("killed", () => !world.device.agent, MINUTE);
  stop();
  expect([...world.disk.worstImages()].map(issuerOnDisk)).toContain(before);
  world.device.boot();
  await world.until("labelled", () => label(world, "ca-bundle") === id && label(world, "issuer") === "first", MINUTE);
  expect([...world.disk.worstImages()].map(issuerOnDisk)).not.toContain(before);
});

test("the stored bundle is still trusted once the setting is taken away", async () => {
  const { world, old, next, adopts, serveWith } = await following();
  await adopts([old, next]);
  world.device.cutPower();
  world.device.parts.flags = [];
  serveWith(next);
  world.device.boot();
  await world.untilRenewal();
});

test("a CA that has left the bundle is not trusted, after a reboot either", async () => {
  const { world, roles, old, next, adopts, serveWith } = await following();
  roles.signer = next;
  await adopts([next, old]);
  serveWith(next);
  await adopts([next]);
  serveWith(old);
  await untilProblem(world, "server-untrusted");
  world.device.cutPower();
  world.device.boot();
  const seen = world.observe();
  await world.run(5 * MINUTE);
  expect([world.problems[0], seen.requests]).toEqual(["server-untrusted", []]);
});

test("a CA that leaves too early stays trusted until the server has another", async () => {
  const { world, roles, old, next, adopts, serveWith } = await following();
  roles.signer = next;
  await adopts([next, old]);
  const id = publish(world, [next]);
  await untilProblem(world, "ca-bundle-unusable");
  serveWith(old);
  await world.untilRenewal();
  expect(storedCa(world.disk.live)).toBe(next.pem + old.pem);
  serveWith(next);
  await world.until("adopted", () => label(world, "ca-bundle") === id, MINUTE);
  expect([storedCa(world.disk.live), world.problems]).toEqual([next.pem, []]);
});

test.each([
  ["empty", () => " \n", /nothing under the key ca.crt/],
  ["not PEM", () => "<html>", /no whole PEM certificate/],
  ["cut short", ({ old, next }) => old.pem + next.pem.slice(0, 200), /cut short/],
  ["cut at its start", ({ old, next }) => next.pem.slice(100) + old.pem, /cut short/],
  ["damaged", ({ old, next }) => old.pem + next.pem.replace("MI", "AA"), /damaged/],
  ["too long", ({ old }) => old.pem.repeat(33), /over the limit of 32/],
  ["another cluster's", ({ next }) => next.pem, /no CA that verifies/],
])("a bundle that is %s is reported, changes nothing and costs little", async (_, make, why) => {
  const all = await following();
  const { world, old, next, serveWith } = all;
  const [stored, id] = [textIn(world.disk.live, `${ROOT}/ca.json`), label(world, "ca-bundle")];
  const seen = world.observe();
  publish(world, make(all));
  await world.run(30 * MINUTE);
  expect(world.status.problems).toMatchObject([{ code: "ca-bundle-unusable", message: expect.stringMatching(why) }]);
  expect([textIn(world.disk.live, `${ROOT}/ca.json`), storedCa(world.disk.live)]).toEqual([stored, old.pem]);
  expect([label(world, "ca-bundle"), world.signer.requests]).toEqual([id, []]);
  expect(seen.dials.length).toBeLessThan(14);
  serveWith(next);
  await untilProblem(world, "server-untrusted");
  const later = world.observe();
  await world.run(HOUR);
  expect(later.requests).toEqual([]);
});

test("a ConfigMap that is deleted or forbidden is reported with its remedy", async () => {
  const { world, old, adopts } = await following();
  world.server.objects.delete(CONFIG_MAP);
  await untilProblem(world, "ca-bundle-unusable");
  expect(world.status.problems[0].remedy).toContain("create configmap limpet-ca");
  await adopts([old]);
  await world.until("no problem", () => world.problems.length === 0, MINUTE);
  world.server.inject(({ path }) => path.includes("configmaps") && { status: 403 });
  world.wire.resetFlows();
  await untilProblem(world, "ca-bundle-unusable");
  expect(world.status.problems[0].remedy).toContain("create role limpet-ca");
});

test("while the cluster signs with the old CA, renewals back off, and a changed bundle brings one at once", async () => {
  const { world, roles, old, next, adopts } = await following();
  await adopts([next, old]);
  await world.run(6 * HOUR);
  expect(world.signer.requests.length).toBeWithin(10, 16);
  expect([label(world, "issuer"), world.problems]).toEqual(["old", ["issuer-not-first"]]);
  roles.signer = next;
  await adopts([next, old, world.authority.newCa()]);
  await world.until("renewed", () => label(world, "issuer") === "first", 20 * SECOND);
  const count = world.signer.requests.length;
  await world.run(HOUR);
  expect([world.signer.requests.length, world.problems]).toEqual([count, []]);
});

test("on a full disk the bundle is trusted, but the Node says so only once it is stored", async () => {
  const { world, old, next, serveWith } = await following();
  world.disk.full = true;
  const id = publish(world, [old, next]);
  await untilProblem(world, "state-unwritable");
  serveWith(next);
  await world.run(HOUR);
  expect(world.isReady).toBe(true);
  expect(label(world, "ca-bundle")).not.toBe(id);
  world.disk.full = false;
  await world.until("stored", () => label(world, "ca-bundle") === id, 2 * MINUTE);
  expect(storedCa(world.disk.live)).toBe(old.pem + next.pem);
});

test("an operator's kubeconfig is left as it is, and the stored bundle outlasts a reboot", async () => {
  const { world, old, next, adopts, serveWith } = await following({ credential: "plugin token" });
  await adopts([old, next]);
  world.device.cutPower();
  serveWith(next);
  world.device.boot();
  await world.untilRenewal();
  await adopts([next]);
  expect([kubeconfigCa(world.disk.live), label(world, "issuer")]).toEqual([old.pem, "none"]);
});

test("the bootstrap kubeconfig, which still has the old CA, gets a device back in after a rotation", async () => {
  const { world, roles, old, next, adopts, serveWith } = await following({ bootstrap: true });
  roles.signer = next;
  await adopts([next, old]);
  serveWith(next);
  await adopts([next]);
  world.authority.revoke(USER);
  await world.until("back in", () => world.signer.requests.at(-1).user.includes("bootstrap"), 2 * MINUTE);
  await world.untilRenewal(2 * MINUTE);
  expect(storedCa(world.disk.live)).toBe(next.pem);
});

test("a kubeconfig that somebody gives another CA is believed over the stored bundle", async () => {
  const { world, roles, old, next, serveWith } = await following();
  world.device.cutPower();
  Object.assign(roles, { signer: next, clients: [next] });
  serveWith(next);
  const id = publish(world, [next]);
  world.storePair(DAY);
  const text = textIn(world.disk.live, `${ROOT}/kubeconfig`);
  world.disk.put(`${ROOT}/kubeconfig`, text.replace(btoa(old.pem), btoa(next.pem)));
  world.device.boot();
  await world.until("labelled", () => label(world, "ca-bundle") === id, MINUTE);
  expect(world.signer.requests).toEqual([]);
});

test("an unchanged bundle costs no dial and no write", async () => {
  const { world } = await following();
  const writes = [];
  world.disk.writing.subscribe((step) => writes.push(step));
  world.device.kill();
  const seen = world.observe();
  world.device.boot();
  await world.run(2 * HOUR);
  // The crash itself goes into the history.
  const created = new Set(writes.filter((step) => /^(create|remove)/.test(step)).map((step) => step.split(" ")[1]));
  expect([seen.dials.length, [...created]]).toEqual([1, [`${ROOT}/.history.json.tmp`]]);
});
