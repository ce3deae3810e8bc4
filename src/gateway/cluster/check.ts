/** For `limpet --once`. A node may not ask the API server to dial it, so the gateway dials as the API server would. */
import { connect } from "node:tls";
import { HttpError } from "../../http/http-error.ts";
import { withDeadline } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { reasonOf } from "../../system/errors.ts";
import { socketEvent } from "../../transport/sockets.ts";
import { joinHostPort } from "../../values/url.ts";
import { REFUSALS } from "../protocol.ts";
import type { Device } from "./device.ts";

/** As long as the API server waits for a node's handshake. */
const HANDSHAKE_MS = 10_000;

/** Resolves once a TLS handshake at the advertised address has gone through a tunnel of that device's. */
export async function checkPath(address: string, device: Device, clock: Clock, signal: AbortSignal): Promise<void> {
  const openedBefore = device.opened;
  // Nothing is sent but the handshake, so there is nothing for a certificate to protect.
  const socket = connect({ host: address, port: device.port, rejectUnauthorized: false });
  try {
    const late = (): Error => new Error("no answer in time");
    await withDeadline(clock, HANDSHAKE_MS, signal, late, () => socketEvent(socket, "secureConnect"));
    if (device.opened === openedBefore) throw new Error("something else answers there");
  } catch (error) {
    const target = joinHostPort(address, device.port);
    throw new HttpError(REFUSALS.unreachable, `the gateway cannot reach this node at ${target}: ${reasonOf(error)}`);
  } finally {
    socket.destroy();
  }
}
