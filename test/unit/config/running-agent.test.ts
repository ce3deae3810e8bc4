import { expect, test } from "bun:test";
import { parseArguments } from "../../../src/config/arguments.ts";
import { loadAgentSettings } from "../../../src/config/running-agent.ts";

const missing = () => Promise.reject(Object.assign(new Error("missing"), { code: "ENOENT" }));

/** What a command with no flags finds on a device that runs those command lines, and has those folders. */
function found(commands, folders = {}) {
  const pids = commands.map((_, at) => String(9_000_000 + at));
  const files = pids.flatMap((pid, at) => [
    [`/proc/${pid}/cmdline`, `${commands[at].replaceAll(" ", "\0")}\0`],
    [`/proc/${pid}/status`, "Uid:\t0\n"],
    [`/proc/${pid}/environ`, "HTTPS_PROXY=http://proxy/?a=b\0"],
  ]);
  const disk = {
    read: async (path) => new Map(files).get(path) ?? missing(),
    list: async (path) => ({ "/proc": pids, ...folders })[path] ?? missing(),
    readlink: async (path) => (path.endsWith("/cwd") ? "/opt" : "limpet"),
  };
  return loadAgentSettings(parseArguments([], {}), { disk, env: {}, machine: { hostname: () => "edge" } });
}

test("the agent's environment is taken, and its relative paths start at its own folder", async () => {
  expect(await found(["kubelet --kubeconfig=kubelet.conf --resolv-conf="])).toMatchObject({
    settings: { kubeconfig: "/opt/kubelet.conf", resolvConf: "" },
    env: { HTTPS_PROXY: "http://proxy/?a=b" },
  });
});

test("an agent with a state folder of its own is taken if it is the device's only one", async () => {
  const rootDir = async (...device) => (await found(...device)).settings.rootDir;
  const [first, second] = ["limpet --root-dir=/a", "limpet --root-dir=/b"];
  expect(await rootDir([first, "limpet wait"])).toBe("/a");
  expect(await rootDir([first, second])).toBe("/var/lib/limpet");
  expect(await rootDir([first], { "/var/lib/limpet": [] })).toBe("/var/lib/limpet");
  expect(await rootDir([first, "kubelet --root-dir=/k"])).toBe("/k");
});
