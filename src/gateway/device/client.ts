/** The device's end of the gateway: one quiet stream on the agent's connection, and a tunnel each time it is woken. */
import type { Duplex } from "node:stream";
import { type Api, decode } from "../../kube/api.ts";
import type { NodeView } from "../../node/node-view.ts";
import { advertisedGateway } from "../../node/status.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { IDLE_MS, onAbort, scoped, Topic } from "../../system/async.ts";
import { Backoff, TokenBucket } from "../../system/backoff.ts";
import type { Cancel } from "../../system/clock.ts";
import type { Log } from "../../system/log.ts";
import type { System } from "../../system/system.ts";
import { ConnectionReplaced, UpgradeRefused } from "../../transport/channel.ts";
import type { Link } from "../../transport/link.ts";
import type { ServicePort } from "../../values/service.ts";
import { KEEP_ALIVE_MS, MessageSchema, REFUSALS, type Route, RouteSchema } from "../protocol.ts";
import { GatewayKey } from "./key.ts";
import { GatewayRequests, OPEN_MS } from "./requests.ts";

export interface GatewayClientParts {
  service: ServicePort;
  certDir: string;
  system: System;
  log: Log;
  problems: ProblemBoard;
  api: Api;
  link: Link;
  view: NodeView;
  /** Takes a tunnel. `onAuthorized` is owed when its caller has been let in. */
  serve(stream: Duplex, from: string, onAuthorized: () => void): void;
}

/** The gateway has the same limit. This one holds whatever the gateway does. */
const MAX_TUNNELS = 32;
/** A stream that opens ends the back-off only this often, which bounds what two devices with one name cost each other. */
const FRESH_STARTS = { burst: 5, refillMs: 60_000 };
const RETRY = { firstMs: 4000, capMs: 45_000, longOutageCapMs: 600_000 };

export class GatewayClient {
  /** Published when `route` may have changed. */
  readonly changed = new Topic();
  readonly #requests: GatewayRequests;
  readonly #key: GatewayKey;
  /** The tickets of the tunnels that are open or being opened. */
  readonly #tunnels = new Set<string>();
  #granted: { route: Route; nodeUid: string | undefined } | undefined;
  #wasLost = true;

  constructor(private readonly parts: GatewayClientParts) {
    const { service, view, link, system, certDir, log } = parts;
    this.#requests = new GatewayRequests(service, view.name, link, system.clock);
    this.#key = new GatewayKey(system, certDir, log);
    link.reconnected.subscribe((cause) => {
      this.#wasLost ||= cause !== "goaway" && cause !== "credential-changed";
    });
  }

  /**
   * What the Node should advertise. Until the gateway has answered, that stays as it is. A Node that is made anew starts
   * with none, since the port of one that was deleted may have gone to another.
   */
  get route(): Route | undefined {
    const { node } = this.parts.view;
    return (
      node && (node.metadata.uid === this.#granted?.nodeUid ? this.#granted.route : advertisedGateway(node.status))
    );
  }

  async run(signal: AbortSignal): Promise<never> {
    const { system, api, view, problems } = this.parts;
    const { clock } = system;
    const backoff = new Backoff(system.random, RETRY.firstMs, RETRY.capMs, RETRY.longOutageCapMs);
    const freshStarts = new TokenBucket(FRESH_STARTS.burst, FRESH_STARTS.refillMs);
    for (;;) {
      while (!view.node) await view.changed.next(clock, IDLE_MS, signal);
      let hasOpened = false;
      const opened = (): void => {
        hasOpened = true;
        problems.report("gateway", undefined);
        problems.report("gateway tunnel", undefined);
      };
      const error = await scoped(signal, (own, abort) => this.#wait(opened, own, abort, signal)).catch((it) => it);
      signal.throwIfAborted();
      // A stream that ends is no problem until the next one fails to open.
      const isRefused = !hasOpened && !(error instanceof ConnectionReplaced);
      if (isRefused) problems.report("gateway", this.#requests.problemOf(error));
      if (hasOpened && freshStarts.take(clock.monotonicMs())) backoff.reset();
      await api.backOff(backoff, error, signal);
    }
  }

  /** Holds one stream until it ends. Tunnels outlast it, and end with `stopping`. */
  async #wait(
    opened: () => void,
    signal: AbortSignal,
    abort: (reason: Error) => void,
    stopping: AbortSignal,
  ): Promise<void> {
    const { system, api, link, view, log } = this.parts;
    const nodeUid = view.node?.metadata.uid;
    const key = (await this.#key.matching(view.node)) ?? (await this.#key.publish(api, view, signal));
    let cancel: Cancel | undefined;
    const expectWithin = (delayMs: number | undefined): void => {
      cancel?.();
      cancel = delayMs ? system.clock.after(delayMs, () => abort(new Error("it does not answer"))) : undefined;
    };
    onAbort(signal, () => cancel?.());
    expectWithin(2 * OPEN_MS);
    // On HTTP/2 the heartbeat shows that the stream's connection is alive.
    const silenceMs = link.current?.connection.protocol === "http/1.1" ? 1.5 * KEEP_ALIVE_MS : undefined;
    const flags = { ...(silenceMs && { keepAlive: "1" }), ...(this.#wasLost && { lost: "1" }) };
    let route: Route | undefined;
    for await (const line of await this.#requests.wait(key, flags, signal)) {
      expectWithin(silenceMs);
      if (route) {
        const { wake, from, ping } = decode("the gateway's stream", line, MessageSchema);
        if (wake) void this.#openTunnel(wake, from ?? "", stopping);
        if (ping) this.#answer(ping, stopping);
        continue;
      }
      route = decode("the gateway's stream", line, RouteSchema);
      if (!Bun.deepEquals(route, this.#granted?.route)) log.info("logs and exec come through the gateway", route);
      [this.#granted, this.#wasLost] = [{ route, nodeUid }, false];
      this.changed.publish();
      opened();
    }
    throw new Error("it ended the stream");
  }

  #answer(ticket: string, signal: AbortSignal): void {
    // The gateway has a deadline for an answer that is lost.
    this.#requests.answer(ticket, signal).catch(() => {});
  }

  async #openTunnel(ticket: string, from: string, signal: AbortSignal): Promise<void> {
    const { serve, problems } = this.parts;
    if (this.#tunnels.size >= MAX_TUNNELS || this.#tunnels.has(ticket)) return;
    this.#tunnels.add(ticket);
    try {
      const stream = await this.#requests.tunnel(ticket, signal);
      stream.once("close", () => this.#tunnels.delete(ticket));
      problems.report("gateway tunnel", undefined);
      serve(stream, `${from} through the gateway`, () => this.#answer(ticket, signal));
    } catch (error) {
      this.#tunnels.delete(ticket);
      // The heartbeat reports a link that fails, and a caller that has left is no fault.
      const isRefused =
        error instanceof UpgradeRefused && error.status !== REFUSALS.ticketUnknown && error.status < 500;
      if (isRefused) problems.report("gateway tunnel", this.#requests.problemOf(error));
    }
  }
}
