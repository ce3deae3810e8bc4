import { expect, test } from "bun:test";
import * as v from "valibot";
import { bundleIn, ConfigMapSchema } from "../../../src/identity/trust/ca-bundle.ts";
import { Authority } from "../../support/pki.ts";

const [old, next] = [await Authority.create(), await Authority.create()];
const pem = next.cert + old.cert;
const windows = `\ufeff${pem.replaceAll("\n", "\r\n")}`;
const read = (configMap) => bundleIn(v.parse(ConfigMapSchema, configMap), { namespace: "kube-system", name: "ca" });

test.each([
  ["with a byte order mark and CRLF", Buffer.from(windows), "data"],
  ["joined from a file with no last line end", Buffer.from(next.cert.trim() + old.cert), "data"],
  ["in UTF-16", Buffer.from(windows, "utf16le"), "binaryData"],
  ["with a comment in Latin-1", Buffer.from(`# Z\xfcrich\n${pem}`, "latin1"), "binaryData"],
])("a bundle %s gives the same CAs, and the ID of its file", (_, file, field) => {
  const value = file.toString(field === "data" ? "utf8" : "base64");
  const id = Bun.CryptoHasher.hash("sha256", file, "hex").slice(0, 12);
  expect(read({ [field]: { "ca.crt": value } })).toEqual({ pem, id });
});

test("a bundle that gives a CA's private key to every node is reported", () => {
  expect(() => read({ data: { "ca.crt": pem + old.key } })).toThrow("has a private key");
});
