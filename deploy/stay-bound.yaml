# Keeps each pod that has the label limpet/stay-bound=true on its node, however long that is unreachable or not ready.
# docs/pods.md says which clusters can apply it.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: limpet-stay-bound
spec:
  # A fault in the policy must not keep pods from being made.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    objectSelector:
      matchLabels:
        limpet/stay-bound: "true"
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE, UPDATE]
  variables:
    - name: taints
      expression: '["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"]'
  mutations:
    # The control plane goes by the first toleration that matches, so these go first. They replace the two that it adds.
    - patchType: JSONPatch
      jsonPatch:
        expression: >
          [JSONPatch{
            op: "add",
            path: "/spec/tolerations",
            value: variables.taints.map(key, dyn({"key": key, "operator": "Exists", "effect": "NoExecute"})) +
              object.spec.?tolerations.orValue([]).filter(it, !(
                it.?key.orValue("") in variables.taints &&
                it.?operator.orValue("") == "Exists" &&
                it.?effect.orValue("") == "NoExecute"
              ))
          }]
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: limpet-stay-bound
spec:
  policyName: limpet-stay-bound
