/**
 * Carries TCP between network namespaces over a Unix socket, which belongs to none.
 * One end runs in this process. The other is this file run as a script: `forwarder.ts FROM TO`, both in JSON.
 */
import { connect, createServer, type Server } from "node:net";
import { join } from "node:path";
import { tempDir } from "./cleanup.ts";
import { freePort } from "./ports.ts";
import { Child } from "./process.ts";
import { until } from "./wait.ts";

type Address = { path: string } | { host: string; port: number };

function forward(from: Address, to: Address): Promise<Server> {
  const server = createServer({ allowHalfOpen: true, noDelay: true }, (client) => {
    const upstream = connect({ ...to, allowHalfOpen: true, noDelay: true });
    client.on("error", () => upstream.destroy()).pipe(upstream);
    upstream.on("error", () => client.destroy()).pipe(client);
  });
  return new Promise((resolve, reject) => server.once("error", reject).listen(from, () => resolve(server)));
}

/** The forwarded ports of the network namespace of one process. */
export class Forwarder {
  readonly #stops: (() => unknown)[] = [];

  constructor(private readonly pid: number) {}

  /** Returns a loopback port here that leads to `address` there. */
  async expose(address: Address): Promise<number> {
    const path = join(tempDir("forward"), "socket");
    const port = await freePort();
    await this.#start([{ host: "127.0.0.1", port }, { path }], [{ path }, address]);
    return port;
  }

  /** Makes `address` there lead to a loopback port here. */
  publish(address: Address, localPort: number): Promise<void> {
    const path = join(tempDir("forward"), "socket");
    return this.#start([{ path }, { host: "127.0.0.1", port: localPort }], [address, { path }]);
  }

  async #start(here: [Address, Address], there: [Address, Address]): Promise<void> {
    const server = (await forward(...here)).unref();
    const script = [process.execPath, import.meta.path, ...there.map((address) => JSON.stringify(address))];
    const child = new Child(["nsenter", `--net=/proc/${this.pid}/ns/net`, ...script]);
    this.#stops.push(
      () => server.close(),
      () => child.stop(),
    );
    await until("the forwarder to listen", () => child.stdout, { intervalMs: 10, explain: () => child.output });
  }

  async stop(): Promise<void> {
    await Promise.all(this.#stops.splice(0).map((stop) => stop()));
  }
}

if (import.meta.main) {
  await forward(JSON.parse(process.argv[2] ?? ""), JSON.parse(process.argv[3] ?? ""));
  console.log("listening");
}
