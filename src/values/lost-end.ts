/**
 * Tells a YAML file that has lost its end, as in a power cut or on a full disk, from one that was only edited. A cut
 * takes things only from the mappings, lists and text that are still open where the file stops, so only those are compared.
 */
import { isCollection, isMap, isNode, isScalar, isSeq, parseAllDocuments, type YAMLMap, type YAMLSeq } from "yaml";
import { decodeText } from "./yaml.ts";

/** No cut leaves that line, so it says that the file is whole. */
export const LOST_END_REMEDY = 'Write it again. If the change is meant, add "..." as its last line';

/** A mapping's values by key, a list's items by name or else by content, or the lines of a text. */
type Parts = [id: string, value: unknown][];

function partsOf(node: YAMLMap | YAMLSeq): Parts {
  if (isMap(node)) return node.items.map(({ key, value }) => [String(key), value]);
  return node.items.map((item) => [String((isMap(item) && item.get("name")) || item), item]);
}

/** With the old part that `now` ends in, if there is one. Where `replaces`, a new part may stand in place of an old one. */
function compare(old: Parts, now: Parts, isList: boolean, replaces = isList): { lost: string[]; last: unknown } {
  const unmatched = old.map(([id]): string | undefined => id);
  const places = now.map(([id]) => {
    const place = unmatched.indexOf(id);
    if (place >= 0) unmatched[place] = undefined;
    return place;
  });
  const kept = places.filter((place) => place >= 0);
  const added = places.length - 1 - places.findLastIndex((place) => place >= 0);
  const reached = (kept.at(-1) ?? -1) + (replaces ? added : 0);
  // Once the order has changed, anything may have been moved to the end.
  const isInOrder = kept.every((place, at) => place > (kept[at - 1] ?? -1));
  const lost = unmatched.slice(isInOrder ? reached + 1 : 0).filter((id) => id !== undefined);
  return { lost, last: isList || added === 0 ? old[reached]?.[1] : undefined };
}

interface Texts {
  old: string;
  now: string;
}

function linesOf(node: unknown, text: string): Parts {
  const source = isNode(node) && node.range ? text.slice(node.range[0], node.range[1]) : "";
  return source
    .split("\n")
    .filter((line) => line.trim())
    .map((line) => [line.trim(), undefined]);
}

function isValueCut(old: unknown, now: unknown, texts: Texts): boolean {
  const [had, has] = [linesOf(old, texts.old), linesOf(now, texts.now)];
  if (Bun.deepEquals(had, has)) return false;
  if (has.length === 0 || (had.length > 1 && isScalar(old) && compare(had, has, true).lost.length > 0)) return true;
  // An editor keeps the newline at the end of a file.
  const isUnfinished = !texts.now.endsWith("\n") && isNode(now) && now.range?.[1] === texts.now.length;
  return isUnfinished && (texts.old.endsWith("\n") || String(had.at(-1)?.[0]).startsWith(String(has.at(-1)?.[0])));
}

function lostFrom(old: unknown, now: unknown, path: string[], texts: Texts): string[][] {
  const isClosed = isCollection(now) ? now.flow : isScalar(now) && now.type?.startsWith("QUOTE");
  if (old === undefined || isClosed) return [];
  if (!isCollection(now)) return isValueCut(old, now, texts) ? [path] : [];
  if (!isCollection(old) || isMap(old) !== isMap(now)) return [];
  const parts = partsOf(now);
  // A volume or a variable gets another source by a change of its last field.
  const isItem = isMap(now) && now.has("name");
  const { lost, last } = compare(partsOf(old), parts, isSeq(now), isSeq(now) || isItem);
  const [id = "", value] = parts.at(-1) ?? [];
  // An item's id may be its content, which may be a secret.
  if (isSeq(now)) return lost.length + lostFrom(last, value, path, texts).length > 0 ? [path] : [];
  return [...lostFrom(last, value, [...path, id], texts), ...lost.map((key) => [...path, key])];
}

/** The fields of `good` that a cut may have taken from `now`, whole or in part. The caller owes that both parse. */
export function lostEnd(good: Buffer, now: Buffer): string[] {
  const [oldText = "", nowText = ""] = [good, now].map((bytes) => decodeText(bytes).replace(/\r\n?/g, "\n"));
  if (/\n\.\.\.\s*$/.test(nowText.replace(/#.*/g, ""))) return [];
  const rootOf = (text: string): unknown =>
    parseAllDocuments(text, { uniqueKeys: false, logLevel: "silent" }).find(({ contents }) => isCollection(contents))
      ?.contents;
  const lost = lostFrom(rootOf(oldText), rootOf(nowText), [], { old: oldText, now: nowText });
  // What kubectl prints ends with that field, which says nothing about the pod.
  return lost.map((path) => path.join(".")).filter((field) => field !== "status");
}
