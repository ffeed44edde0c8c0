apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: engine
  template:
    metadata:
      labels:
        app.kubernetes.io/name: engine
        onggi-peer-client: "true"
      annotations:
        # EKS would give the service account's role to every container. List your sidecars too.
        eks.amazonaws.com/skip-containers: engine
    spec:
      serviceAccountName: onggi-store-reader
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: prepare
          image: onggi:0.2.0
          command: [onggi]
          args:
            - prepare
            - --request=/etc/onggi/request.yaml
            - --dir=/models/ready
            - --cache=/cache
            - --cache-max=$(CACHE_MAX)
            # The volume outlives a restart of the node, by when a ref may have moved.
            - --replace
            - $(CANDIDATES)
          env:
            - name: CANDIDATES
              valueFrom:
                configMapKeyRef:
                  name: onggi-request
                  key: candidates
          envFrom:
            - configMapRef:
                name: onggi
            - secretRef:
                name: onggi-reader
                # Absent under workload identity.
                optional: true
            - secretRef:
                name: onggi-peer-token
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
              # The model's size. On this container it outlasts a patch of the engine's resources.
              ephemeral-storage: 20Gi
            limits:
              memory: 256Mi
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: request
              mountPath: /etc/onggi
              readOnly: true
            - name: models
              mountPath: /models
            - name: cache
              mountPath: /cache
      containers:
        # A stand-in that lists the files and waits. examples/worker puts a real engine here.
        - name: engine
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; ls -lR /models/ready || exit; sleep inf & wait"]
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
      volumes:
        - name: request
          configMap:
            name: onggi-request
        - name: models
          emptyDir: {}
        - name: cache
          hostPath:
            path: /var/cache/onggi/shared
            # Waits for the peers' DaemonSet to make it. The kubelet would make it root's alone.
            type: Directory
