/** Makes a Debian package with nothing but tar, so that a release can be built on any Linux. */
import { chmod, mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { description } from "../package.json";
import {
  BINARY,
  digest,
  PACKAGED_BINARY,
  PACKAGED_UNIT,
  PREVIOUS_BINARY,
  RESTORE_PACKAGE,
} from "../src/install/files.ts";
import { purgeTable } from "../src/install/purge.ts";

export async function tarball(files: Record<string, [content: Blob | string, mode: number]>): Promise<Uint8Array> {
  const root = await mkdtemp(join(tmpdir(), "limpet-deb-"));
  try {
    for (const [path, [content, mode]] of Object.entries(files)) {
      await Bun.write(join(root, path), content);
      await chmod(join(root, path), mode);
    }
    const fixed = ["--sort=name", "--owner=root:0", "--group=root:0", "--mode=u+rw,go=rX"];
    return (await Bun.$`tar -C ${root} ${fixed} --mtime=@${process.env.SOURCE_DATE_EPOCH ?? 0} -czf - .`.quiet())
      .stdout;
  } finally {
    await rm(root, { recursive: true, force: true });
  }
}

/** One member of an ar archive: a header of fixed-width fields, and content padded to an even length. */
function member(name: string, content: Uint8Array): (string | Uint8Array)[] {
  const header = name.padEnd(16) + "0".padEnd(12) + "0".padEnd(6) + "0".padEnd(6) + "100644".padEnd(8);
  return [`${header}${String(content.length).padEnd(10)}\`\n`, content, content.length % 2 ? "\n" : ""];
}

/** Writes limpet_VERSION_ARCH.deb into `folder`, and returns its path. `arch` is in Debian's spelling. */
export async function buildDeb(binary: string, version: string, arch: string, folder: string): Promise<string> {
  // In Debian's order only a tilde sorts a pre-release before its release.
  const debianVersion = version.replace("-", "~");
  const control = `Package: limpet
Version: ${debianVersion}
Architecture: ${arch}
Maintainer: The limpet project
Installed-Size: ${Math.ceil(Bun.file(binary).size / 1024)}
Depends: libc6
Section: admin
Priority: optional
Description: Kubernetes node agent for small edge devices
 ${description}.
`;
  const read = (name: string): Promise<string> => Bun.file(join(import.meta.dir, name)).text();
  const inserts: Record<string, string> = {
    "@SHA256@": await digest(binary),
    "@PURGED@": purgeTable(),
    "@TRIAL_UNIT@": (await read("limpet-trial.service")).replace(BINARY, PACKAGED_BINARY).trim(),
    "@ROLLBACK_UNIT@": (await read("limpet-rollback.service")).replace(PREVIOUS_BINARY, RESTORE_PACKAGE).trim(),
  };
  const scripts = await Promise.all(
    ["preinst", "postinst", "prerm", "postrm"].map(async (name) => {
      const text = await read(`debian/${name}`);
      return [name, [text.replace(/@[A-Z_\d]+@/g, (mark) => inserts[mark] ?? mark), 0o755]];
    }),
  );
  const unit = await read("limpet.service");
  const data = await tarball({
    [PACKAGED_BINARY]: [Bun.file(binary), 0o755],
    [PACKAGED_UNIT]: [unit.replace(BINARY, PACKAGED_BINARY), 0o644],
  });
  const path = join(folder, `limpet_${debianVersion}_${arch}.deb`);
  const parts = [
    "!<arch>\n",
    ...member("debian-binary", Buffer.from("2.0\n")),
    ...member("control.tar.gz", await tarball({ control: [control, 0o644], ...Object.fromEntries(scripts) })),
    ...member("data.tar.gz", data),
  ];
  await Bun.write(path, new Blob(parts));
  return path;
}
