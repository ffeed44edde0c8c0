# All that one model needs, in one namespace. docs/kubernetes.md says what to change, and how to
# use the parts separately for several models.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../node
  - ../gc
  - ../workload
patches:
  # Overlays of 0.1 do not state their model's size, and their pods must still fit their nodes.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: engine
      spec:
        template:
          spec:
            initContainers:
              - name: prepare
                resources:
                  requests:
                    ephemeral-storage: 1Gi
