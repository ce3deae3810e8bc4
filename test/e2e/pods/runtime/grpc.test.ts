/** limpet's gRPC against Go's: containerd as the server, and its ctr as the client. */
import { describe, expect, test } from "bun:test";
import { join } from "node:path";
import { RuntimeClient } from "../../../../src/cri/client.ts";
import { message, string } from "../../../../src/cri/codec.ts";
import { serveUnary } from "../../../../src/grpc/server.ts";
import { scoped } from "../../../../src/system/async.ts";
import { realClock } from "../../../../src/system/clock.ts";
import { Host } from "../../../support/host.ts";
import { BUSYBOX } from "../../../support/images.ts";
import { Network } from "../../../support/network.ts";
import { lacksRoot } from "../../../support/tools.ts";
import { until } from "../../../support/wait.ts";

describe.skipIf(lacksRoot("gRPC against containerd"))("gRPC", () => {
  test("containerd tells of an exit, and ctr can call limpet's server", async () => {
    await using network = await Network.create();
    await using host = await Host.start({ network });
    await scoped(new AbortController().signal, async (signal) => {
      const client = new RuntimeClient(host.containerd.socket, realClock());
      const exits: string[] = [];
      const watching = client.watchExits("containerd", (id) => exits.push(id), signal).catch((error) => error);
      await client.call("Version", {}, signal);
      await host.containerd.ctr("run", "--rm", BUSYBOX, "brief", "true");
      await until("the exit", () => exits.includes("brief"));
      await host.stopRuntime();
      expect(await watching).toMatchObject({ status: 14 });

      const socket = join(host.dir, "own.sock");
      const version = message({ version: [1, string] }).encode({ version: "served-by-limpet" });
      await serveUnary(socket, async () => version, signal);
      expect(await host.sh(`ctr --address ${socket} version 2>&1 || true`)).toContain("served-by-limpet");
    });
  });
});
