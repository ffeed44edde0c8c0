apiVersion: v1
kind: ConfigMap
metadata:
  name: onggi-policy
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
data:
  access.json: {{ .Values.access | default dict | toJson | quote }}
  {{- with .Values.trust.keys }}
  trust.pem: {{ join "\n" . | quote }}
  {{- end }}
