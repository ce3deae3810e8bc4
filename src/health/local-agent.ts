import { get } from "node:http";
import * as v from "valibot";
import { ConfigError } from "../config/config-error.ts";
import type { HealthAddress } from "../config/running-agent.ts";
import { reasonOf } from "../system/errors.ts";
import { parseJson } from "../values/json.ts";
import { joinHostPort } from "../values/url.ts";
import { type StatusReport, StatusReportSchema } from "./status-report.ts";

const MAX_REPLY_BYTES = 4 << 20;

/** The health routes of the agent on this device, for the commands that ask it. */
export class LocalAgent {
  readonly url: string;

  constructor({ healthzBindAddress, healthzPort }: HealthAddress) {
    if (healthzPort === 0) {
      throw new ConfigError("--healthz-port", "it is 0, so the agent cannot be asked", "Give the agent a health port.");
    }
    const host = { "0.0.0.0": "127.0.0.1", "::": "::1" }[healthzBindAddress] ?? healthzBindAddress;
    this.url = `http://${joinHostPort(host, healthzPort)}`;
  }

  /** Whether a health route passes. Throws if no agent answers. */
  async passes(route: string, timeoutMs: number): Promise<boolean> {
    const { status, body } = await this.#get(route, timeoutMs);
    if (status === 200 && body.trim() !== "ok") throw this.#stranger();
    return status === 200;
  }

  /** `raw` keeps the fields that a newer agent has added. */
  status(timeoutMs: number): Promise<{ report: StatusReport; raw: unknown }> {
    return this.read("/status", StatusReportSchema, timeoutMs);
  }

  async read<T>(
    route: string,
    schema: v.GenericSchema<unknown, T>,
    timeoutMs: number,
  ): Promise<{ report: T; raw: unknown }> {
    const { body } = await this.#get(route, timeoutMs);
    try {
      const raw = parseJson(body);
      return { report: v.parse(schema, raw), raw };
    } catch {
      throw this.#stranger();
    }
  }

  #stranger(): Error {
    return new Error(`what answers at ${this.url} is not limpet`);
  }

  /** Not `fetch`, which would send a loopback request to `HTTP_PROXY`. */
  #get(route: string, timeoutMs: number): Promise<{ status: number; body: string }> {
    return new Promise((resolve, reject) => {
      const signal = AbortSignal.timeout(Math.max(1, Math.ceil(timeoutMs)));
      const fail = (error: unknown): void =>
        reject(new Error(`no agent answers at ${this.url}: ${signal.aborted ? "timed out" : reasonOf(error)}`));
      get(this.url + route, { agent: false, signal }, (response) => {
        let body = "";
        response.setEncoding("utf8").on("data", (chunk: string) => {
          body += chunk;
          if (body.length > MAX_REPLY_BYTES) response.destroy(new Error("the reply is too long"));
        });
        response.on("error", fail).on("end", () => resolve({ status: response.statusCode ?? 0, body }));
      }).on("error", fail);
    });
  }
}
