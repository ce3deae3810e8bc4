import { closeSync, fstatSync, openSync } from "node:fs";
import { createServer } from "node:net";
import type { Cancel } from "./clock.ts";
import type { Libc } from "./libc.ts";

/**
 * Without FFI, an abstract socket is the lock. It also vanishes with its process, but works only within one network
 * namespace.
 */
function lockByName(name: string): Promise<Cancel | undefined> {
  return new Promise((resolve) => {
    const server = createServer((socket) => socket.destroy());
    server.once("error", () => resolve(undefined));
    server.listen(`\0${name}`, () => resolve(() => void server.close()));
    server.unref();
  });
}

/** Locks a folder for this process, writing nothing. Resolves to the way to unlock, or `undefined` if another has it. */
export async function lockFolder(libc: Libc | undefined, folder: string): Promise<Cancel | undefined> {
  const fd = openSync(folder, "r");
  if (libc?.tryLock(fd)) return (): void => closeSync(fd);
  const { dev, ino } = fstatSync(fd);
  closeSync(fd);
  return libc ? undefined : lockByName(`limpet-${dev}-${ino}`);
}
