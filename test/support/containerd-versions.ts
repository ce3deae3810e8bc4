/** The containerds of other Debian suites. They are unpacked into the cache, beside the containerd that is installed. */
import { existsSync } from "node:fs";
import { chmod, mkdir, mkdtemp, readdir, rename, rm } from "node:fs/promises";
import { join } from "node:path";
import { must } from "./process.ts";
import { cacheDir, download, GO_ARCH } from "./tools.ts";

export const SUITES = { 1.7: "trixie", 2: "forky" };
/** User namespaces need 1.2. The runc of those suites needs a newer C library than Debian 12 has. */
const RUNC = "runc=1.4";
const RUNC_RELEASE = "https://github.com/opencontainers/runc/releases/download/v1.4.0";
const TIMEOUT = { timeoutMs: 1_800_000 };

/** The one in apt's sources. It is found on a new machine too, which has no lists yet. */
async function debianMirror(): Promise<string> {
  const targets = await must(["apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"]);
  const codename = (await must(["sh", "-c", '. /etc/os-release; echo "$VERSION_CODENAME"'])).trim();
  const mirrors = targets.split("\n").flatMap((line) => {
    const [release, uri] = line.split(" ");
    return uri && (release === codename || release === "stable") ? [uri] : [];
  });
  // Other makers name their suites after Debian's too.
  const mirror = mirrors.find((uri) => /^\S+:\/\/[^/]+\/debian\/?$/.test(uri)) ?? mirrors[0];
  if (!mirror) throw new Error(`apt has no source for Debian ${codename}, so no other containerd can be fetched`);
  return mirror;
}

/** Unpacks packages of a suite into `root`, with lists of its own, so that this machine's apt is left as it is. */
export async function unpackPackages(
  suite: string,
  names: string[],
  architecture: string,
  root: string,
): Promise<void> {
  const stage = await mkdtemp(join(cacheDir(), ".stage-"));
  try {
    const mirror = await debianMirror();
    const options = `arch=${architecture} signed-by=/usr/share/keyrings/debian-archive-keyring.gpg`;
    await Bun.write(join(stage, "sources.list"), `deb [${options}] ${mirror} ${suite} main\n`);
    await mkdir(join(stage, "lists/partial"), { recursive: true });
    const settings = [
      `Dir::Etc::SourceList=${stage}/sources.list`,
      "Dir::Etc::SourceParts=/dev/null",
      `Dir::State::Lists=${stage}/lists`,
      `Dir::Cache=${stage}`,
      `APT::Architecture=${architecture}`,
      "Acquire::Languages=none",
    ];
    const apt = ["apt-get", "-qq", ...settings.flatMap((setting) => ["-o", setting])];
    await must([...apt, "update"], TIMEOUT);
    await must([...apt, "download", ...names], { ...TIMEOUT, cwd: stage });
    for (const file of await readdir(stage))
      if (file.endsWith(".deb")) await must(["dpkg", "-x", join(stage, file), root]);
  } finally {
    await rm(stage, { recursive: true, force: true });
  }
}

async function containerdFolder(version: keyof typeof SUITES): Promise<string> {
  const suite = SUITES[version];
  const folder = join(cacheDir(), `containerd-${suite}`);
  if (existsSync(folder)) return folder;
  console.error(`Unpacking containerd ${version} from Debian ${suite}, once, into ${folder}`);
  await mkdir(cacheDir(), { recursive: true });
  const stage = await mkdtemp(join(cacheDir(), ".stage-"));
  try {
    await unpackPackages(suite, ["containerd"], GO_ARCH, stage);
    // It fails if another run won.
    await rename(stage, folder).catch(() => {});
  } finally {
    await rm(stage, { recursive: true, force: true });
  }
  return folder;
}

/** From conda-forge, else from its own release. conda's names its libraries by their whole path, so it cannot move. */
export async function runcFolder(env = process.env, release = RUNC_RELEASE): Promise<string> {
  const folder = join(cacheDir(env), RUNC.replace("=", "-"));
  if (existsSync(join(folder, "bin/runc"))) return folder;
  const conda = ["micromamba", "mamba", "conda"].find((name) => Bun.which(name, { PATH: env.PATH ?? "" }));
  if (!conda) {
    const staged = join(folder, `bin/.runc-${process.pid}`);
    await mkdir(join(folder, "bin"), { recursive: true });
    await download(`${release}/runc.${GO_ARCH}`, `${release}/runc.sha256sum`, staged, { progress: console.error });
    await chmod(staged, 0o755);
    await rename(staged, join(folder, "bin/runc"));
    return folder;
  }
  console.error(`Installing ${RUNC} from conda-forge, once, into ${folder}`);
  await must([conda, "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", RUNC], TIMEOUT);
  return folder;
}

/** The PATH that leads to that containerd, its shim, ctr and runc. */
export async function containerdPath(version: keyof typeof SUITES): Promise<string> {
  return `${await containerdFolder(version)}/usr/bin:${await runcFolder()}/bin`;
}
