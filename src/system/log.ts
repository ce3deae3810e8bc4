import type { Clock } from "./clock.ts";
import { messageOf, oneLine } from "./errors.ts";

export type Fields = Record<string, string | number | boolean | undefined>;
type Level = "debug" | "info" | "warn" | "error";
export type Log = Record<Level, (message: string, fields?: Fields) => void>;

export interface LogOptions {
  format: "text" | "json";
  debug: boolean;
  /** The journal keeps its own time, and reads the level from a `<N>` prefix. */
  journal: boolean;
}

const SYSLOG_PRIORITY: Record<Level, number> = { debug: 7, info: 6, warn: 4, error: 3 };

function textField([key, value]: [string, Fields[string]]): string {
  if (value === undefined) return "";
  const text = String(value);
  return ` ${key}=${/^[\w.:/@+[\]-]+$/.test(text) ? text : `"${oneLine(text.replace(/["\\]/g, "\\$&"))}"`}`;
}

/** One line for each event, whatever its message and fields hold. */
export function createLog(clock: Clock, write: (line: string) => void, options: LogOptions): Log {
  const at =
    (level: Level) =>
    (message: string, fields: Fields = {}): void => {
      if (level === "debug" && !options.debug) return;
      const time = new Date(clock.wallMs()).toISOString();
      const priority = options.journal ? `<${SYSLOG_PRIORITY[level]}>` : "";
      if (options.format === "json") {
        write(`${priority}${JSON.stringify({ time, level, message, ...fields })}\n`);
      } else {
        const head = priority || `${time} ${level.toUpperCase().padEnd(5)} `;
        write(`${head}${oneLine(message)}${Object.entries(fields).map(textField).join("")}\n`);
      }
    };
  return { debug: at("debug"), info: at("info"), warn: at("warn"), error: at("error") };
}

export function silentLog(): Log {
  const ignore = (): void => {};
  return { debug: ignore, info: ignore, warn: ignore, error: ignore };
}

/** For a chore whose failure costs only a warning, since it is tried again at the next turn. */
export async function orWarn<T>(log: Log, what: string, work: Promise<T>, signal: AbortSignal): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    signal.throwIfAborted();
    log.warn(`cannot ${what}`, { cause: messageOf(error) });
    return undefined;
  }
}
