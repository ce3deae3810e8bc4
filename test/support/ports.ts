import { randomInt } from "node:crypto";
import { createServer, type ListenOptions, type Server } from "node:net";

function tryListen(options: ListenOptions): Promise<Server | undefined> {
  return new Promise((resolve) => {
    const server = createServer();
    server.once("error", () => resolve(undefined));
    server.listen(options, () => resolve(server.unref()));
  });
}

/**
 * A TCP port that nothing listens on, and that stays ours until this process ends.
 * It lies below the kernel's ephemeral range, and other runs see it is taken by an abstract socket named after it.
 */
export async function freePort(): Promise<number> {
  for (let attempt = 0; attempt < 1000; attempt++) {
    const port = randomInt(20_000, 30_000);
    if (!(await tryListen({ path: `\0limpet-test-port-${port}` }))) continue;
    const probe = await tryListen({ host: "127.0.0.1", port });
    if (!probe) continue;
    await new Promise((resolve) => probe.close(resolve));
    return port;
  }
  throw new Error("no free port between 20000 and 30000");
}

/** Listens on a loopback port, and returns it. */
export async function listen(server: Server, port?: number, host = "127.0.0.1"): Promise<number> {
  const chosen = port ?? (await freePort());
  await new Promise<void>((resolve, reject) => server.once("error", reject).listen(chosen, host, resolve));
  return chosen;
}
