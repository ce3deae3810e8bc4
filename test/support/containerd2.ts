/** containerd 2, which no stable Debian has yet. It is unpacked into the cache, beside the containerd that is installed. */
import { existsSync } from "node:fs";
import { mkdir, mkdtemp, readdir, rename, rm } from "node:fs/promises";
import { join } from "node:path";
import { must } from "./process.ts";
import { cacheDir, GO_ARCH } from "./tools.ts";

const SUITE = "forky";
/** User namespaces need 1.2. That suite's runc needs a newer C library than a stable Debian has. */
const RUNC = "runc=1.4";
const TIMEOUT = { timeoutMs: 1_800_000 };

/** Unpacks packages of that suite into `root`, with lists of its own, so that this machine's apt is left as it is. */
export async function unpackNewerPackages(names: string[], architecture: string, root: string): Promise<void> {
  const stage = await mkdtemp(join(cacheDir(), ".stage-"));
  try {
    const targets = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"];
    const [mirror = "http://deb.debian.org/debian"] = (await must(targets)).split("\n").filter(Boolean);
    const options = `arch=${architecture} signed-by=/usr/share/keyrings/debian-archive-keyring.gpg`;
    await Bun.write(join(stage, "sources.list"), `deb [${options}] ${mirror} ${SUITE} main\n`);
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

async function containerdFolder(): Promise<string> {
  const folder = join(cacheDir(), `containerd-${SUITE}`);
  if (existsSync(folder)) return folder;
  console.error(`Unpacking containerd 2 from Debian ${SUITE}, once, into ${folder}`);
  await mkdir(cacheDir(), { recursive: true });
  const stage = await mkdtemp(join(cacheDir(), ".stage-"));
  try {
    await unpackNewerPackages(["containerd"], GO_ARCH, stage);
    // It fails if another run won.
    await rename(stage, folder).catch(() => {});
  } finally {
    await rm(stage, { recursive: true, force: true });
  }
  return folder;
}

/** It names its libraries by their whole path, so it is installed where it stays. */
async function runcFolder(): Promise<string> {
  const folder = join(cacheDir(), RUNC.replace("=", "-"));
  if (existsSync(join(folder, "bin/runc"))) return folder;
  const conda = ["micromamba", "mamba", "conda"].find((name) => Bun.which(name));
  if (!conda) throw new Error("the tests on containerd 2 take runc from conda-forge. Install micromamba.");
  console.error(`Installing ${RUNC} from conda-forge, once, into ${folder}`);
  await must([conda, "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", RUNC], TIMEOUT);
  return folder;
}

/** The PATH that leads to containerd 2, its shim, ctr and runc. */
export async function containerd2Path(): Promise<string> {
  return `${await containerdFolder()}/usr/bin:${await runcFolder()}/bin`;
}
