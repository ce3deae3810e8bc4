/** The system calls for netlink and for network namespaces, which Bun has no API for. */
import { dlopen, type Library } from "bun:ffi";
import type { Family } from "../values/cidr.ts";

export const ADDRESS_FAMILY: Record<Family, number> = { 4: 2, 6: 10 };

const CALLS = {
  socket: { args: ["i32", "i32", "i32"], returns: "i32" },
  send: { args: ["i32", "ptr", "u64", "i32"], returns: "i32" },
  recv: { args: ["i32", "ptr", "u64", "i32"], returns: "i32" },
  close: { args: ["i32"], returns: "i32" },
  bind: { args: ["i32", "ptr", "u32"], returns: "i32" },
  listen: { args: ["i32", "i32"], returns: "i32" },
  connect: { args: ["i32", "ptr", "u32"], returns: "i32" },
  poll: { args: ["ptr", "u64", "i32"], returns: "i32" },
  unshare: { args: ["i32"], returns: "i32" },
  setns: { args: ["i32", "i32"], returns: "i32" },
} as const;

let library: Library<typeof CALLS> | undefined;

/** Throws where FFI is unavailable. */
export function syscalls(): Library<typeof CALLS>["symbols"] {
  // musl's loader answers to this name too.
  library ??= dlopen("libc.so.6", CALLS);
  return library.symbols;
}
