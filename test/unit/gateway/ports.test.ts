import { expect, test } from "bun:test";
import { PortTable } from "../../../src/gateway/cluster/port-table.ts";
import { StatusError } from "../../../src/kube/status-error.ts";

const { signal } = new AbortController();

/** Stands in for the ConfigMaps of one namespace, with the API server's checks of versions. */
function store() {
  const items = new Map();
  let version = 0;
  const call = async ({ method, body }) => {
    if (method === "GET") return { items: structuredClone([...items.values()]) };
    const { name, resourceVersion } = body.metadata;
    if (method === "PUT" && !items.has(name)) throw new StatusError(method, 404, undefined);
    if (items.get(name)?.metadata.resourceVersion !== resourceVersion) throw new StatusError(method, 409, undefined);
    items.set(name, { metadata: { name, resourceVersion: String(++version) }, data: body.data });
    return items.get(name);
  };
  return { items, table: (first = 20998, last = 21001) => new PortTable({ call }, "default", { first, last }) };
}

const nodes = (ports) => new Map(Object.entries(ports).map(([name, port]) => [name, { port }]));

test("ports are read back from as many ConfigMaps as they need", async () => {
  const { items, table } = store();
  const first = table();
  for (const [port, name] of [
    [20999, "a"],
    [21000, "b"],
    [21001, "c"],
  ])
    await first.assign(port, name, signal);
  expect([...items.keys()]).toEqual(["limpet-gateway-ports-20", "limpet-gateway-ports-21"]);
  const second = table(20998, 21000);
  await second.load(signal);
  expect(second.assigned()).toEqual([
    [20999, "a"],
    [21000, "b"],
  ]);
});

test("with the table lost, a node gets the port that it advertises, and no other node does", () => {
  const known = nodes({ offline: 20998, back: 21000, fresh: 10250 });
  const table = store().table();
  expect([...table.candidates("fresh", known)]).toEqual([20999, 21001]);
  expect(table.candidates("back", known).next().value).toBe(21000);
  expect([...table.candidates("copycat", nodes({ offline: 20998, copycat: 20998 }))]).not.toContain(20998);
});

test("a deleted Node's port comes last, and a living one's never", async () => {
  const table = store().table();
  await table.assign(20998, "deleted", signal);
  await table.assign(20999, "living", signal);
  expect([...table.candidates("fresh", nodes({ living: 10250, fresh: 20999 }))]).toEqual([21000, 21001, 20998]);
});

test("two writers never give one port to two nodes, and lose none of each other's", async () => {
  const { items, table } = store();
  const [one, two] = [table(), table()];
  expect(await one.assign(20998, "a", signal)).toBe(true);
  expect(await two.assign(20998, "b", signal)).toBe(false);
  expect(await two.assign(20999, "b", signal)).toBe(true);
  expect(items.get("limpet-gateway-ports-20").data).toEqual({ 20998: "a", 20999: "b" });
});

test("a ConfigMap that was deleted is whole again after the next write", async () => {
  const { items, table } = store();
  const ports = table();
  await ports.assign(20998, "a", signal);
  items.clear();
  await ports.assign(20999, "b", signal);
  expect(items.get("limpet-gateway-ports-20").data).toEqual({ 20998: "a", 20999: "b" });
});
