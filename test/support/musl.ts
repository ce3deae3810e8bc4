import { join } from "node:path";
import { tempDir } from "./cleanup.ts";
import { must, run } from "./process.ts";

/** What glibc's libstdc++ asks of the C library and musl lacks. None of it matters to a program that does not throw. */
const SHIM = `
  char __libc_single_threaded;
  int _dl_find_object() { return -1; }
  int __cxa_thread_atexit_impl() { return 0; }
  void arc4random() { __builtin_trap(); }
  void __strftime_l() { __builtin_trap(); }`;

/**
 * Debian has musl but no libstdc++ for it. This links one from the parts of glibc's that `binary` needs,
 * and returns the folder to put in LD_LIBRARY_PATH.
 */
export async function libstdcxxForMusl(binary: string): Promise<string> {
  const dir = tempDir("musl");
  await Bun.write(join(dir, "shim.c"), SHIM);
  const { stderr } = await run([binary, "--version"]);
  const needed = [...stderr.matchAll(/: (\S+): symbol not found/g)].map(([, symbol]) => `-Wl,-u,${symbol}`);
  const libraries = ["-l:crtbeginS.o", "-l:libstdc++.a", "-lgcc_eh", "-lgcc", "-l:crtendS.o"];
  const flags = ["-shared", "-fPIC", "-nostdlib", "-Wl,--gc-sections", "-o", "libstdc++.so.6"];
  await must(["g++", ...flags, ...needed, "-xc", "shim.c", ...libraries], { cwd: dir });
  return dir;
}
