/** Imports point down the layers and close no cycle. An import of types counts too, and so does a dynamic one. */
import { expect, test } from "bun:test";
import { dirname, join } from "node:path";
import { REPOSITORY } from "../../build/compile.ts";

/** From the top. docs/architecture.md says what each holds. */
const LAYERS =
  `main.ts cli report join upgrade install doctor agent gateway health server network pods cri grpc node identity kube history http transport pki
  config problems values system`.split(/\s+/);

/** The same, inside pods/. */
const POD_LAYERS =
  `checks.ts pods.ts wiring.ts real-host.ts housekeeping.ts shutdown.ts no-runtime.ts manager.ts handovers.ts views.ts offline-forecast.ts lookup.ts
  orphans.ts eviction stats worker status executor volumes sources admission objects images prober devices cgroups runtime
  takeover pod-network.ts pod-resource.ts managed-pod.ts checkpoint host plan spec chore.ts layout.ts pod-api.ts`.split(
    /\s+/,
  );

type Imports = Map<string, string[]>;

async function readImports(): Promise<Imports> {
  const root = join(REPOSITORY, "src");
  const imports: Imports = new Map();
  for await (const file of new Bun.Glob("**/*.ts").scan(root)) {
    const found = (await Bun.file(join(root, file)).text()).matchAll(/\b(?:from |import ?\(?\s*)"(\.[^"]*\.ts)"/g);
    imports.set(
      file,
      [...found].map(([, path]) => join(dirname(file), path)),
    );
  }
  return imports;
}

function pointingUp(imports: Imports, layers = LAYERS): string[] {
  const depth = (file: string): number => layers.indexOf(file.split("/")[0]);
  return [...imports].flatMap(([file, targets]) =>
    depth(file) < 0
      ? `${file} is in no layer`
      : targets.filter((it) => depth(it) < depth(file)).map((it) => `${file} > ${it}`),
  );
}

/** The imports within pods/, by their paths there. */
function withinPods(imports: Imports): Imports {
  const inside = (files: string[]): string[] => files.flatMap((file) => /^pods\/(.*)/.exec(file)?.[1] ?? []);
  return new Map([...imports].flatMap(([file, targets]) => inside([file]).map((own) => [own, inside(targets)])));
}

function cycles(imports: Imports): string[] {
  const found: string[] = [];
  const visited = new Set<string>();
  const visit = (file: string, trail: string[]): void => {
    if (trail.includes(file)) found.push([...trail.slice(trail.indexOf(file)), file].join(" > "));
    if (visited.has(file)) return;
    visited.add(file);
    for (const target of imports.get(file) ?? []) visit(target, [...trail, file]);
  };
  for (const file of imports.keys()) visit(file, []);
  return found;
}

const imports = await readImports();

test("no import points up the layers", () => {
  expect(pointingUp(imports)).toEqual([]);
});

test("no import points up the layers of pods/", () => {
  expect(pointingUp(withinPods(imports), POD_LAYERS)).toEqual([]);
});

test("an import that points up inside pods/ would be noticed", () => {
  const bent = new Map([...imports, ["pods/plan/steps.ts", ["pods/worker/worker.ts"]]]);
  expect(pointingUp(withinPods(bent), POD_LAYERS)).toEqual(["plan/steps.ts > worker/worker.ts"]);
});

test("no import closes a cycle", () => {
  expect(cycles(imports)).toEqual([]);
});

test("both would be noticed", () => {
  const bent = new Map([...imports, ["pods/spec/fields.ts", ["agent/features/pods.ts"]]]);
  expect(pointingUp(bent)).toContain("pods/spec/fields.ts > agent/features/pods.ts");
  expect(cycles(bent).join()).toContain("pods/spec/fields.ts > agent/features/pods.ts");
});
