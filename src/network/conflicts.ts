/** What else on the device, or of the cluster's, gets in the pod network's way. */
import { readFile } from "node:fs/promises";
import { toolPath } from "../pods/host/programs.ts";
import type { Pod } from "../pods/spec/pod.ts";
import { type Problem, problem } from "../problems/problem.ts";
import { messageOf } from "../system/errors.ts";
import { type Cidr, contains, formatCidr } from "../values/cidr.ts";
import type { DeviceAddress } from "./device-links.ts";
import type { LocalPod } from "./local-pod.ts";
import { type BaseChain, foreignChains, type Runner, runTool } from "./nftables.ts";
import { familyWord } from "./rules.ts";

export const NETWORK_LABEL = "limpet/network";

function blockedBy(
  { family, table, name, hook }: Omit<BaseChain, "dropsByPolicy">,
  range: Cidr,
  iptables = `${familyWord(range.family)}tables`,
): Problem {
  const cidr = formatCidr(range);
  const sides = hook === "forward" ? ["saddr", "daddr"] : ["saddr"];
  // iptables can no longer read a table of its own once nft has added to it.
  const commands = sides.map((side) =>
    /^(INPUT|FORWARD)$/.test(name)
      ? `${iptables} -I ${name} -${side[0]} ${cidr} -j ACCEPT`
      : `nft insert rule ${family} ${table} ${name} ${familyWord(range.family)} ${side} ${cidr} accept`,
  );
  const lost = hook === "forward" ? "pods' traffic" : "pods' lookups";
  return problem(
    "pod-network-blocked",
    `the chain ${name} of the firewall table ${family} ${table} drops by default, and has no rule for ${lost}`,
    table === "firewalld"
      ? `firewall-cmd --permanent --zone=trusted --add-source=${cidr}; firewall-cmd --reload`
      : `Accept ${cidr} in that firewall's own configuration. Until the next boot: ${commands.join("; ")}`,
  );
}

/** Gives a problem in place of the rules if they cannot be read. */
function listRules(system: Runner, table: string, argv: string[], signal: AbortSignal): Promise<string | Problem> {
  return runTool(system, argv, "", signal).catch((error) => {
    signal.throwIfAborted();
    const message = `cannot check whether the firewall table ${table} lets pods pass: ${messageOf(error)}`;
    return problem("pod-support-failing", message);
  });
}

/** A rule with no match, as `nft` lists it. firewalld ends its chains with one. */
const REFUSES_ALL = /^\t\t(counter packets \d+ bytes \d+ )?(drop|reject|xt target "?REJECT)\b/m;

/** Docker, ufw and their like drop by default. A table that names the pods' range or links is taken to let them pass. */
export async function nftablesProblems(system: Runner, ranges: Cidr[], signal: AbortSignal): Promise<Problem[]> {
  const found: Problem[] = [];
  for (const [table, chains] of Map.groupBy(foreignChains(), ({ family, table }) => `${family} ${table}`)) {
    const listed = await listRules(system, table, ["nft", "list", "table", ...table.split(" ")], signal);
    if (typeof listed !== "string") {
      // It may have been deleted meanwhile.
      if (foreignChains().some((chain) => `${chain.family} ${chain.table}` === table)) found.push(listed);
      continue;
    }
    const bodies = bodiesIn(listed);
    for (const chain of chains) {
      if (!chain.dropsByPolicy && !REFUSES_ALL.test(bodies.get(chain.name) ?? "")) continue;
      const affected = ranges.filter(({ family }) => [familyWord(family), "inet"].includes(chain.family));
      const rules = rulesReachedFrom(bodies, chain.name);
      const isNamed = (range: Cidr): boolean => rules.includes(formatCidr(range)) || rules.includes('"veth*"');
      found.push(...affected.filter((range) => !isNamed(range)).map((range) => blockedBy(chain, range)));
    }
  }
  return found;
}

export async function iptablesProblems(system: Runner, ranges: Cidr[], signal: AbortSignal): Promise<Problem[]> {
  return (await Promise.all(ranges.map((range) => legacyProblems(system, range, signal)))).flat();
}

/** The older iptables keeps its tables apart from nftables. Listing one would load it, so the kernel is asked first. */
async function legacyProblems(system: Runner, range: Cidr, signal: AbortSignal): Promise<Problem[]> {
  const family = familyWord(range.family);
  const tables = await readFile(`/proc/net/${family}_tables_names`, "utf8").catch(() => "");
  const program = `${family}tables-legacy`;
  if (!/^filter$/m.test(tables) || !Bun.which(program, { PATH: toolPath(system.env) })) return [];
  const rules = await listRules(system, `${family} filter`, [program, "-w", "5", "-S"], signal);
  if (typeof rules !== "string") return [rules];
  if (rules.includes(formatCidr(range)) || rules.includes("veth+")) return [];
  const refusals = rules.matchAll(/^-[PA] (INPUT|FORWARD) (?:-j )?(?:DROP|REJECT)\b/gm);
  return [...new Set(refusals.map(([, name = ""]) => name))].map((name) =>
    blockedBy({ family, table: "filter", name, hook: name.toLowerCase() }, range, program),
  );
}

/** The text of each chain and set of a table, by name. */
function bodiesIn(table: string): Map<string, string> {
  return new Map(table.matchAll(/^\t\w+ (\S+) \{(.*?)^\t\}/gms).map(([, name = "", body = ""]) => [name, body]));
}

/** The text of a chain, and of the chains and sets that it leads to. */
function rulesReachedFrom(bodies: Map<string, string>, chain: string): string {
  const reached = new Set([chain]);
  for (const name of reached)
    for (const [, next = ""] of bodies.get(name)?.matchAll(/(?:jump |goto |@)([\w./-]+)/g) ?? []) reached.add(next);
  return [...reached].map((name) => bodies.get(name)).join();
}

export function overlapProblem(ranges: Cidr[], device: DeviceAddress[]): Problem | undefined {
  for (const range of ranges) {
    const found = device.find(({ ip, network }) => contains(range, ip) || contains(network, range.address));
    if (!found) continue;
    const message = `the pods' range ${formatCidr(range)} overlaps ${formatCidr(found.network)} on ${found.link}`;
    return problem("pod-cidr-in-use", message);
  }
  return undefined;
}

/** A sandbox keeps its address for life, whatever becomes of the setting. */
export function strandedProblem(pods: Pick<LocalPod, "namespace" | "name">[]): Problem | undefined {
  const names = pods.map(({ namespace, name }) => `${namespace}/${name}`);
  const message = `these pods still have an address from the pod network that was set before: ${names.sort().join(", ")}`;
  return names.length > 0 ? problem("pod-network-changed", message) : undefined;
}

const KEEP_OFF = JSON.stringify({
  spec: {
    template: {
      spec: {
        affinity: {
          nodeAffinity: {
            requiredDuringSchedulingIgnoredDuringExecution: {
              nodeSelectorTerms: [
                {
                  matchExpressions: [
                    { key: "kubernetes.io/os", operator: "In", values: ["linux"] },
                    { key: NETWORK_LABEL, operator: "DoesNotExist" },
                  ],
                },
              ],
            },
          },
        },
      },
    },
  },
});

/** For a pod of the cluster's kube-proxy or flannel. They tolerate every taint, so only an affinity keeps them off. */
export function redundantPodProblem({ metadata, spec }: Pod): Problem | undefined {
  const { namespace, name, labels } = metadata;
  // A DaemonSet names its pods after itself.
  const daemonSet = name.replace(/-\w{5}$/, "");
  const names = [labels["k8s-app"], labels.app, labels["app.kubernetes.io/name"], daemonSet];
  if (!spec.hostNetwork || !names.some((it) => /^(kube-proxy|(kube-)?flannel(-ds)?)$/.test(it ?? ""))) return undefined;
  return problem(
    "network-pod-held",
    `the pod ${namespace}/${name} is not started, since limpet gives this device its network and Services`,
    `Keep its DaemonSet off such devices: kubectl -n ${namespace} patch daemonset ${daemonSet} -p '${KEEP_OFF}'`,
  );
}
