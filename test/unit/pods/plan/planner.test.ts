import { expect, test } from "bun:test";
import { type Lifecycle, type LifecycleRequest, request } from "../../../../src/pods/plan/lifecycle.ts";
import { plan } from "../../../../src/pods/plan/planner.ts";
import type { Run } from "../../../../src/pods/plan/runtime-state.ts";
import { keyOf } from "../../../../src/pods/plan/steps.ts";
import { hasRunItsCourse, type SyncInput } from "../../../../src/pods/plan/sync-input.ts";
import { statusPatch } from "../../../../src/pods/status/patch.ts";
import type { Json } from "../../../support/api.ts";
import { box, podOf } from "../examples.ts";

const NOW = 1_000_000;
const LIVE = { id: "s0", attempt: 0, ready: true, ips: [] };
const DEAD = { ...LIVE, ready: false };
const NEXT = { ...LIVE, id: "s1", attempt: 1 };
const sidecar = (name: string): Json => box(name, { restartPolicy: "Always" });
const failed = (count: number): Json => ({ count, retryAtMs: NOW + 1, stuck: count >= 3 });

function run(name: string, fields: Partial<Run> = {}): Run {
  const times = { startedAtMs: 1000, finishedAtMs: 2000, sinceMs: NOW };
  const usual = {
    name,
    attempt: 0,
    sandboxId: "s0",
    state: "running",
    exitCode: 0,
    reason: "",
    message: "",
    crashes: 0,
  };
  return { id: `${name}${fields.attempt ?? 0}`, specImage: "app:1", ...times, ...usual, ...fields } as Run;
}
const exited = (name: string, exitCode: number, fields: Partial<Run> = {}): Run =>
  run(name, { state: "exited", exitCode, ...fields });

const stepOf = ([kind, name]: string[]): Json => (kind === "start" ? { kind, container: box(name) } : { kind });
const byKey = (keys: string[]): Map<string, Json> => new Map(keys.map((key) => [key, stepOf(key.split(" "))]));

function input({
  spec,
  sandboxes = [LIVE],
  runs = [],
  busy = [],
  done = [],
  retries = {},
  toKill = [],
  ...rest
}: Json): SyncInput {
  return {
    pod: podOf(spec),
    observed: { sandboxes, runs },
    lifecycle: { state: "running" },
    isFresh: true,
    ageMs: 0,
    hasStarted: () => true,
    resources: [{ name: "volumes" }, { name: "cgroup" }],
    containersToKill: new Map(toKill.map((id: string) => [id, { message: "" }])),
    progress: { busy: byKey(busy), done: byKey(done), retries: new Map(Object.entries(retries)) },
    ...rest,
  };
}

const after = (...requests: LifecycleRequest[]): Lifecycle =>
  requests.reduce((lifecycle: Lifecycle, asked) => request(lifecycle, asked, NOW), { state: "running" });
const ENDING = after({ type: "terminate", graceSeconds: 30 });
const EVICTED = { type: "terminate", failure: { reason: "Evicted", message: "" }, graceSeconds: 0 } as const;
const SUSPENDED = after({ type: "suspend", graceSeconds: 30 });
const RELEASED = ["stop-sandbox s0", "tear-down volumes", "tear-down cgroup"];

const TWO = { containers: [box("a"), box("b")] };
const ON_FAILURE = { restartPolicy: "OnFailure" };
const INIT = { initContainers: [box("init")] };
const SIDECARS = { initContainers: [sidecar("x"), sidecar("y")] };

// biome-ignore format: a state and its steps a line
test.each<[string, Json, string[]]>([
  ["a new pod waits for its volumes", { sandboxes: [], resources: [{ name: "volumes", ready: false, dueAtMs: 0 }] }, ["set-up volumes"]],
  ["a new pod gets a sandbox", { sandboxes: [] }, ["start-sandbox"]],
  ["a sandbox that is being made is not taken for a dead one", { sandboxes: [DEAD], busy: ["start-sandbox"] }, []],
  ["what runs is left alone", { runs: [run("main")] }, []],
  ["what another agent started is left alone", { runs: [run("main", { specImage: undefined })] }, []],
  ["containers start one at a time", { spec: TWO }, ["start a"]],
  ["a container waits for the hook of the one before", { spec: TWO, runs: [run("a")], busy: ["start a"] }, []],
  ["one that cannot start holds back no other", { spec: TWO, retries: { "start a": failed(1) } }, ["start b"]],
  ["an init container goes first", { spec: INIT }, ["start init"]],
  ["an init container is waited for", { spec: INIT, runs: [run("init")] }, []],
  ["an init container that fails is tried again", { spec: INIT, runs: [exited("init", 1)] }, ["start init"]],
  ["an init container runs again in a new sandbox", { spec: INIT, sandboxes: [NEXT, DEAD], done: ["stop-sandbox s0"], runs: [exited("init", 0), exited("main", 255)] }, ["start init"]],
  ["an init container does not run again because its container was removed", { spec: INIT, runs: [exited("main", 1)] }, ["start main"]],
  ["a sidecar is waited for until it has started", { spec: SIDECARS, runs: [run("x")], hasStarted: () => false }, []],
  ["a sidecar is restarted under any policy", { spec: { ...SIDECARS, restartPolicy: "Never" }, mayHaveRun: true, runs: [exited("x", 0), run("y"), run("main")] }, ["start x"]],
  ["OnFailure leaves a success alone", { spec: { ...TWO, restartPolicy: "OnFailure" }, runs: [exited("a", 0), run("b")] }, []],
  ["OnFailure restarts a success that a probe ended", { spec: { restartPolicy: "OnFailure" }, runs: [exited("main", 0)], toKill: ["main0"] }, ["start main"]],
  ["a second crash waits", { runs: [exited("main", 1, { crashes: 1 })] }, []],
  ["a crash after ten good minutes does not wait", { runs: [exited("main", 1, { crashes: 5, finishedAtMs: 601_000 })] }, ["start main"]],
  ["a restart after a reboot does not wait", { sandboxes: [NEXT, DEAD], done: ["stop-sandbox s0"], runs: [exited("main", 255, { crashes: 5 })] }, ["start main"]],
  ["a new image stops its container", { runs: [run("main", { specImage: "app:0" })] }, ["stop main0"]],
  ["of two runs at once, the older stops", { runs: [run("main", { attempt: 1 }), run("main")] }, ["stop main0"]],
  ["a start that was cut short is cleared away", { runs: [exited("main", 128, { interrupted: true })] }, ["remove main0"]],
  ["a start that was cut short and cannot be cleared is passed over", { runs: [exited("main", 128, { interrupted: true })], retries: { "remove main0": failed(3) } }, ["start main"]],
  ["a dead sandbox's containers stop first", { sandboxes: [DEAD], runs: [run("main")] }, ["stop main0"]],
  ["a dead sandbox with no live container gives its network back", { sandboxes: [DEAD], runs: [exited("main", 0)] }, ["stop-sandbox s0"]],
  ["a new sandbox follows the old one's release", { sandboxes: [DEAD], done: ["stop-sandbox s0"] }, ["start-sandbox"]],
  ["a new sandbox is made though the old network cannot be given back", { sandboxes: [DEAD], runs: [exited("main", 255)], retries: { "stop-sandbox s0": failed(3) } }, ["start-sandbox"]],
  ["sandboxes that can be neither made nor undone are tried ever more rarely", { sandboxes: [{ ...NEXT, ready: false }, DEAD], retries: { "stop-sandbox s0": failed(9), "stop-sandbox s1": failed(5) } }, []],
  ["such a sandbox is tried again in the end", { sandboxes: [{ ...NEXT, ready: false }, DEAD], retries: { "stop-sandbox s0": failed(9), "stop-sandbox s1": failed(6) } }, ["start-sandbox"]],
  ["a third run and an empty sandbox are removed", { sandboxes: [NEXT, DEAD], done: ["stop-sandbox s0"], runs: [2, 1, 0].map((attempt) => run("main", { attempt, sandboxId: "s1", state: attempt === 2 ? "running" : "exited" })) }, ["remove main0", "remove-sandbox s0"]],
  ["at the end, ordinary containers stop together", { spec: { ...TWO, ...SIDECARS }, lifecycle: ENDING, runs: ["x", "y", "a", "b"].map((name) => run(name)) }, ["stop a0", "stop b0"]],
  ["the last sidecar stops first", { spec: SIDECARS, lifecycle: ENDING, runs: [run("x"), run("y")] }, ["stop y0"]],
  ["once the grace period is over, sidecars stop together", { spec: SIDECARS, lifecycle: after({ type: "terminate", graceSeconds: 0 }), runs: [run("x"), run("y")] }, ["stop x0", "stop y0"]],
  ["a restored pod is left as it is", { lifecycle: { state: "restored" }, sandboxes: [] }, []],
  ["a shutdown is stored before a Job's container stops", { spec: ON_FAILURE, lifecycle: SUSPENDED, runs: [run("main")] }, ["store-shutdown"]],
  ["a Job's container stops once the shutdown is stored", { spec: ON_FAILURE, lifecycle: SUSPENDED, runs: [run("main")], done: ["store-shutdown"] }, ["stop main0"]],
  ["the sandbox stops after all containers", { lifecycle: ENDING, runs: [exited("main", 0)] }, ["stop-sandbox s0"]],
])("%s", (_, given, expected) => {
  expect(plan(input(given), NOW).steps.map(keyOf)).toEqual(expected);
});

// biome-ignore format: a state and what follows a line
test.each<[string, Json, string, string[]]>([
  ["a pod that has run its course ends", { spec: { restartPolicy: "OnFailure" }, runs: [exited("main", 0)] }, "terminating", ["stop-sandbox s0"]],
  ["a pod that is past its deadline ends", { spec: { activeDeadlineSeconds: 5 }, ageMs: 5000, runs: [run("main")] }, "terminating", ["stop main0"]],
  ["nothing moves on a stale look", { lifecycle: ENDING, sandboxes: [], isFresh: false }, "terminating", []],
  ["nothing moves while a start is in flight", { lifecycle: ENDING, sandboxes: [], busy: ["start-sandbox"] }, "terminating", []],
  ["a stopped pod gives up its volumes and its cgroup", { lifecycle: ENDING, done: ["stop-sandbox s0"] }, "stopped", ["tear-down volumes", "tear-down cgroup"]],
  ["a terminated pod keeps its containers", { lifecycle: ENDING, runs: [exited("main", 0)], done: RELEASED }, "terminated", []],
  ["an evicted pod loses its containers", { lifecycle: after(EVICTED), runs: [exited("main", 0)], done: RELEASED }, "terminated", ["remove main0"]],
  ["a pod that is gone loses its checkpoint before the containers that show it has run", { lifecycle: after({ type: "remove" }), runs: [exited("main", 0)], done: RELEASED }, "terminated", ["remove-checkpoint"]],
  ["a pod that is gone is removed once its files are", { lifecycle: after({ type: "remove" }), sandboxes: [], done: [...RELEASED, "remove-checkpoint", "remove-logs", "remove-files"] }, "removed", []],
  ["a suspended pod's containers stop", { lifecycle: SUSPENDED, runs: [run("main")] }, "suspended", ["stop main0"]],
  ["a suspended pod does not end when its containers exit", { lifecycle: SUSPENDED, spec: { restartPolicy: "OnFailure" }, runs: [exited("main", 0)], done: ["stop-sandbox s0"] }, "suspended", []],
])("%s", (_, given, state, expected) => {
  const { lifecycle, steps } = plan(input(given), NOW);
  expect([lifecycle.state, steps.map(keyOf)]).toEqual([state, expected]);
});

test("a deadline only comes nearer, and a pod that is already ending is not failed", () => {
  const deleted = (graceSeconds: number): LifecycleRequest => ({ type: "terminate", graceSeconds });
  expect(after(deleted(30), deleted(5), deleted(60))).toMatchObject({ deadlineMs: NOW + 5000 });
  expect(after(deleted(30), EVICTED)).toEqual(ENDING);
  expect(plan(input({ lifecycle: ENDING, busy: ["start main", "stop a0", "remove b0"] }), NOW).cancel).toEqual([
    "start main",
    "stop a0",
  ]);
});

test("a container that was made and not started is started, not made again", () => {
  const { steps } = plan(input({ runs: [run("main", { state: "created" })] }), NOW);
  expect(steps).toMatchObject([{ kind: "start", createdId: "main0", attempt: 0 }]);
});

test("a pod that may not restart is over when its sandbox dies, unless nothing of it has run", () => {
  const spec = { ...TWO, restartPolicy: "Never" };
  const over = (runs: Run[]): boolean => hasRunItsCourse(input({ spec, sandboxes: [DEAD], runs }));
  expect([over([exited("a", 0)]), over([run("a", { state: "created" })]), over([])]).toEqual([true, false, false]);
});

test("a status patch holds only what changed, clears old reasons, and replaces addresses", () => {
  const other = { type: "example.com/gate", status: "True" };
  const held = {
    phase: "Running",
    podIPs: [{ ip: "10.0.0.1" }],
    conditions: [other, { type: "Ready", status: "False", reason: "X" }],
  };
  const wanted = { phase: "Running", podIPs: [{ ip: "10.0.0.2" }], conditions: [{ type: "Ready", status: "True" }] };
  expect(statusPatch(held, wanted)).toEqual({
    podIPs: [{ ip: "10.0.0.2" }, { $patch: "replace" }],
    conditions: [{ type: "Ready", status: "True", reason: null, message: null }],
  });
  expect(statusPatch(wanted, { ...wanted, observedGeneration: 1 })).toBeUndefined();
});

test("a container that may run only once is made, then its start is stored, and only then is it started", () => {
  const spec = { restartPolicy: "Never" };
  const runs = [run("main", { state: "created" })];
  const states = [{ spec }, { spec, runs }, { spec, runs, mayHaveRun: true }];
  expect(states.map((given) => plan(input(given), NOW).steps.map(({ kind }) => kind))).toEqual([
    ["create"],
    ["store-start"],
    ["start"],
  ]);
});

test("a Job's container is killed if the shutdown cannot be stored, or is not stored within the grace period", () => {
  const given = { spec: ON_FAILURE, lifecycle: SUSPENDED, runs: [run("main")] };
  const killed = [{ kind: "stop", force: true }];
  expect(plan(input({ ...given, retries: { "store-shutdown": failed(1) } }), NOW).steps).toMatchObject(killed);
  expect(plan(input({ ...given, busy: ["store-shutdown"] }), NOW + 30_000).steps).toMatchObject(killed);
});
