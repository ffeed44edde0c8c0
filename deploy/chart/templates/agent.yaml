{{- $kubelet := clean .Values.kubeletDir -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: onggi-agent
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: onggi-agent
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: onggi-agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.agent.maxUnavailable | toJson }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: onggi-agent
        {{- include "onggi.labels" . | nindent 8 }}
      annotations:
        {{- include "onggi.policyChecksum" . | nindent 8 }}
        {{- with .Values.agent.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: onggi-agent
      priorityClassName: {{ .Values.agent.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector | toJson }}
      affinity: {{ toJson .Values.agent.affinity }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      containers:
        - name: agent
          image: {{ include "onggi.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [onggi, node, serve]
          args:
            {{- include "onggi.policyArgs" . | nindent 12 }}
            - {{ print "--kubelet-dir=" $kubelet | quote }}
            - --listen=$(POD_IP):7421
            - --max-idle={{ .Values.trees.maxIdle }}
            - --cache-min-free={{ .Values.cache.minFree | toJson | trimAll "\"" }}
            {{- with .Values.cache.max }}
            - --cache-max={{ . }}
            {{- end }}
            {{- if .Values.peers.enabled }}
            - --peer-listen=$(POD_IP):7420
            - --peers=http://onggi-agents.{{ .Release.Namespace }}.svc:7420
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: ONGGI_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            {{- if .Values.peers.enabled }}
            - name: ONGGI_PEER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.peers.existingSecret | default "onggi-agent-token" | quote }}
                  key: ONGGI_PEER_TOKEN
            {{- end }}
            {{- include "onggi.storeEnv" . | nindent 12 }}
          {{- include "onggi.credentials" . | nindent 10 }}
          ports:
            - name: metrics
              containerPort: 7421
            {{- if .Values.peers.enabled }}
            - name: peer
              containerPort: 7420
            {{- end }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            # Only a privileged container's mounts may propagate to the node.
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: pods
              mountPath: {{ print $kubelet "/pods" | quote }}
              mountPropagation: Bidirectional
            - name: plugin
              mountPath: {{ print $kubelet "/plugins/csi.onggi.io" | quote }}
            - name: registry
              mountPath: {{ print $kubelet "/plugins_registry" | quote }}
            - name: state
              mountPath: /var/lib/onggi
            - name: run
              mountPath: /run/onggi
            - name: policy
              mountPath: /etc/onggi
              readOnly: true
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: pods
          hostPath:
            path: {{ print $kubelet "/pods" | quote }}
            type: Directory
        - name: plugin
          hostPath:
            path: {{ print $kubelet "/plugins/csi.onggi.io" | quote }}
            type: DirectoryOrCreate
        - name: registry
          hostPath:
            path: {{ print $kubelet "/plugins_registry" | quote }}
            type: Directory
        - name: state
          hostPath:
            path: {{ .Values.stateDir | quote }}
            type: DirectoryOrCreate
        - name: run
          hostPath:
            path: /run/onggi
            type: DirectoryOrCreate
        - name: policy
          configMap:
            name: onggi-policy
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
