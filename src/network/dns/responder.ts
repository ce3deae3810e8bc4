/** Turns the bytes of a query into those of its reply. */
import { type Answer, decode, encode, encodingLength, type Packet, type Question } from "dns-packet";
import type { Service } from "../service.ts";
import { lookUp, soaRecord, type ZoneInput } from "./zone.ts";

export type Transport = "udp" | "tcp";

export interface ResponderParts {
  zone(): ZoneInput;
  upstream: {
    /** Undefined if no server answered. */
    ask(query: Buffer, transport: Transport): Promise<Buffer | undefined>;
    /** The device's search domains, which pods have too. */
    searches(): Promise<string[]>;
  };
  /** Told of each Service that is asked for, before the reply goes. */
  onService(service: Service, exists: boolean): Promise<void>;
}

const RCODE = { ok: 0, formatError: 1, serverFailure: 2, noSuchName: 3, notImplemented: 4, refused: 5 };
const [AUTHORITATIVE, TRUNCATED, RECURSION_DESIRED, RECURSION_AVAILABLE] = [0x400, 0x200, 0x100, 0x80];
const [IS_REPLY, OPCODE] = [0x8000, 0x7800];
export const MAX_QUERY_BYTES = 1232;
const MAX_ALIASES = 8;

type Outcome = Pick<Packet, "answers" | "authorities" | "additionals"> & { rcode: number };

function tryDecode(bytes: Buffer | undefined): Packet | undefined {
  try {
    return bytes && decode(bytes);
  } catch {
    return undefined;
  }
}

const distinct = (records: Answer[]): Answer[] => [...new Map(records.map((it) => [JSON.stringify(it), it])).values()];

/** Resolvers do not follow an alias themselves, so the reply holds what it leads to. */
async function followAlias(question: Question, parts: ResponderParts, depth: number): Promise<Outcome> {
  if (depth > MAX_ALIASES) return { rcode: RCODE.serverFailure };
  const local = await answerLocally(question, parts, depth);
  if (local) return local;
  const query = encode({ type: "query", flags: RECURSION_DESIRED, questions: [question] });
  let reply = tryDecode(await parts.upstream.ask(query, "udp"));
  if ((reply?.flags ?? 0) & TRUNCATED) reply = tryDecode(await parts.upstream.ask(query, "tcp"));
  return { rcode: reply ? (reply.flags ?? 0) & 15 : RCODE.serverFailure, answers: reply?.answers ?? [] };
}

/** Undefined for a name that is not the cluster's. */
async function answerLocally(question: Question, parts: ResponderParts, depth = 0): Promise<Outcome | undefined> {
  const zone = parts.zone();
  const found = lookUp(question.name, zone);
  if (found.kind === "not-known-yet") return { rcode: RCODE.serverFailure };
  if (found.kind === "not-ours") {
    // A resolver tries each search domain after a full cluster name. Offline, relaying that would stall the lookup.
    const name = question.name.toLowerCase();
    if (!name.includes(`.${zone.domain}.`)) return undefined;
    const isSearch = (search: string): boolean => name.endsWith(`.${zone.domain}.${search.toLowerCase()}`);
    return (await parts.upstream.searches()).some(isSearch) ? { rcode: RCODE.noSuchName } : undefined;
  }
  if (found.service) await parts.onService(found.service, found.kind === "records");
  const authorities = /\.arpa$/i.test(question.name) ? [] : [soaRecord(zone.domain)];
  if (found.kind === "no-such-name") return { rcode: RCODE.noSuchName, authorities };
  const [alias] = found.records;
  if (alias?.type === "CNAME" && question.type !== "CNAME") {
    const { rcode, answers = [] } = await followAlias({ name: alias.data, type: question.type }, parts, depth + 1);
    // The alias itself is right even when what it names cannot be looked up.
    return { rcode: rcode === RCODE.noSuchName ? rcode : RCODE.ok, answers: [alias, ...answers] };
  }
  const answers = distinct(found.records.filter(({ type }) => [type, "ANY"].includes(question.type)));
  const additionals = answers.flatMap((answer) => {
    const target = answer.type === "SRV" ? lookUp(answer.data.target, zone) : undefined;
    return target?.kind === "records" ? target.records.filter(({ type }) => type === "A" || type === "AAAA") : [];
  });
  return { rcode: RCODE.ok, answers, additionals: distinct(additionals), authorities: answers[0] ? [] : authorities };
}

function encodeReply(query: Packet, outcome: Outcome, transport: Transport): Buffer {
  const { rcode, answers = [], authorities = [], additionals = [] } = outcome;
  const edns = query.additionals?.find((record) => record.type === "OPT");
  const udpBytes = Math.min(MAX_QUERY_BYTES, Math.max(512, edns?.udpPayloadSize ?? 0));
  const maxBytes = transport === "tcp" ? 65_535 : udpBytes;
  const option = edns ? [{ ...edns, udpPayloadSize: MAX_QUERY_BYTES, ednsVersion: 0, flags: 0, options: [] }] : [];
  let flags = ((query.flags ?? 0) & (OPCODE | RECURSION_DESIRED)) | RECURSION_AVAILABLE | rcode;
  if (rcode === RCODE.ok || rcode === RCODE.noSuchName) flags |= AUTHORITATIVE;
  const packet: Packet = { type: "response", id: query.id, flags, questions: query.questions, authorities };
  const whole = { ...packet, answers, additionals: [...additionals, ...option] };
  if (encodingLength(whole) <= maxBytes) return encode(whole);
  // Older musl never asks again over TCP, so it gets as many as fit.
  let room = maxBytes - encodingLength({ ...packet, additionals: option });
  const fitting = answers.filter((answer) => {
    room -= encodingLength({ answers: [answer] }) - encodingLength({});
    return room >= 0;
  });
  if (fitting.length < answers.length) flags |= TRUNCATED;
  return encode({ ...packet, flags, answers: fitting, additionals: option });
}

/** Undefined for what deserves no reply. */
export async function respond(bytes: Buffer, transport: Transport, parts: ResponderParts): Promise<Buffer | undefined> {
  if (bytes.length < 12 || bytes.readUInt16BE(2) & IS_REPLY) return undefined;
  const header = { id: bytes.readUInt16BE(0), flags: bytes.readUInt16BE(2) };
  const fail = (query: Packet, rcode: number): Buffer => encodeReply(query, { rcode }, transport);
  if (header.flags & OPCODE) return fail(header, RCODE.notImplemented);
  // The counts are looked at first, since decoding makes room for as many records as they claim.
  const isPlain = bytes.readUInt16BE(4) === 1 && bytes.readUInt32BE(6) === 0 && bytes.readUInt16BE(10) <= 2;
  const query = isPlain && bytes.length <= MAX_QUERY_BYTES ? tryDecode(bytes) : undefined;
  const question = query?.questions?.[0];
  if (!query || !question) return fail(header, RCODE.formatError);
  if (question.type === "AXFR" || question.type === "IXFR") return fail(query, RCODE.refused);
  const outcome = await answerLocally(question, parts);
  if (outcome) return encodeReply(query, outcome, transport);
  return (await parts.upstream.ask(bytes, transport)) ?? fail(query, RCODE.serverFailure);
}
