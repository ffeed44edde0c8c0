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
---
# RBAC can only allow it to patch the whole node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: onggi-controller-nodes
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodes]
  matchConditions:
    - name: is-controller
      expression: request.userInfo.username == '{{ $account }}onggi-controller'
  validations:
    - expression: >-
        object.spec == oldObject.spec
        && object.metadata.?annotations.orValue({}) == oldObject.metadata.?annotations.orValue({})
        && [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
        key.startsWith('onggi.io/')
        || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
      message: the controller may change only a node's labels under onggi.io/
      reason: Forbidden
---
# Whoever can create a Job has the rights of any service account in its namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: onggi-controller-jobs
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [batch]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [jobs]
  matchConditions:
    - name: is-controller
      expression: request.userInfo.username == '{{ $account }}onggi-controller'
  validations:
    - expression: >-
        !request.namespace.startsWith('kube-') && request.namespace != '{{ .Release.Namespace }}'
        {{- if not (hasKey .Values.access "*") }}
        && request.namespace in {{ keys .Values.access | sortAlpha | toJson }}
        {{- end }}
      message: the controller may create Jobs only in namespaces that have access, and not in its own or kube-*
      reason: Forbidden
{{- range list "onggi-agent-own-node" "onggi-set-status" "onggi-controller-nodes" "onggi-controller-jobs" }}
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
