# docs/kubernetes.md says what to change, and which three Secrets to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - engine.yaml
  - peers.yaml
  - gc.yaml
configMapGenerator:
  - name: onggi
    # The prefetch Job is applied separately, and finds this by name.
    options:
      disableNameSuffixHash: true
    literals:
      - ONGGI_STORE=s3://models/onggi
      - ONGGI_PEERS=http://onggi-peers:7420
      - CACHE_MAX=100GiB
  # The name carries a hash, so a new request rolls the Deployment.
  - name: onggi-request
    files:
      - request.yaml
    literals:
      - candidates=llama/*
