apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: onggi-peer
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: onggi-peer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: onggi-peer
      annotations:
        eks.amazonaws.com/skip-containers: make-cache
    spec:
      serviceAccountName: onggi-store-reader
      automountServiceAccountToken: false
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # A hostPath belongs to root, and fsGroup does not apply to it. Root needs no capability
        # to make a folder in it for its own group.
        - name: make-cache
          image: busybox:1.37
          command: [mkdir, -p, -m, "2770", /node/shared]
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
              ephemeral-storage: 64Mi
            limits:
              memory: 32Mi
          securityContext:
            runAsUser: 0
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: node
              mountPath: /node
      containers:
        - name: peer
          image: onggi:0.2.0
          command: [onggi]
          args:
            - peer
            - serve
            - --listen=0.0.0.0:7420
            - --cache=/node/shared
            - --cache-max=$(CACHE_MAX)
            - --read-through
          envFrom:
            - configMapRef:
                name: onggi
            - secretRef:
                name: onggi-reader
                # Absent under workload identity.
                optional: true
            - secretRef:
                name: onggi-peer-token
          ports:
            - name: peer
              containerPort: 7420
          readinessProbe:
            httpGet:
              path: /healthz
              port: peer
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /healthz
              port: peer
            periodSeconds: 20
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
              ephemeral-storage: 64Mi
            limits:
              memory: 256Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: node
              mountPath: /node
      volumes:
        - name: node
          hostPath:
            path: /var/cache/onggi
            type: DirectoryOrCreate
---
# Headless, so that the name resolves to every ready peer.
apiVersion: v1
kind: Service
metadata:
  name: onggi-peers
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: onggi-peer
  ports:
    - name: peer
      port: 7420
      targetPort: peer
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: onggi-peer
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: onggi-peer
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              onggi-peer-client: "true"
        # Pods elsewhere need the label on their namespace too.
        - namespaceSelector:
            matchLabels:
              onggi-peer-client: "true"
          podSelector:
            matchLabels:
              onggi-peer-client: "true"
      ports:
        - port: 7420
