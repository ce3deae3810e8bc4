import { InvalidValue, quote } from "./invalid.ts";

export interface ServicePort {
  namespace: string;
  name: string;
  /** Its number or its name. */
  port: string;
}

const LABEL = "[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?";

export function parseService(text: string): ServicePort {
  const [, namespace, name, port] = new RegExp(`^(${LABEL})/(${LABEL}):(${LABEL})$`).exec(text.trim()) ?? [];
  const isOutOfRange = /^\d+$/.test(port ?? "") && (Number(port) < 1 || Number(port) > 65535);
  if (namespace && name && port && !isOutOfRange) return { namespace, name, port };
  throw new InvalidValue(
    `${quote(text)} is not NAMESPACE/SERVICE:PORT`,
    "Write it like limpet-system/limpet-gateway:8099.",
  );
}

export function formatService({ namespace, name, port }: ServicePort): string {
  return `${namespace}/${name}:${port}`;
}
