import { afterAll, describe, expect, test } from "bun:test";
import { createServer, type ServerHttp2Stream } from "node:http2";
import { join } from "node:path";
import * as fc from "fast-check";
import { checkRuntime, RuntimeClient } from "../../../src/cri/client.ts";
import { METHODS } from "../../../src/cri/runtime.ts";
import { FrameReader, frame, GRPC, GrpcError, MAX_MESSAGE_BYTES } from "../../../src/grpc/protocol.ts";
import { realClock } from "../../../src/system/clock.ts";
import { tempDir } from "../../support/cleanup.ts";
import { SEEDED } from "../../support/fuzz.ts";

const { signal } = new AbortController();
const [, StatusReply] = METHODS.ContainerStatus;
const text = fc.string({ unit: "grapheme" }).filter((it) => !it.startsWith("\uFEFF"));
const status = fc.record({
  id: text,
  metadata: fc.record({ name: text, attempt: fc.nat() }, { noNullPrototype: true }),
  state: fc.constantFrom("created", "running", "exited", "unknown"),
  startedAt: fc.maxSafeInteger(),
  exitCode: fc.integer(),
  message: text,
  annotations: fc.dictionary(fc.oneof(text, fc.constant("__proto__")), text),
});

function unframe(body: Buffer): Buffer {
  const reader = new FrameReader();
  const [message] = reader.push(body);
  reader.end();
  return message;
}

describe("messages", () => {
  test("a request has the bytes that protobuf defines", () => {
    const bytes = METHODS.ExecSync[0].encode({ id: "a", command: ["x", ""], timeoutSeconds: 300 });
    expect(Buffer.from(bytes).toString("hex")).toBe("0a0161" + "120178" + "1200" + "18ac02");
  });

  test("user 0 is told apart from no user", () => {
    const [, reply] = METHODS.ImageStatus;
    const uidOf = (uid: number | undefined): unknown => reply.decode(reply.encode({ image: { uid } })).image?.uid;
    expect([uidOf(0), uidOf(undefined), reply.decode(new Uint8Array()).image]).toEqual([0, undefined, undefined]);
  });

  test("any message comes back from its frame as it was", () => {
    const property = fc.property(status, ({ annotations, ...rest }) => {
      const decoded = StatusReply.decode(
        unframe(frame(StatusReply.encode({ status: { ...rest, annotations } }))),
      ).status;
      expect(decoded).toMatchObject(rest);
      expect(Object.entries(decoded.annotations)).toEqual(Object.entries(annotations));
    });
    fc.assert(property, SEEDED);
  });

  test("a frame or a message that is cut anywhere is an error, never a shorter one", () => {
    const property = fc.property(status, fc.nat(), (value, at) => {
      const message = StatusReply.encode({ status: value });
      expect(() => unframe(frame(message).subarray(0, 1 + (at % (message.length + 4))))).toThrow(GrpcError);
      expect(() => StatusReply.decode(message.subarray(0, 1 + (at % (message.length - 1))))).toThrow();
    });
    fc.assert(property, SEEDED);
  });

  test("fields from a newer runtime are skipped", () => {
    const property = fc.property(status, fc.uint8Array({ maxLength: 100 }), (value, payload) => {
      const known = StatusReply.encode({ status: value });
      const extra = Buffer.from([0xfa, 0x07, payload.length, ...payload, 0xf0, 0x07, 0x01]);
      expect(StatusReply.decode(Buffer.concat([extra, known, extra]))).toEqual(StatusReply.decode(known));
    });
    fc.assert(property, SEEDED);
  });

  test("a damaged message is refused, or has the declared types", () => {
    const property = fc.property(status, fc.nat(), fc.nat(255), (value, at, byte) => {
      const bytes = StatusReply.encode({ status: value });
      bytes[at % bytes.length] = byte;
      let decoded: ReturnType<typeof StatusReply.decode>["status"];
      try {
        decoded = StatusReply.decode(bytes).status;
      } catch (error) {
        return expect(error).toBeInstanceOf(Error);
      }
      expect([decoded.id, decoded.exitCode, decoded.metadata.name].map((it) => typeof it)).toEqual([
        "string",
        "number",
        "string",
      ]);
      expect(["created", "running", "exited", "unknown"]).toContain(decoded.state);
    });
    fc.assert(property, SEEDED);
  });
});

describe("the client", () => {
  const socket = join(tempDir("cri"), "runtime.sock");
  let answer: (stream: ServerHttp2Stream, path: string) => void;
  const server = createServer().on("stream", (stream: ServerHttp2Stream, headers) => {
    stream.on("error", () => {}).resume();
    answer(stream, String(headers[":path"]));
  });
  server.listen(socket);
  const client = new RuntimeClient(socket, realClock());
  afterAll(() => {
    client.close();
    server.close();
  });

  function reply(stream: ServerHttp2Stream, body: Uint8Array): void {
    stream.respond({ ":status": 200 }, { waitForTrailers: true });
    stream.on("wantTrailers", () => stream.sendTrailers({ "grpc-status": "0" })).end(body);
  }
  const version = frame(METHODS.Version[1].encode({ runtimeName: "model", runtimeVersion: "1" }));

  test("gives the runtime's status and message", async () => {
    answer = (stream) =>
      stream.respond({ "grpc-status": "5", "grpc-message": "no%20such%0Athing" }, { endStream: true });
    await expect(client.call("Version", {}, signal)).rejects.toMatchObject({
      status: GRPC.notFound,
      message: "no such\\nthing",
    });
  });

  test("takes a lost connection for a failure, not an empty list, and connects again", async () => {
    answer = (stream) => {
      stream.respond({ ":status": 200 });
      stream.write(frame(new Uint8Array()), () => stream.session?.destroy());
    };
    await expect(client.call("ListContainers", {}, signal)).rejects.toMatchObject({ status: GRPC.unavailable });
    answer = (stream) => reply(stream, version);
    expect((await client.call("Version", {}, signal)).runtimeName).toBe("model");
  });

  test("gives up on a call that is not answered, or no longer wanted", async () => {
    answer = () => {};
    await expect(client.call("Version", {}, signal, 50)).rejects.toMatchObject({ status: GRPC.deadline });
    await expect(client.call("Version", {}, AbortSignal.timeout(50))).rejects.toMatchObject({ name: "TimeoutError" });
  });

  test("refuses a reply over the limit", async () => {
    answer = (stream) => reply(stream, frame(new Uint8Array(MAX_MESSAGE_BYTES + 1)));
    await expect(client.call("Version", {}, signal)).rejects.toThrow("over the limit of 16 MiB");
  });

  test("checkRuntime names a runtime that is ready, and says why another is not", async () => {
    const serving = (ready: boolean) => (stream: ServerHttp2Stream, path: string) => {
      const conditions = [
        { type: "RuntimeReady", status: true },
        { type: "NetworkReady", status: ready, message: "no CNI" },
      ];
      reply(stream, path.endsWith("/Version") ? version : frame(METHODS.Status[1].encode({ status: { conditions } })));
    };
    const failure = (pattern: RegExp): object => ({
      problem: { code: "runtime-unreachable", message: expect.stringMatching(pattern) },
    });
    answer = serving(true);
    expect(await checkRuntime(socket, realClock(), signal)).toBe("model://1");
    answer = serving(false);
    await expect(checkRuntime(socket, realClock(), signal)).rejects.toMatchObject({
      problem: { code: "pod-network-not-ready", message: expect.stringContaining("no CNI") },
    });
    await expect(checkRuntime(`${socket}.none`, realClock(), signal)).rejects.toMatchObject(
      failure(/\.none: no such file/),
    );
  });
});
