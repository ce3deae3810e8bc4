import "reflect-metadata";
import { expect, test } from "bun:test";
import { Pkcs10CertificateRequest } from "@peculiar/x509";
import { newKey, stubRequest } from "../../../../src/pods/objects/pod-certificate-keys.ts";

test.each(["RSA3072", "ECDSAP256", "ECDSAP521", "ED25519"])(
  "the stub request of a key of %s is well signed",
  async (type) => {
    expect(await new Pkcs10CertificateRequest(new Uint8Array(stubRequest(await newKey(type)))).verify()).toBe(true);
  },
);
