/** `npm run release`: every platform's binary, the Debian packages and their checksums. */
import { copyFile, mkdir, rm } from "node:fs/promises";
import { basename, join } from "node:path";
import { version } from "../package.json";
import { compile, REPOSITORY } from "./compile.ts";
import { buildDeb } from "./deb.ts";

/** `runtime` is the package that holds Bun for that platform, and `deb` its Debian architecture. */
const PLATFORMS = [
  { name: "linux-x64", runtime: "bun-linux-x64", deb: "amd64" },
  { name: "linux-arm64", runtime: "bun-linux-aarch64", deb: "arm64" },
  { name: "linux-x64-musl", runtime: "bun-linux-x64-musl" },
  { name: "linux-arm64-musl", runtime: "bun-linux-aarch64-musl" },
];

/** Each platform's Bun ends up inside a binary, so it is installed from the lock file, which has its hash. */
async function installRuntimes(): Promise<string> {
  const folder = join(REPOSITORY, "node_modules/.cache/limpet/runtimes");
  await mkdir(folder, { recursive: true });
  for (const file of ["package.json", "bun.lock"]) await copyFile(join(REPOSITORY, file), join(folder, file));
  const flags = ["--frozen-lockfile", "--ignore-scripts", "--os=linux", "--cpu=*", "--libc=*"];
  await Bun.$`${process.execPath} install ${flags}`.cwd(folder).quiet();
  return join(folder, "node_modules/@oven");
}

const output = join(REPOSITORY, "dist/release");
await rm(output, { recursive: true, force: true });
console.error("Fetching Bun for each platform");
const runtimes = await installRuntimes();

const built = await Promise.all(
  PLATFORMS.map(async ({ name, runtime, deb }) => {
    const cross = { target: `bun-${name}`, runtime: join(runtimes, runtime, "bin/bun") };
    const binary = await compile({ outfile: join(output, `limpet-${name}`), cross });
    return deb ? [binary, await buildDeb(binary, version, deb, output)] : [binary];
  }),
);

let sums = "";
for (const path of built.flat().sort()) {
  const bytes = await Bun.file(path).bytes();
  sums += `${Bun.CryptoHasher.hash("sha256", bytes, "hex")}  ${basename(path)}\n`;
  console.error(`${(bytes.length / 1e6).toFixed(1).padStart(6)} MB  dist/release/${basename(path)}`);
}
await Bun.write(join(output, "SHA256SUMS"), sums);
