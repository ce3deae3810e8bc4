import * as v from "valibot";
import { type Pod, PodSchema } from "../../../src/pods/spec/pod.ts";
import type { Json } from "../../support/api.ts";

export const box = (name: string, fields: Json = {}): Json => ({ name, image: "app:1", ...fields });

export function podOf(spec: Json = {}, metadata: Json = {}): Pod {
  return v.parse(PodSchema, {
    metadata: { name: "p", uid: "u", ...metadata },
    spec: { containers: [box("main")], ...spec },
  });
}
