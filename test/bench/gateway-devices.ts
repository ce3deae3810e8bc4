/**
 * `gateway-devices.ts KUBECONFIG SERVICE COUNT FOLDER`: that many devices in this one process, each with a Node, a key and a
 * connection of its own. They run the agent's own client of the gateway, and nothing else of the agent.
 */
import { join } from "node:path";
import { GatewayClient } from "../../src/gateway/device/client.ts";
import { KubeconfigFile } from "../../src/identity/sources/kubeconfig-file.ts";
import { Api } from "../../src/kube/api.ts";
import { NodeSchema } from "../../src/kube/objects.ts";
import { NodeView } from "../../src/node/node-view.ts";
import { TrustedTime } from "../../src/pki/trusted-time.ts";
import { ProblemBoard } from "../../src/problems/board.ts";
import { silentLog } from "../../src/system/log.ts";
import { realSystem } from "../../src/system/system.ts";
import { fixedCredential } from "../../src/transport/access.ts";
import { Link } from "../../src/transport/link.ts";
import { realNetwork } from "../../src/transport/real-network.ts";
import { parseService } from "../../src/values/service.ts";

const [path = "", service = "", count = "", folder = ""] = process.argv.slice(2);
const system = realSystem();
const { clock } = system;
const { signal } = new AbortController();
const log = silentLog();
const kubeconfig = new KubeconfigFile(system, path, "KUBECONFIG");
const { config, endpoint } = await kubeconfig.load();
const credentials = fixedCredential({ endpoint, pair: (await kubeconfig.staticCredential(config)).pair, headers: {} });

for (let index = 0; index < Number(count); index++) {
  const name = `waiting-${index}`;
  const network = realNetwork(clock, undefined);
  const link = new Link({ system, network, credentials, signal, time: new TrustedTime(clock), maxRedialMs: 7000 });
  const api = new Api(link, clock, link.connected);
  const view = new NodeView(api, name);
  view.observe(
    await api.call({ method: "POST", path: "/api/v1/nodes", body: { metadata: { name } } }, NodeSchema, signal),
  );
  const client = new GatewayClient({
    ...{ system, log, api, link, view, service: parseService(service), certDir: join(folder, name) },
    problems: new ProblemBoard(clock, log),
    serve: (stream) => stream.destroy(),
  });
  void client.run(signal);
}
