import "reflect-metadata";
import { describe, expect, test } from "bun:test";
import { createPrivateKey } from "node:crypto";
import { Pkcs10CertificateRequest } from "@peculiar/x509";
import * as fc from "fast-check";
import { parseExecCredential } from "../../../src/identity/sources/exec-plugin.ts";
import { element, objectId } from "../../../src/pki/der.ts";
import { pairOf, parseCertificates, parsePrivateKey, toPem } from "../../../src/pki/pem.ts";
import { nodeSigningRequest, publicKeyDer } from "../../../src/pki/signing-request.ts";
import { generateKey } from "../../../src/system/keys.ts";
import { InvalidValue } from "../../../src/values/invalid.ts";
import { formatTime } from "../../../src/values/time.ts";
import { damaged, expectQuickRefusal, forAll, HOSTILE, misshapen, resultOrRefusal } from "../../support/fuzz.ts";
import { Authority } from "../../support/pki.ts";

const ca = await Authority.create();
const ec = await ca.issueNode("edge");
const rsa = await ca.issueNode("edge", { keyType: "rsa" });
const readPair = (input) => pairOf(parseCertificates(input), parsePrivateKey(input));

describe("plugin output", () => {
  const exec = { apiVersion: "client.authentication.k8s.io/v1", command: "plugin" };
  const replyOf = (status) => ({ apiVersion: exec.apiVersion, kind: "ExecCredential", status });
  const SECRET = "hunter2hunter2";
  const SOUND = replyOf({
    ...{ token: SECRET, expirationTimestamp: "2031-01-01T00:00:00Z" },
    ...{ clientCertificateData: ec.cert, clientKeyData: ec.key },
  });

  function expectSoundOrRefused(stdout) {
    const result = resultOrRefusal(InvalidValue, () => parseExecCredential(stdout, exec));
    if (result instanceof InvalidValue) {
      for (const secret of [SECRET, ec.key.slice(80, 90)]) expect(result.message).not.toContain(secret);
      return;
    }
    expect(result.token ?? result.pair).toBeDefined();
    expect(result.token ?? "none").toMatch(/^[!-~]+$/);
    for (const ms of [result.expiresMs, result.notBeforeMs]) expect(formatTime(ms ?? 0)).toEndWith("Z");
  }

  test("with damaged bytes gives a credential fit to send, or a refusal that shows none of it", () => {
    const tokenOnly = replyOf({ token: SECRET, expirationTimestamp: "2031-01-01T00:00:00Z" });
    const inputs = fc.oneof(...[SOUND, tokenOnly].map((reply) => damaged(JSON.stringify(reply))));
    return forAll(inputs, (bytes) => expectSoundOrRefused(bytes.toString()));
  });

  test("with any value in any place does too", () =>
    forAll(misshapen(SOUND), (value) => expectSoundOrRefused(JSON.stringify(value))));

  test("with a token whose claims are anything does too", () =>
    forAll(misshapen({ sub: "edge", iat: 1.9e9, exp: 2e9 }), (claims) => {
      const token = `a.${Buffer.from(JSON.stringify(claims)).toString("base64url")}.c`;
      expect(parseExecCredential(JSON.stringify(replyOf({ token })), exec).token).toBe(token);
      expectSoundOrRefused(JSON.stringify(replyOf({ token })));
    }));

  test("expires at the earlier of its timestamp, in any zone, and its certificate's end", () => {
    const endMs = parseCertificates(ec.cert)[0].validToDate.getTime();
    return forAll(
      fc.tuple(fc.integer({ min: -1e7, max: 1e7 }), fc.integer({ min: -12, max: 12 })),
      ([seconds, zone]) => {
        const statedMs = endMs + seconds * 1000;
        const offset = `${zone < 0 ? "-" : "+"}${String(Math.abs(zone)).padStart(2, "0")}:00`;
        const expirationTimestamp = formatTime(statedMs + zone * 3_600_000).replace("Z", offset);
        const stdout = JSON.stringify(replyOf({ ...SOUND.status, expirationTimestamp }));
        expect(parseExecCredential(stdout, exec).expiresMs).toBe(Math.min(statedMs, endMs));
      },
    );
  });

  test("whose timestamp has no zone is refused, not read in the device's own", () => {
    const stdout = JSON.stringify(replyOf({ token: SECRET, expirationTimestamp: "2031-01-01T00:00:00" }));
    expect(() => parseExecCredential(stdout, exec)).toThrow("not an RFC 3339 time");
  });

  test.each(Object.keys(HOSTILE))("of %s is refused quickly", (name) => {
    const [text, reason] = HOSTILE[name];
    expectQuickRefusal(InvalidValue, () => parseExecCredential(text, exec), reason);
  });
});

describe("PEM", () => {
  const inForm = ({ cert, key }, type) => ({ cert, key: createPrivateKey(key).export({ type, format: "pem" }) });
  const pairs = [ec, rsa, inForm(ec, "sec1"), inForm(rsa, "pkcs1")];

  test("gives the same pair in any key form, order, indentation and line ending, with text around it", () => {
    const layout = fc.record({
      pair: fc.constantFrom(...pairs),
      keyFirst: fc.boolean(),
      newline: fc.constantFrom("\n", "\r\n", "\n    ", " \n\t", " "),
      around: fc.string().filter((text) => !text.includes("-----")),
    });
    return forAll(layout, ({ pair: { cert, key }, keyFirst, newline, around }) => {
      const text = ["", ...(keyFirst ? [key, cert] : [cert, key]), ""].join(`${around}\n`).replaceAll("\n", newline);
      const read = readPair(Buffer.from(text));
      expect(read.certificatePem).toBe(cert);
      expect(createPrivateKey(read.keyPem).equals(createPrivateKey(key))).toBe(true);
    });
  });

  test("cut short anywhere, as by a torn write, is refused", () => {
    const whole = (ec.cert + ec.key).trimEnd();
    for (let length = 0; length < whole.length; length++)
      expect(() => readPair(whole.slice(0, length))).toThrow(InvalidValue);
  });

  test("that is damaged, in its text or in its DER, is refused or gives a matching pair with real dates", () => {
    const der = parseCertificates(ec.cert)[0].raw;
    const flipped = fc
      .tuple(fc.noBias(fc.nat(der.length - 1)), fc.noBias(fc.nat(255)))
      .map(([at, byte]) => der.with(at, byte));
    const inDer = fc.oneof(damaged(der), flipped).map((bytes) => toPem("CERTIFICATE", bytes) + ec.key);
    return forAll(fc.oneof(damaged(ec.cert + ec.key), inDer), (input) => {
      const result = resultOrRefusal(InvalidValue, () => readPair(input));
      if (result instanceof InvalidValue) return expect(result.message).not.toContain(ec.key.slice(80, 90));
      expect(result.leaf.checkPrivateKey(createPrivateKey(result.keyPem))).toBe(true);
      for (const date of [result.leaf.validFromDate, result.leaf.validToDate]) expect(date.getTime()).toBeFinite();
    });
  });

  test("never pairs a certificate with another key", () => {
    for (const key of [rsa.key, ca.key]) expect(() => readPair(ec.cert + key)).toThrow("does not belong");
  });

  test.each([
    ["openings", "-----BEGIN ".repeat(95_000)],
    ["blocks", ec.cert.repeat(1500)],
    ["one huge block", toPem("CERTIFICATE", Buffer.alloc(750_000, 0x30))],
    ["nested DER", toPem("CERTIFICATE", Buffer.from("3080".repeat(350_000), "hex"))],
  ])("of a megabyte of %s is refused quickly", (_, text) => {
    expectQuickRefusal(InvalidValue, () => parseCertificates(text));
  });
});

describe("DER", () => {
  test("lengths take their shortest form", () =>
    forAll(fc.oneof(fc.nat(300), fc.integer({ min: 65_500, max: 65_600 })), (length) => {
      const hex = length.toString(16).padStart(length < 256 ? 2 : length < 65_536 ? 4 : 6, "0");
      const head = `04${length < 128 ? "" : `8${hex.length / 2}`}${hex}`;
      const encoded = element(4, Buffer.alloc(length));
      expect(encoded.subarray(0, encoded.length - length).toString("hex")).toBe(head);
    }));

  test("object identifiers match their published encodings", () => {
    expect(objectId("1.2.840.10045.4.3.2").toString("hex")).toBe("06082a8648ce3d040302");
    expect(objectId("1.2.840.113549.1.9.14").toString("hex")).toBe("06092a864886f70d01090e");
  });

  test("a request for any node name is read, and its signature verified, by another library", () => {
    const key = generateKey();
    const names = fc.string({ unit: fc.constantFrom(..."az09-."), minLength: 1, maxLength: 253, size: "max" });
    return forAll(names, async (name) => {
      const request = new Pkcs10CertificateRequest(nodeSigningRequest(key, name));
      expect(request.subjectName.toJSON()).toEqual([{ O: ["system:nodes"] }, { CN: [`system:node:${name}`] }]);
      expect(Buffer.from(request.publicKey.rawData)).toEqual(publicKeyDer(key));
      expect(await request.verify()).toBe(true);
    });
  });
});
