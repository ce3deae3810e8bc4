/** The kernel's firewall. `nft` writes it. Netlink reads it, which is cheap enough to do every few seconds. */
import { toolPath } from "../pods/host/programs.ts";
import { withDeadline } from "../system/async.ts";
import { codeOf } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import type { Family } from "../values/cidr.ts";
import { attribute, attributeList, attributes, dump, NETLINK_NETFILTER, request, unlessAbsent } from "./netlink.ts";
import { TABLE } from "./rules.ts";
import { ADDRESS_FAMILY } from "./syscalls.ts";

export type Runner = Pick<System, "clock" | "run" | "env">;

const [GET_TABLE, GET_CHAIN, GET_RULE, GET_ELEMENTS, GET_GENERATION] = [0xa01, 0xa04, 0xa07, 0xa0d, 0xa10];
const TIMEOUT_MS = 60_000;
const FAMILY_NAMES: Record<number, string> = { 1: "inet", 2: "ip", 10: "ip6" };
const HOOK_NAMES: Record<number, string> = { 1: "input", 2: "forward" };

const header = (family?: Family): Buffer => Buffer.from([family ? ADDRESS_FAMILY[family] : 0, 0, 0, 0]);
const textOf = (value: Buffer | undefined): string => value?.toString().replace(/\0.*/s, "") ?? "";

/** The program is started before this first waits, and so in the caller's network namespace. */
export async function runTool(system: Runner, argv: string[], input: string, parent: AbortSignal): Promise<string> {
  const [program] = argv;
  const command = { argv, input, env: { PATH: toolPath(system.env) }, maxOutputBytes: 8 << 20 };
  let complaint = "";
  const late = (): Error => new Error(`${program} did not finish in a minute`);
  const { exit, stdout } = await withDeadline(system.clock, TIMEOUT_MS, parent, late, (signal) =>
    system.run(command, signal, (text) => {
      complaint = (complaint + text).slice(0, 400);
    }),
  ).catch((error) => {
    throw codeOf(error) === "ENOENT" ? new Error(`the program ${program} is not installed`) : error;
  });
  if (exit !== 0) throw new Error(`${program} failed: ${complaint.replace(/[\^~]{2,}/g, "").trim() || `exit ${exit}`}`);
  return stdout;
}

/** A script takes effect whole and at one instant, or not at all. */
export async function loadRules(system: Runner, script: string, signal: AbortSignal): Promise<void> {
  await runTool(system, ["nft", "-f", "-"], script, signal);
}

/** It changes whenever anybody changes any table. */
export function generation(): number | undefined {
  return attributes(request(NETLINK_NETFILTER, GET_GENERATION, [header()])?.subarray(4))
    .get(1)
    ?.readUInt32BE();
}

/** Each table that is made gets a new handle. Undefined if there is none, as on a kernel with no nftables. */
function tableHandle(family: Family): string | undefined {
  try {
    const reply = request(NETLINK_NETFILTER, GET_TABLE, [header(family), attribute(1, TABLE)]);
    return attributes(reply?.subarray(4)).get(4)?.toString("hex") ?? "";
  } catch (error) {
    if (codeOf(error) === "EPERM") throw error;
    return undefined;
  }
}

/** The families in which limpet has a table. */
export function heldFamilies(): Family[] {
  return ([4, 6] as const).filter((family) => tableHandle(family) !== undefined);
}

/** It changes when limpet's tables lose a rule, or a saved copy takes their place. Empty if one has no rules. */
export function fingerprint(families: Family[]): string {
  const marks = families.flatMap((family) => {
    const rules = dump(NETLINK_NETFILTER, GET_RULE, [header(family), attribute(1, TABLE)], () => [true]);
    return rules.length > 0 ? `${tableHandle(family)} ${rules.length}` : [];
  });
  return marks.length === families.length ? marks.join() : "";
}

export interface Element {
  key: Buffer;
  expiresInMs: number;
}

/** What packets have put in a set of limpet's table. A set that does not exist is empty. */
export function readSet(family: Family, name: string): Element[] {
  const read = (reply: Buffer): Element[] =>
    attributeList(attributes(reply.subarray(4)).get(3)).map(([, element]) => {
      const fields = attributes(element);
      const key = Buffer.from(attributes(fields.get(1)).get(1) ?? []);
      return { key, expiresInMs: Number(fields.get(5)?.readBigUInt64BE() ?? 0) };
    });
  const body = [header(family), attribute(1, TABLE), attribute(2, name)];
  return unlessAbsent(() => dump(NETLINK_NETFILTER, GET_ELEMENTS, body, read)) ?? [];
}

export interface BaseChain {
  family: string;
  table: string;
  name: string;
  hook: string;
  dropsByPolicy: boolean;
}

/** The input and forward chains of other tables. An accept in limpet's table does not get a packet past them. */
export function foreignChains(): BaseChain[] {
  return dump(NETLINK_NETFILTER, GET_CHAIN, [header()], (reply) => {
    const fields = attributes(reply.subarray(4));
    const [table, name] = [textOf(fields.get(1)), textOf(fields.get(3))];
    if (table === TABLE || !fields.has(4)) return [];
    const family = FAMILY_NAMES[reply.readUInt8()];
    const hook = HOOK_NAMES[attributes(fields.get(4)).get(1)?.readUInt32BE() ?? 0];
    return family && hook ? [{ family, hook, table, name, dropsByPolicy: fields.get(5)?.readUInt32BE() === 0 }] : [];
  });
}
