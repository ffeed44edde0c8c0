# deploy/base with the HTTP worker as its engine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../deploy/base
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: engine
      spec:
        template:
          spec:
            containers:
              - name: engine
                image: onggi-worker:0.2.0
                command: [python3, /app/worker.py, /models/ready, --host=0.0.0.0]
                ports:
                  - name: http
                    containerPort: 8080
                readinessProbe:
                  httpGet:
                    path: /ready
                    port: http
                  periodSeconds: 2
                  timeoutSeconds: 5
                terminationMessagePolicy: FallbackToLogsOnError
                resources:
                  requests:
                    memory: 2Gi
