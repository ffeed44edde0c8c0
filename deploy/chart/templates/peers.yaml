{{- if .Values.peers.enabled }}
# Headless, so that the name resolves to every ready agent.
apiVersion: v1
kind: Service
metadata:
  name: onggi-agents
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: onggi-agent
  ports:
    - name: peer
      port: 7420
      targetPort: peer
{{- if not .Values.peers.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace "onggi-agent-token" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: onggi-agent-token
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
data:
  # Kept across upgrades, so that old and new agents go on serving each other.
  ONGGI_PEER_TOKEN: {{ dig "data" "ONGGI_PEER_TOKEN" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
{{- end }}
