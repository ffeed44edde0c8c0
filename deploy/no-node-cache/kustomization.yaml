# For an overlay of ../workload where hostPath is forbidden: each pod reads from the store.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: engine
      spec:
        template:
          metadata:
            labels:
              onggi-peer-client: null
          spec:
            initContainers:
              - name: prepare
                args:
                  - prepare
                  - --request=/etc/onggi/request.yaml
                  - --dir=/models/ready
                  - --replace
                  - $(CANDIDATES)
                env:
                  - name: ONGGI_PEERS
                    value: ""
                envFrom:
                  - configMapRef:
                      name: onggi
                  - secretRef:
                      name: onggi-reader
                      optional: true
                volumeMounts:
                  - mountPath: /cache
                    $patch: delete
            volumes:
              - name: cache
                $patch: delete
