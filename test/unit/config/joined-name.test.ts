import { expect, test } from "bun:test";
import { parseArguments } from "../../../src/config/arguments.ts";
import { nameFile } from "../../../src/config/joined-name.ts";
import { loadSettings, SETTING_FLAGS } from "../../../src/config/settings.ts";
import { realSystem } from "../../../src/system/system.ts";
import { tempDir } from "../../support/cleanup.ts";
import { certificateUser } from "../../support/kubeconfig.ts";
import { Authority } from "../../support/pki.ts";

const certified = certificateUser(await (await Authority.create()).issueNode("certified"));

test.each([
  ["a certificate's", certified, [], "certified"],
  ["the one that was Ready with a token", { token: "t" }, [], "remembered"],
  ["the host's, before a join", undefined, [], "from-dhcp"],
  ["the one that is set", certified, ["--hostname-override=set"], "set"],
])("the node's name is %s", async (_, user, flags, expected) => {
  const dir = tempDir();
  const system = { ...realSystem(), machine: { hostname: () => "from-dhcp" } };
  await nameFile(system.disk, dir).write({ version: 1, name: "remembered" });
  const kubeconfig = {
    "current-context": "c",
    contexts: [{ name: "c", context: { cluster: "c", user: "u" } }],
    clusters: [{ name: "c", cluster: { server: "https://127.0.0.1:1" } }],
    users: [{ name: "u", user }],
  };
  if (user) await Bun.write(`${dir}/kubeconfig`, JSON.stringify(kubeconfig));
  expect((await loadSettings(parseArguments([`--root-dir=${dir}`, ...flags], SETTING_FLAGS), system)).nodeName).toBe(
    expected,
  );
});
