/** The folder where device plugins have their sockets. */

import { once } from "node:events";
import type { Stats } from "node:fs";
import * as fs from "node:fs/promises";
import { connect } from "node:net";
import { dirname, join } from "node:path";
import { serveUnary } from "../../grpc/server.ts";
import type { UnaryHandler } from "../../grpc/server-connection.ts";
import { onAbort } from "../../system/async.ts";
import { orMissing } from "../../system/disk.ts";

/** The identities of the sockets that this process serves. */
const ownSockets = new Set<string>();

function identityOf({ dev, ino, mtimeMs }: Stats): string {
  return `${dev} ${ino} ${mtimeMs}`;
}

/** Whether another program serves it. */
export async function isServed(path: string): Promise<boolean> {
  if (ownSockets.has(await fs.stat(path).then(identityOf, () => ""))) return false;
  const socket = connect(path);
  const [outcome] = await Promise.allSettled([once(socket, "connect")]);
  socket.destroy();
  return outcome.status === "fulfilled";
}

export async function servePlugins(path: string, handler: UnaryHandler, signal: AbortSignal): Promise<void> {
  const folder = dirname(path);
  await fs.mkdir(folder, { recursive: true, mode: 0o750 });
  const sockets = (await fs.readdir(folder, { withFileTypes: true })).filter((entry) => entry.isSocket());
  if (sockets.length > 0 && (await isServed(path))) throw new Error("another program serves it. Is a kubelet running?");
  // A plugin registers again when it sees its socket go.
  for (const { name } of sockets) await fs.rm(join(folder, name), { force: true });
  await serveUnary(path, handler, signal);
  const identity = identityOf(await fs.stat(path));
  ownSockets.add(identity);
  onAbort(signal, () => ownSockets.delete(identity));
}

export async function findSockets(folder: string): Promise<{ path: string; identity: string }[]> {
  const sockets = [];
  // A plugin may remove its folder or its socket at any moment.
  for (const entry of (await orMissing(fs.readdir(folder, { withFileTypes: true }))) ?? []) {
    if (entry.name.startsWith(".")) continue;
    const path = join(folder, entry.name);
    const stats = entry.isSocket() && (await orMissing(fs.lstat(path)));
    if (stats) sockets.push({ path, identity: identityOf(stats) });
    else if (entry.isDirectory()) sockets.push(...(await findSockets(path)));
  }
  return sockets;
}
