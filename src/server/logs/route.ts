/** `/containerLogs/NAMESPACE/POD/CONTAINER` */

import { HttpError } from "../../http/http-error.ts";
import type { ContainerView, PodView, RunView } from "../../pods/lookup.ts";
import { abortable } from "../../system/async.ts";
import { quote } from "../../values/invalid.ts";
import { type Call, findContainer, findPod, isOn, type Target } from "../call.ts";
import type { Context } from "../context.ts";
import { type LogQuery, readLog } from "./reader.ts";

function wholeNumber(query: URLSearchParams, name: string, min: number): number | undefined {
  const text = query.get(name);
  if (text === null) return undefined;
  if (/^\d{1,19}$/.test(text) && Number(text) >= min) return Number(text);
  throw new HttpError(400, `${name} is ${quote(text)}. Give a whole number, ${min} or more`);
}

/** `wallMs` is the device's own date, right or wrong, because that is what stamps the records. */
function sinceMsOf(query: URLSearchParams, wallMs: number): number | undefined {
  const [seconds, time] = [wholeNumber(query, "sinceSeconds", 1), query.get("sinceTime")];
  if (time === null) return seconds && wallMs - seconds * 1000;
  if (seconds) throw new HttpError(400, "give sinceSeconds or sinceTime, not both");
  if (/^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$/.test(time) && !Number.isNaN(Date.parse(time)))
    return Date.parse(time);
  throw new HttpError(400, `sinceTime is ${quote(time)}. Write it like 2030-01-31T12:00:00Z`);
}

/** kubectl shows these messages, and people search for them, so they read as the kubelet's do. */
function runToRead(pod: PodView, container: ContainerView, previous: boolean): RunView {
  const which = `container ${quote(container.name)} in pod ${quote(pod.name)}`;
  const run = previous ? container.previous : container.current;
  if (run?.logPath && run.state !== "created") return run;
  if (previous) throw new HttpError(400, `previous terminated ${which} not found`);
  const { waitingReason } = container;
  throw new HttpError(400, `${which} is ${waitingReason ? `waiting to start: ${waitingReason}` : "not available"}`);
}

export async function serveLogs(context: Context, { query, connection, sink }: Call, target: Target): Promise<void> {
  const { pods, system, settings } = context;
  if ("socket" in sink) throw new HttpError(400, "logs cannot be upgraded");
  const { response } = sink;
  const pod = findPod(pods, target);
  const run = runToRead(pod, findContainer(pod, target.container), isOn(query, "previous"));
  if ((query.get("stream") ?? "All") !== "All")
    throw new HttpError(400, "this node serves stdout and stderr together only");
  const isRunning = (): boolean =>
    pods
      .find(pod.namespace, pod.name)
      ?.containers.some(({ current }) => current?.id === run.id && current.state !== "exited") ?? false;
  const wanted: LogQuery = {
    tailLines: wholeNumber(query, "tailLines", 0),
    limitBytes: wholeNumber(query, "limitBytes", 1),
    sinceMs: sinceMsOf(query, system.clock.wallMs()),
    timestamps: isOn(query, "timestamps"),
    followWhile: isOn(query, "follow") ? isRunning : undefined,
  };

  response.setHeader("Content-Type", "text/plain");
  response.setHeader("X-Content-Type-Options", "nosniff");
  if (wanted.followWhile) response.flushHeaders();
  // A quiet log may be followed for ever. Only a reader that takes nothing runs out of time.
  connection.clearDeadline();
  for await (const text of readLog(run.logPath, wanted, system.clock, connection.signal)) {
    if (response.write(text, "latin1")) continue;
    connection.expireIn(settings.streamingConnectionIdleTimeout);
    await abortable(new Promise((drained) => response.once("drain", drained)), connection.signal);
    connection.clearDeadline();
  }
  connection.expireIn(settings.streamingConnectionIdleTimeout);
  response.end();
}
