import { expect, test } from "bun:test";
import { keyOf, plan } from "../../../src/pods/plan/planner.ts";
import { hasRunItsCourse, type Run, type Situation } from "../../../src/pods/plan/sync-input.ts";
import { statusPatch } from "../../../src/pods/status/generate.ts";
import type { Json } from "../../support/api.ts";
import { box, podOf } from "./examples.ts";

const NOW = 1_000_000;
const LIVE = { id: "s0", attempt: 0, ready: true, ips: [] };
const DEAD = { ...LIVE, ready: false };
const NEXT = { ...LIVE, id: "s1", attempt: 1 };
const sidecar = (name: string): Json => box(name, { restartPolicy: "Always" });
const setback = (count: number): Json => ({ count, retryAtMs: NOW + 1 });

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

function situation({
  spec,
  sandboxes = [LIVE],
  runs = [],
  released = [],
  setbacks = {},
  condemned = [],
  ...rest
}: Json): Situation {
  return {
    pod: podOf(spec),
    observed: { sandboxes, runs },
    ...{ ending: false, volumesReady: true, hasStarted: () => true },
    condemned: new Map(condemned.map((id: string) => [id, { message: "" }])),
    released: new Set(released),
    setbacks: new Map(Object.entries(setbacks)),
    ...rest,
  };
}

const TWO = { containers: [box("a"), box("b")] };
const INIT = { initContainers: [box("init")] };
const SIDECARS = { initContainers: [sidecar("x"), sidecar("y")] };

// biome-ignore format: a state and its steps a line
test.each<[string, Json, string[]]>([
  ["a new pod waits for its volumes", { sandboxes: [], volumesReady: false }, []],
  ["a new pod gets a sandbox", { sandboxes: [] }, ["start-sandbox"]],
  ["a sandbox that is being made is not taken for a dead one", { sandboxes: [DEAD], busy: ["start-sandbox"] }, []],
  ["what runs is left alone", { runs: [run("main")] }, []],
  ["what another agent started is left alone", { runs: [run("main", { specImage: undefined })] }, []],
  ["containers start one at a time", { spec: TWO }, ["start a"]],
  ["the next waits for the first one's hook", { spec: TWO, runs: [run("a")], busy: ["start a"] }, []],
  ["one that cannot start holds back no other", { spec: TWO, setbacks: { "start a": setback(1) } }, ["start b"]],
  ["an init container goes first", { spec: INIT }, ["start init"]],
  ["and is waited for", { spec: INIT, runs: [run("init")] }, []],
  ["and is tried again if it fails", { spec: INIT, runs: [exited("init", 1)] }, ["start init"]],
  ["and runs again in a new sandbox", { spec: INIT, sandboxes: [NEXT, DEAD], released: ["s0"], runs: [exited("init", 0), exited("main", 255)] }, ["start init"]],
  ["but not because its container was removed", { spec: INIT, runs: [exited("main", 1)] }, ["start main"]],
  ["a sidecar is waited for until it has started", { spec: SIDECARS, runs: [run("x")], hasStarted: () => false }, []],
  ["a sidecar is restarted under any policy", { spec: { ...SIDECARS, restartPolicy: "Never" }, runs: [exited("x", 0), run("y"), run("main")] }, ["start x"]],
  ["OnFailure leaves a success alone", { spec: { ...TWO, restartPolicy: "OnFailure" }, runs: [exited("a", 0), run("b")] }, []],
  ["unless a probe ended it", { spec: { restartPolicy: "OnFailure" }, runs: [exited("main", 0)], condemned: ["main0"] }, ["start main"]],
  ["a second crash waits", { runs: [exited("main", 1, { crashes: 1 })] }, []],
  ["but not after ten good minutes", { runs: [exited("main", 1, { crashes: 5, finishedAtMs: 601_000 })] }, ["start main"]],
  ["nor after a reboot", { sandboxes: [NEXT, DEAD], released: ["s0"], runs: [exited("main", 255, { crashes: 5 })] }, ["start main"]],
  ["a new image stops its container", { runs: [run("main", { specImage: "app:0" })] }, ["stop main0"]],
  ["of two runs at once, the older stops", { runs: [run("main", { attempt: 1 }), run("main")] }, ["stop main0"]],
  ["a start that was cut short is cleared away", { runs: [exited("main", 128, { startedAtMs: 0, message: "context canceled" })] }, ["remove main0"]],
  ["a dead sandbox's containers stop first", { sandboxes: [DEAD], runs: [run("main")] }, ["stop main0"]],
  ["then its network is given back", { sandboxes: [DEAD], runs: [exited("main", 0)] }, ["stop-sandbox s0"]],
  ["then a new one is made", { sandboxes: [DEAD], released: ["s0"] }, ["start-sandbox"]],
  ["even if the network cannot be given back", { sandboxes: [DEAD], runs: [exited("main", 255)], setbacks: { "stop-sandbox s0": setback(3) } }, ["start-sandbox"]],
  ["but not on top of one that could be neither made nor undone", { sandboxes: [{ ...NEXT, ready: false }, DEAD], runs: [exited("main", 255)], setbacks: { "stop-sandbox s0": setback(9), "stop-sandbox s1": setback(9) } }, []],
  ["a third run and an empty sandbox are removed", { sandboxes: [NEXT, DEAD], released: ["s0"], runs: [2, 1, 0].map((attempt) => run("main", { attempt, sandboxId: "s1", state: attempt === 2 ? "running" : "exited" })) }, ["remove main0", "remove-sandbox s0"]],
  ["at the end, ordinary containers stop together", { spec: { ...TWO, ...SIDECARS }, ending: true, runs: ["x", "y", "a", "b"].map((name) => run(name)) }, ["stop a0", "stop b0"]],
  ["then the last sidecar", { spec: SIDECARS, ending: true, runs: [run("x"), run("y")] }, ["stop y0"]],
  ["then the sandbox", { ending: true, runs: [exited("main", 0)] }, ["stop-sandbox s0"]],
])("%s", (_, given, expected) => {
  expect(plan(situation(given), new Set(given.busy), NOW).steps.map(keyOf)).toEqual(expected);
});

test("a container that was made and not started is started, not made again", () => {
  const { steps } = plan(situation({ runs: [run("main", { state: "created" })] }), new Set(), NOW);
  expect(steps).toMatchObject([{ kind: "start", createdId: "main0", attempt: 0 }]);
});

test("a pod that may not restart is over when its sandbox dies, unless nothing of it has run", () => {
  const spec = { ...TWO, restartPolicy: "Never" };
  const over = (runs: Run[]): boolean => hasRunItsCourse(situation({ spec, sandboxes: [DEAD], runs }));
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
