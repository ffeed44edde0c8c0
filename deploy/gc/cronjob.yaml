apiVersion: batch/v1
kind: CronJob
metadata:
  name: onggi-gc
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels:
            app.kubernetes.io/name: onggi-gc
        spec:
          restartPolicy: Never
          serviceAccountName: onggi-store-collector
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: gc
              image: onggi:0.2.0
              command: [onggi]
              # A digest that a Deployment pins stays usable for this long after its last ref.
              args: [gc, --grace=7d, --timeout=6h, --json]
              envFrom:
                - configMapRef:
                    name: onggi
                - secretRef:
                    name: onggi-collector
                    # Absent under workload identity.
                    optional: true
              terminationMessagePolicy: FallbackToLogsOnError
              resources:
                requests:
                  cpu: 100m
                  memory: 256Mi
                  ephemeral-storage: 64Mi
                limits:
                  memory: 1Gi
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
