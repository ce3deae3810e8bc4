import { messageOf, oneLine } from "../system/errors.ts";
import { CATALOGUE, type Code, type Severity } from "./catalogue.ts";

export interface Problem {
  code: Code;
  severity: Severity;
  /** What failed, and with which values. Never a secret. */
  message: string;
  remedy: string;
}

export function problem(code: Code, message: string, remedy: string = CATALOGUE[code].remedy): Problem {
  return { code, severity: CATALOGUE[code].severity, message: oneLine(message), remedy: oneLine(remedy) };
}

/** A failure whose cause is known. Errors are told apart by `problem.code`, never by their text. */
export class ProblemError extends Error {
  readonly problem: Problem;

  constructor(code: Code, message: string, remedy?: string) {
    super(oneLine(message));
    this.problem = problem(code, message, remedy);
  }
}

export function hasCode(error: unknown, ...codes: Code[]): error is ProblemError {
  return error instanceof ProblemError && codes.includes(error.problem.code);
}

/** The error's own problem. Every failure that limpet foresees has one, so any other is a fault in limpet. */
export function problemOf(error: unknown): Problem {
  return error instanceof ProblemError ? error.problem : problem("internal-error", messageOf(error));
}

/** What failed and what to do, as one line for an operator. Add nothing after it: the remedy may end in a command. */
export function describe({ message, remedy }: Problem): string {
  return `${message.replace(/\.$/, "")}. ${remedy}`;
}

/** `describe`, with the code to look up. That comes last, unless it would be pasted along with a command. */
export function describeWithCode(found: Problem): string {
  if (/[.?]$/.test(found.remedy)) return `${describe(found)} [${found.code}]`;
  return describe({ ...found, message: `${found.message} [${found.code}]` });
}
