/** The folder where device plugins have their sockets. */

import { once } from "node:events";
import * as fs from "node:fs/promises";
import { connect } from "node:net";
import { dirname, join } from "node:path";
import { serveUnary } from "../../grpc/server.ts";
import type { UnaryHandler } from "../../grpc/server-connection.ts";
import { orMissing } from "../../system/disk.ts";

export async function isServed(path: string): Promise<boolean> {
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
}

export async function findSockets(folder: string): Promise<{ path: string; identity: string }[]> {
  const sockets = [];
  // A plugin may remove its folder or its socket at any moment.
  for (const entry of (await orMissing(fs.readdir(folder, { withFileTypes: true }))) ?? []) {
    if (entry.name.startsWith(".")) continue;
    const path = join(folder, entry.name);
    const stats = entry.isSocket() && (await orMissing(fs.lstat(path)));
    if (stats) sockets.push({ path, identity: `${stats.ino} ${stats.mtimeMs}` });
    else if (entry.isDirectory()) sockets.push(...(await findSockets(path)));
  }
  return sockets;
}
