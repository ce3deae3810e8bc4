import { InvalidValue, quote } from "./invalid.ts";
import { checkKeyAndValue } from "./labels.ts";

export interface Taint {
  key: string;
  value?: string | undefined;
  effect: string;
}

export const NO_RUNTIME_TAINT: Taint = { key: "limpet/no-runtime", effect: "NoSchedule" };

const EFFECTS = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

export function checkTaint({ key, value, effect }: Taint): void {
  checkKeyAndValue(key, value ?? "");
  if (!EFFECTS.includes(effect)) {
    throw new InvalidValue(`${quote(effect)} is not a taint effect`, `Use one of ${EFFECTS.join(", ")}.`);
  }
}

/** Reads `key=value:Effect` or `key:Effect`. */
export function parseTaint(text: string): Taint {
  const [, key, value, effect] = /^([^=:]*)(?:=([^:]*))?:(.*)$/.exec(text.trim()) ?? [];
  if (key === undefined || effect === undefined) {
    throw new InvalidValue(`${quote(text)} is not a taint`, "Write key=value:Effect, such as site=lab:NoSchedule.");
  }
  const taint = value ? { key, value, effect } : { key, effect };
  checkTaint(taint);
  return taint;
}
