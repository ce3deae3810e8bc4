/** Which names and name constraints Go can read. A constraint that cannot be read would otherwise exclude nothing. */
import { isIP } from "node:net";
import type { Element } from "./der.ts";

/** The tags of the kinds of name that Go knows. A name is an `Element` with one of them. */
export const NAME = { email: 0x81, dns: 0x82, uri: 0x86, ip: 0x87 };

export const textOf = ({ content }: Element): string => content.toString("latin1").toLowerCase();
export const hostOfUri = (name: Element): string => URL.parse(textOf(name))?.hostname ?? "";

const isDomain = (text: string): boolean => text === "" || text.split(".").every((label) => /^[!-~]+$/.test(label));

function isMailbox(text: string): boolean {
  const domain = /^(?:"[^"]*"|[^\s@".]+(?:\.[^\s@".]+)*)@(.*)$/.exec(text)?.[1];
  return domain !== undefined && isDomain(domain);
}

/** What every certificate's names must be. */
export function isSoundName(name: Element): boolean {
  if (name.tag === NAME.ip) return name.content.length === 4 || name.content.length === 16;
  return name.content.every((byte) => byte < 128) && (name.tag !== NAME.uri || isDomain(hostOfUri(name)));
}

/** What a name must be below a CA with constraints, of whatever kind those are. */
export function isComparable(name: Element): boolean {
  if (name.tag === NAME.email) return isMailbox(textOf(name));
  return name.tag !== NAME.dns || isDomain(textOf(name));
}

export function isSoundConstraint(base: Element): boolean {
  const { tag, content } = base;
  if (tag === NAME.ip) {
    const mask = [...content.subarray(content.length / 2)].map((byte) => byte.toString(2).padStart(8, "0"));
    return (content.length === 8 || content.length === 32) && !mask.join("").includes("01");
  }
  const text = textOf(base);
  if (tag === NAME.email && text.includes("@")) return isMailbox(text);
  return isDomain(text.replace(/^\./, "")) && !(tag === NAME.uri && isIP(text));
}
