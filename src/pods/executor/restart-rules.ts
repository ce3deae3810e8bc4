import type { PodResource } from "../pod-resource.ts";

/** A container's `restartPolicyRules`. Admission has refused every action but Restart. */
export const restartRules: PodResource = {
  name: "restart rules",
  asksForRestart: ({ restartPolicyRules = [] }, exitCode) =>
    restartPolicyRules.some(
      ({ exitCodes }) => exitCodes && (exitCodes.values ?? []).includes(exitCode) === (exitCodes.operator === "In"),
    ),
};
