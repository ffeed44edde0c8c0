{{- if .Values.gc.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: onggi-gc
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
  {{- with .Values.gc.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: onggi-gc
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  schedule: {{ .Values.gc.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels:
            app.kubernetes.io/name: onggi-gc
            {{- include "onggi.labels" . | nindent 12 }}
        spec:
          restartPolicy: Never
          serviceAccountName: onggi-gc
          imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
          nodeSelector: {{ toJson .Values.gc.nodeSelector }}
          tolerations: {{ toJson .Values.gc.tolerations }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: gc
              image: {{ include "onggi.image" . | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              command: [onggi, gc]
              args:
                - --grace={{ .Values.gc.grace }}
                {{- with .Values.gc.keepLast }}
                - --keep-last={{ int . }}
                {{- end }}
                - --timeout=6h
                - --json
              env:
                {{- include "onggi.storeEnv" . | nindent 16 }}
              {{- with .Values.gc.existingSecret }}
              envFrom:
                - secretRef:
                    name: {{ quote . }}
              {{- end }}
              terminationMessagePolicy: FallbackToLogsOnError
              resources: {{ toJson .Values.gc.resources }}
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              volumeMounts: {{ toJson .Values.extraVolumeMounts }}
          volumes: {{ toJson .Values.extraVolumes }}
{{- end }}
