import { onAbort, Topic } from "../system/async.ts";
import type { Cancel } from "../system/clock.ts";
import { type Channel, ConnectionReplaced, isWatch, type Request, type Response } from "./channel.ts";

export interface OpenRequest {
  request: Request;
  stop: AbortController;
  /** A call's reply has begun, or a watch is in the middle of a message. */
  isArriving: boolean;
  /** A watch that is to end after this message. */
  isUnwanted: boolean;
}

/** Knows what is open on a channel, and can end any of it so that its sender tries again at once. */
export class OpenRequests implements Channel {
  /** Published when a request is over. */
  readonly finished = new Topic();
  readonly #open = new Set<OpenRequest>();
  /** Grows with each reply and each byte of one that is read. */
  readBytes = 0;

  constructor(private readonly channel: Channel) {}

  all(): OpenRequest[] {
    return [...this.#open];
  }

  /** How many replies are arriving, other than the heartbeat's. */
  get transfers(): number {
    return this.all().filter(({ isArriving, request }) => isArriving && request.kind !== "heartbeat").length;
  }

  async send(request: Request, signal: AbortSignal): Promise<Response> {
    const open: OpenRequest = { request, stop: new AbortController(), isArriving: false, isUnwanted: false };
    this.#open.add(open);
    let detach: Cancel = () => {};
    const finish = (): void => {
      detach();
      this.#open.delete(open);
      this.finished.publish();
    };
    detach = onAbort(signal, () => {
      open.stop.abort(signal.reason);
      finish();
    });
    try {
      const response = await this.channel.send(request, open.stop.signal);
      open.isArriving = !isWatch(request);
      this.readBytes++;
      return { ...response, body: this.#follow(open, response.body, finish) };
    } catch (error) {
      finish();
      throw error;
    }
  }

  end(open: OpenRequest): void {
    this.#open.delete(open);
    open.stop.abort(new ConnectionReplaced());
  }

  /** Each ends after the message that is arriving, which has been paid for. */
  endWatches(): void {
    for (const open of this.#open) {
      open.isUnwanted = isWatch(open.request);
      if (open.isUnwanted && !open.isArriving) this.end(open);
    }
  }

  async *#follow(open: OpenRequest, body: AsyncIterable<Uint8Array>, finish: () => void): AsyncGenerator<Uint8Array> {
    const { endsMessage } = open.request;
    let isWhole = false;
    try {
      for await (const chunk of body) {
        this.readBytes += chunk.length;
        if (endsMessage) open.isArriving = !endsMessage(chunk);
        yield chunk;
        if (open.isUnwanted && !open.isArriving) this.end(open);
      }
      isWhole = true;
    } finally {
      // A reader that stops early wants no more of it sent.
      if (!isWhole) open.stop.abort("unread");
      finish();
    }
  }
}
