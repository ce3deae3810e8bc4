/** An administrator who changes the cluster's CA in the manual's order, again and again, while the storms go on. */
import { parseKubeconfig } from "../../../src/config/kubeconfig.ts";
import { type Outcome, type Plan, runSchedule } from "../schedule.ts";
import type { Ca } from "../world/authority.ts";
import { type Image, textIn } from "../world/disk.ts";
import { DAY, HOUR, MINUTE, SECOND } from "../world/time.ts";
import { CURRENT, ROOT, type World } from "../world/world.ts";

export const FOLLOWS = ["--ca-config-map=kube-system/limpet-ca"];
export const CONFIG_MAP = "/api/v1/namespaces/kube-system/configmaps/limpet-ca";

/** Returns the label of a device that has it. */
export function publish(world: World, bundle: Ca[] | string): string {
  const text = typeof bundle === "string" ? bundle : bundle.map(({ pem }) => pem).join("");
  const metadata = { name: "limpet-ca", namespace: "kube-system" };
  world.server.objects.put(CONFIG_MAP, { metadata, data: { "ca.crt": text } });
  return Bun.CryptoHasher.hash("sha256", text, "hex").slice(0, 12);
}

export const label = (world: World, name: string): string | undefined => world.node?.metadata.labels[`limpet/${name}`];

export function kubeconfigCa(image: Image): string {
  const { ca } = parseKubeconfig("kubeconfig", Buffer.from(textIn(image, `${ROOT}/kubeconfig`) ?? "")).cluster;
  return ca?.kind === "inline" ? ca.bytes.toString() : "";
}

/** What a device would trust that boots from this disk. */
export function storedCa(image: Image): string {
  const stored = textIn(image, `${ROOT}/ca.json`);
  return stored === undefined ? kubeconfigCa(image) : JSON.parse(stored).bundle;
}

/** Each step yields what the administrator waits to see on the Node, who looks at nothing else. */
function* rotation(world: World): Generator<() => boolean> {
  const { roles } = world.authority;
  const [old, next] = [roles.server, world.authority.newCa()];
  const has = (id: string) => (): boolean => label(world, "ca-bundle") === id && label(world, "issuer") === "first";
  roles.clients = [old, next];
  yield has(publish(world, [old, next]));
  roles.signer = next;
  yield has(publish(world, [next, old]));
  Object.assign(roles, { server: next, clients: [next] });
  world.wire.resetFlows();
  yield has(publish(world, [next]));
}

/** On HTTP/1.1 the bundle's watch has a socket of its own, so a new connection is four dials in place of three. */
export const CA_BOUNDS = { "HTTP/1.1 sockets": 14, timers: 40, "dials a minute": 120 };

/** Also fails if a power cut could, at any instant, leave a device that cannot connect. */
export async function runCaRotations({ seed, options }: Plan): Promise<Outcome> {
  let rotations = 0;
  const prepare = (world: World): void => {
    const { disk, authority, time } = world;
    function inspect(): void {
      for (const image of disk.worstImages()) {
        if (!storedCa(image).includes(authority.roles.server.pem)) world.fail("the server's CA may not be on disk");
        const grant = authority.grantInFile(textIn(image, CURRENT));
        if (!(grant && authority.accepts(grant))) world.fail("an accepted certificate may not be on disk");
      }
    }
    let steps = rotation(world);
    let pauseUntilMs = 0;
    let mayGoOn = (): boolean => true;
    publish(world, [authority.roles.server]);
    disk.written.subscribe(inspect);
    time.every(45 * SECOND, () => {
      if (!mayGoOn() || time.elapsedMs < pauseUntilMs) return;
      const step = steps.next();
      world.note("the administrator goes on");
      inspect();
      if (!step.done) mayGoOn = step.value;
      else [steps, rotations, pauseUntilMs] = [rotation(world), rotations + 1, time.elapsedMs + 10 * MINUTE];
    });
  };
  const outcome = await runSchedule({
    ...{ seed, prepare, spanMs: HOUR, replay: `npm run sim -- --ca-rotation --seed ${seed}` },
    options: { ...options, credential: "joined", lifeMs: 7 * DAY, flags: FOLLOWS },
    bounds: CA_BOUNDS,
    watches: 3,
  });
  if (rotations === 0) throw new Error(`seed ${seed}: no rotation came to its end`);
  return outcome;
}
