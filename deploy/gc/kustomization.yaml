# Once for a store, in a namespace that has ../client or ../node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service-account.yaml
  - cronjob.yaml
