apiVersion: apps/v1
kind: Deployment
metadata:
  name: compile-cache
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: compile-cache
  template:
    metadata:
      labels:
        app.kubernetes.io/name: compile-cache
    spec:
      automountServiceAccountToken: false
      securityContext:
        # One UID for all, because the engine writes into the folder that onggi makes.
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # A miss leaves an empty folder. An outage fails, so that a fleet does not compile at once.
        - name: restore
          image: onggi:0.2.0
          args:
            - prepare
            - --allow-miss
            - --replace
            - --request=/etc/onggi/request.yaml
            - --set=device=$(DEVICE)
            - --set=sdk=$(SDK)
            - --dir=/cache/openvino
            - compile-cache/$(MODEL)/$(DEVICE)/$(SDK)
          envFrom: &settings
            - configMapRef:
                name: compile-cache-settings
            - secretRef:
                name: onggi-writer
          terminationMessagePolicy: FallbackToLogsOnError
          resources: &small
            requests:
              cpu: 100m
              memory: 256Mi
              ephemeral-storage: 256Mi
            limits:
              memory: 256Mi
          securityContext: &confined
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - &request {name: request, mountPath: /etc/onggi, readOnly: true}
            - &cache {name: cache, mountPath: /cache}
        # Its exit tells the next container that the cache is complete.
        - name: warm-up
          image: onggi-compile-cache:0.2.0
          command: [python3, /app/engine.py, /cache/openvino, --warm-up-only]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: *confined
          volumeMounts: [*cache]
        - name: save
          image: onggi:0.2.0
          args:
            - push
            - --if-absent
            - --json
            - --normalize-modes
            - --profile=/etc/onggi/request.yaml
            - --set=device=$(DEVICE)
            - --set=sdk=$(SDK)
            - --ref=compile-cache/$(MODEL)/$(DEVICE)/$(SDK)
            - /cache/openvino
          envFrom: *settings
          terminationMessagePolicy: FallbackToLogsOnError
          resources: *small
          securityContext: *confined
          volumeMounts: [*request, *cache]
      containers:
        - name: engine
          image: onggi-compile-cache:0.2.0
          command: [python3, /app/engine.py, /cache/openvino]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: *confined
          volumeMounts: [*cache]
      volumes:
        - name: request
          configMap:
            name: compile-cache
        - name: cache
          emptyDir: {}
