/** Finds or fetches the outside programs that the tests and the demo run. Only Debian packages need root. */
import { createHash } from "node:crypto";
import { chmod, mkdir, mkdtemp, rename, rm } from "node:fs/promises";
import { homedir } from "node:os";
import { basename, join } from "node:path";
import { must, run } from "./process.ts";

export const KUBERNETES_VERSION = "1.34.3";
const ETCD_RELEASE = "v3.6.5";

export type Program =
  | "etcd"
  | "kube-apiserver"
  | "kube-controller-manager"
  | "kube-scheduler"
  | "kubectl"
  | "kubeadm"
  | "kubelet"
  | "kube-proxy";

/** Where programs are looked for. Tests of this file replace these. */
export interface Sources {
  env: Record<string, string | undefined>;
  kubernetesReleases: string;
  etcdReleases: string;
  progress: (line: string) => void;
}

const DEFAULT_SOURCES: Sources = {
  env: process.env,
  kubernetesReleases: "https://dl.k8s.io/release",
  etcdReleases: "https://github.com/etcd-io/etcd/releases/download",
  progress: (line) => console.error(line),
};

/** The architecture as Go and Debian spell it. */
export const GO_ARCH = process.arch === "x64" ? "amd64" : process.arch;

export function cacheDir(env: Sources["env"] = process.env): string {
  return env.LIMPET_CACHE || join(env.XDG_CACHE_HOME || join(homedir(), ".cache"), "limpet");
}

/** A program's path: from KUBEBUILDER_ASSETS, PATH or the cache, else from conda-forge, else from its own releases. */
export async function program(name: Program, overrides: Partial<Sources> = {}): Promise<string> {
  const sources = { ...DEFAULT_SOURCES, ...overrides };
  const cache = join(cacheDir(sources.env), `kubernetes-${KUBERNETES_VERSION}`);
  const places = [sources.env.KUBEBUILDER_ASSETS, sources.env.PATH, join(cache, "conda/bin"), cache];
  const find = (): string | null => Bun.which(name, { PATH: places.filter(Boolean).join(":") });
  const present = find();
  if (present) return present;

  await mkdir(cache, { recursive: true });
  // Only whole results are renamed into the cache, so an interrupted or concurrent run does no harm.
  const stage = await mkdtemp(join(cache, ".stage-"));
  try {
    await fromConda(cache, stage, sources);
    return find() ?? (await fromRelease(name, cache, stage, sources));
  } finally {
    await rm(stage, { recursive: true, force: true });
  }
}

async function fromConda(cache: string, stage: string, { env, progress }: Sources): Promise<void> {
  const packages = ["server", "node", "client"].map((part) => `kubernetes-${part}=${KUBERNETES_VERSION}`);
  for (const name of ["micromamba", "mamba", "conda"]) {
    const conda = Bun.which(name, { PATH: env.PATH ?? "" });
    if (!conda) continue;
    progress(`Installing Kubernetes ${KUBERNETES_VERSION} and etcd from conda-forge with ${name}, once, into ${cache}`);
    const prefix = join(stage, name);
    const started = performance.now();
    const ticker = setInterval(
      () => progress(`  ${name}: ${Math.round((performance.now() - started) / 1000)} s`),
      5000,
    );
    const command = [
      conda,
      "create",
      "-y",
      "-p",
      prefix,
      "--override-channels",
      "-c",
      "conda-forge",
      ...packages,
      "etcd",
    ];
    const result = await run(command, { env, timeoutMs: 30 * 60_000 }).finally(() => clearInterval(ticker));
    // The programs are Go binaries that do not refer to their prefix, so it can move. It fails if another run won.
    if (result.exitCode === 0) return rename(prefix, join(cache, "conda")).catch(() => {});
    progress(`${name} failed:\n${result.stderr.trim()}`);
  }
}

async function fromRelease(name: Program, cache: string, stage: string, sources: Sources): Promise<string> {
  const staged = join(stage, name);
  if (name === "etcd") {
    const folder = `etcd-${ETCD_RELEASE}-linux-${GO_ARCH}`;
    const base = `${sources.etcdReleases}/${ETCD_RELEASE}`;
    await download(`${base}/${folder}.tar.gz`, `${base}/SHA256SUMS`, `${staged}.tar.gz`, sources);
    await must(["tar", "-xzf", `${staged}.tar.gz`, "-C", stage, "--strip-components=1", `${folder}/etcd`]);
  } else {
    const url = `${sources.kubernetesReleases}/v${KUBERNETES_VERSION}/bin/linux/${GO_ARCH}/${name}`;
    await download(url, `${url}.sha256`, staged, sources);
  }
  await chmod(staged, 0o755);
  await rename(staged, join(cache, name));
  return join(cache, name);
}

async function get(url: string): Promise<Response> {
  const response = await fetch(url).catch((error) => String(error));
  if (typeof response !== "string" && response.ok) return response;
  const cause = typeof response === "string" ? response : `HTTP ${response.status}`;
  throw new Error(
    `cannot download ${url}: ${cause}. Install micromamba, or put the program on PATH or in KUBEBUILDER_ASSETS.`,
  );
}

/** `sumsUrl` holds either a bare SHA-256 or the output of sha256sum. */
export async function download(
  url: string,
  sumsUrl: string,
  path: string,
  { progress }: Pick<Sources, "progress">,
): Promise<void> {
  const file = basename(url);
  const sums = (await (await get(sumsUrl)).text()).trim().split("\n");
  const lines = sums.map((line) => line.trim().split(/\s+\*?/));
  const expected = lines.find(([sum, name = file]) => sum?.length === 64 && name === file)?.[0];

  progress(`Downloading ${url}`);
  const response = await get(url);
  const size = Number(response.headers.get("content-length"));
  const hash = createHash("sha256");
  const writer = Bun.file(path).writer();
  let received = 0;
  let shownTenths = 0;
  for await (const chunk of response.body ?? []) {
    hash.update(chunk);
    await writer.write(chunk);
    received += chunk.length;
    const tenths = Math.floor(received / ((size || 1e8) / 10));
    if (tenths > shownTenths) progress(`  ${file}: ${size ? `${tenths * 10}%` : `${tenths * 10} MB`}`);
    shownTenths = tenths;
  }
  await writer.end();
  const actual = hash.digest("hex");
  if (actual !== expected) throw new Error(`${url} has the SHA-256 ${actual}, but ${sumsUrl} says ${expected}`);
}

export const isRoot = process.getuid?.() === 0;

/** For `describe.skipIf(lacksRoot("pods"))`: says loudly what is left out. */
export function lacksRoot(what: string): boolean {
  if (!isRoot) console.error(`\nSKIPPED, because these tests need root: ${what}\n`);
  return !isRoot;
}

/** What the tests need from Debian. A full run as root installs all of these first. */
export const DEBIAN_PACKAGES = {
  clock: ["libfaketime"],
  proxies: ["tinyproxy", "microsocks"],
  network: ["iproute2", "nftables"],
  runtime: ["containerd", "runc", "containernetworking-plugins", "busybox-static", "iptables"],
  registry: ["docker-registry"],
  monitoring: ["prometheus"],
  systemd: ["systemd"],
  release: ["git", "qemu-user-static", "libc6-arm64-cross", "musl", "g++"],
};

/** Installs whichever of these Debian packages are missing, without starting their services. Needs root. */
export async function debianPackages(...names: string[]): Promise<void> {
  if (!Bun.which("dpkg-query")) {
    console.error(`This is not Debian: assuming that the programs of ${names.join(", ")} are installed.`);
    return;
  }
  // biome-ignore lint/suspicious/noTemplateCurlyInString: this is dpkg-query's own syntax.
  const { stdout } = await run(["dpkg-query", "-W", "-f", "${Package} ${db:Status-Status}\n", ...names]);
  const missing = names.filter((name) => !stdout.split("\n").includes(`${name} installed`));
  if (missing.length === 0) return;
  console.error(`Installing with apt-get: ${missing.join(" ")}`);
  const apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=600"];
  // SYSTEMD_OFFLINE turns the packages' `systemctl start` into nothing.
  const env = { ...process.env, DEBIAN_FRONTEND: "noninteractive", SYSTEMD_OFFLINE: "1" };
  await run([...apt, "update"], { env, timeoutMs: 600_000 });
  await must([...apt, "install", "-y", "--no-install-recommends", "--no-remove", ...missing], {
    env,
    timeoutMs: 1_800_000,
  });
}
