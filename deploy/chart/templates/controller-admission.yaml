{{- if .Values.controller.enabled }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "the controller needs Kubernetes 1.30 or later; set controller.enabled=false" }}
{{- end }}
{{- $account := printf "system:serviceaccount:%s:" .Release.Namespace }}
# RBAC cannot tell one agent from another. The API server can: a pod's token names its node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: onggi-agent-own-node
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [onggi.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [artifactnodes, artifactnodes/status]
  matchConditions:
    - name: is-agent
      expression: request.userInfo.username == '{{ $account }}onggi-agent'
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
        == [object.metadata.name]
      message: an agent may speak only for its own node
      reason: Forbidden
---
# Agents mount what a status names, so whoever could write one would get round `access`.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: onggi-set-status
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [onggi.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [artifactsets/status]
  validations:
    - expression: request.userInfo.username == '{{ $account }}onggi-controller'
      message: only onggi's controller may write an ArtifactSet's status
      reason: Forbidden
{{- range list "onggi-agent-own-node" "onggi-set-status" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "onggi.labels" $ | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
