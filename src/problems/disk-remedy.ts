import { codeOf } from "../system/errors.ts";

const REMEDIES: Record<string, string> = {
  ENOSPC: "Free some space on that disk.",
  EROFS:
    "The disk is read-only. If dmesg --level=err shows faults on it, check it with fsck. Otherwise mount it writable, or set rootDir to a folder that is.",
  EIO: "The disk may be failing. See what the kernel says: dmesg --level=err",
};

/** What to do about a write that failed, if the error says more than the problem's usual remedy. */
export function diskRemedy(error: unknown): string | undefined {
  return REMEDIES[codeOf(error) ?? ""];
}
