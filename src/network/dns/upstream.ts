import { randomInt } from "node:crypto";
import { connect, isIP } from "node:net";
import { decode } from "dns-packet";
import { parseResolvConf, type Resolver } from "../../pods/spec/naming.ts";
import { onAbort, withDeadline } from "../../system/async.ts";
import { BoundedMap } from "../../system/bounded-map.ts";
import type { System } from "../../system/system.ts";
import { canonicalIp, familyOf } from "../../values/cidr.ts";
import type { Address } from "../service-ports.ts";
import { framed, messagesOf } from "./framing.ts";
import type { Transport } from "./responder.ts";

const MAX_OPEN_QUERIES = 128;
/** A server that is silent this long is joined by the next. Its answer still counts, for a slow link. */
const NEXT_SERVER_MS = 1000;
/** Under the 5 s after which resolvers ask again. */
const TIMEOUT_MS = 4500;
const CACHE = { entries: 256, replyBytes: 1232, seconds: 30 };
const REREAD_MS = 2000;
const [NO_ERROR, NO_SUCH_NAME, TRUNCATED] = [0, 3, 0x200];

interface UpstreamParts {
  system: Pick<System, "clock" | "disk">;
  /** Empty for none. */
  resolvConf: string;
  /** A query that went to one of these would come back here. */
  ownAddresses: string[];
  signal: AbortSignal;
  port?: number;
}

/** The question follows the header, and ends four bytes after its name. */
function isReplyTo(query: Buffer, reply: Buffer): boolean {
  const end = query.indexOf(0, 12) + 5;
  const question = (message: Buffer): string => message.toString("latin1", 12, end).toLowerCase();
  return reply.length >= end && reply.readUInt16BE() === query.readUInt16BE() && question(reply) === question(query);
}

/** Each query has a socket of its own, and so a port that a forger must guess. */
async function overUdp({ ip, port }: Address, query: Buffer, signal: AbortSignal): Promise<Buffer> {
  const { promise, resolve, reject } = Promise.withResolvers<Buffer>();
  const socket = await Bun.udpSocket({
    hostname: familyOf(ip) === 4 ? "0.0.0.0" : "::",
    connect: { hostname: ip, port },
    socket: {
      data: (_, reply) => void (isReplyTo(query, reply) && resolve(reply)),
      error: (_, error) => reject(error),
    },
  });
  onAbort(signal, () => socket.close());
  socket.send(query);
  return promise;
}

async function overTcp({ ip, port }: Address, query: Buffer, signal: AbortSignal): Promise<Buffer> {
  const socket = connect({ host: ip, port });
  onAbort(signal, () => socket.destroy());
  socket.write(framed(query));
  for await (const reply of messagesOf(socket, 65_535)) if (isReplyTo(query, reply)) return Buffer.from(reply);
  throw new Error("the name server hung up");
}

const isAnswer = (reply: Buffer): boolean => [NO_ERROR, NO_SUCH_NAME].includes(reply.readUInt8(3) & 15);

function secondsToKeep(reply: Buffer): number {
  if (!isAnswer(reply) || reply.readUInt16BE(2) & TRUNCATED || reply.length > CACHE.replyBytes) return 0;
  try {
    const { answers = [], authorities = [] } = decode(reply);
    const ttls = [...answers, ...authorities].map((record) => ("ttl" in record && record.ttl) || 0);
    return ttls.length > 0 ? Math.min(CACHE.seconds, ...ttls) : 0;
  } catch {
    return 0;
  }
}

/** Relays queries to the device's own name servers. */
export class Upstream {
  /** By all of a query but its id. */
  readonly #cache = new BoundedMap<string, { reply: Buffer; untilMs: number }>(CACHE.entries);
  #resolver: { read: Promise<Resolver>; atMs: number } | undefined;
  #open = 0;

  constructor(private readonly parts: UpstreamParts) {}

  async searches(): Promise<string[]> {
    return (await this.#readResolver()).searches;
  }

  async ask(query: Buffer, transport: Transport): Promise<Buffer | undefined> {
    const { clock } = this.parts.system;
    const key = transport + query.toString("latin1", 2);
    const cached = this.#cache.get(key);
    let reply = cached && clock.monotonicMs() < cached.untilMs ? cached.reply : undefined;
    if (!reply && this.#open < MAX_OPEN_QUERIES) {
      const relayed = Buffer.from(query);
      relayed.writeUInt16BE(randomInt(65_536));
      this.#open++;
      reply = await this.#askInTurn(relayed, transport).catch(() => undefined);
      this.#open--;
      const keepMs = reply ? 1000 * secondsToKeep(reply) : 0;
      if (reply && keepMs > 0) this.#cache.set(key, { reply, untilMs: clock.monotonicMs() + keepMs });
    }
    return reply && Buffer.concat([query.subarray(0, 2), reply.subarray(2)]);
  }

  /** Gives the first answer, or else the last server's refusal. */
  async #askInTurn(query: Buffer, transport: Transport): Promise<Buffer | undefined> {
    const { system, ownAddresses, signal: stopping, port = 53 } = this.parts;
    const listed = (await this.#readResolver()).servers;
    const waiting = listed.filter((ip) => isIP(ip) && !ownAddresses.includes(canonicalIp(ip))).slice(0, 3);
    const late = (): Error => new Error("no name server answers");
    return withDeadline(system.clock, TIMEOUT_MS, stopping, late, (signal) => {
      const { promise, resolve } = Promise.withResolvers<Buffer | undefined>();
      let asked = 0;
      const askNext = (refusal?: Buffer): void => {
        const ip = signal.aborted ? undefined : waiting.shift();
        if (!ip) return void (asked === 0 && resolve(refusal));
        asked++;
        const cancel = system.clock.after(NEXT_SERVER_MS, () => askNext());
        onAbort(signal, cancel);
        void (transport === "udp" ? overUdp : overTcp)({ ip, port }, query, signal)
          .catch(() => undefined)
          .then((reply) => {
            asked--;
            cancel();
            if (reply && isAnswer(reply)) resolve(reply);
            else askNext(reply);
          });
      };
      askNext();
      return promise;
    });
  }

  /** DHCP may rewrite the file at any time. */
  #readResolver(): Promise<Resolver> {
    const { system, resolvConf } = this.parts;
    const atMs = system.clock.monotonicMs();
    if (!this.#resolver || atMs - this.#resolver.atMs > REREAD_MS) {
      const text = system.disk.read(resolvConf, 64 << 10).then(String, () => "");
      this.#resolver = { read: text.then(parseResolvConf), atMs };
    }
    return this.#resolver.read;
  }
}
