/**
 * Lets a machine-code build start on a device with 256 MiB of memory.
 *
 * Before any of our code runs, such a build maps a sparse table of 256 MiB, a sixteenth of JavaScriptCore's structure
 * heap, and touches a few pages of it. Linux refuses a writable mapping that is larger than RAM and swap together, unless
 * it has MAP_NORESERVE. Bun's mapping function takes that flag as its last argument, and this one call passes false.
 * No build option changes that, so the argument is set to true in the finished executable. Only the kernel's accounting
 * of the mapping differs.
 */
import { open, readFile } from "node:fs/promises";

// The instructions that load the call's arguments, in the pinned Bun for glibc. `from` follows `before`, and becomes `to`.

/** Arguments on the stack are pushed last first: `push 0; push 0` becomes `push 1; push 0`. */
const X64_CALL = { before: "49c1ee044983e6fc4c89f7befdffffff31d2b9010000004531c0", from: "6a006a00", to: "6a016a00" };
/** `mov w7, wzr` becomes `mov w7, #1`. */
export const ARM64_CALL = {
  before: "16fd44d341008012e2031faa23008052e4031f2ae5031f2ac0e67e92e6031f2a",
  from: "e7031f2a",
  to: "27008052",
};

/** Fails unless the executable has exactly one such call, so that another Bun is never changed blindly. */
export async function mapWithoutReserving(executable: string): Promise<void> {
  const bytes = await readFile(executable);
  for (const { before, from, to } of [X64_CALL, ARM64_CALL]) {
    const call = Buffer.from(before + from, "hex");
    const at = bytes.indexOf(call);
    if (at < 0 || at !== bytes.lastIndexOf(call)) continue;
    await using file = await open(executable, "r+");
    await file.write(Buffer.from(to, "hex"), { position: at + before.length / 2 });
    return;
  }
  throw new Error(
    "this Bun does not have the call that build/no-reserve.ts changes. If it maps no large table any more, remove that " +
      "file. Otherwise find the call with: gdb -ex 'catch syscall mmap' -ex 'condition 1 $rsi == 1 << 28' -ex run",
  );
}
