apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: onggi
spec:
  supportedUriFormats:
    - prefix: onggi://
  # For `storageUris`. Remove it if your KServe does not know the field.
  supportsMultiModelDownload: true
  container:
    # KServe recognises its initializer by this name.
    name: storage-initializer
    image: onggi:0.2.0
    # No `args`: they would replace the source and destination that KServe passes.
    command: [onggi, kserve]
    # Both are looked up in the InferenceService's namespace.
    envFrom:
      - configMapRef:
          name: onggi
      - secretRef:
          name: onggi-peer-token
          optional: true
    resources:
      requests:
        cpu: 250m
        memory: 256Mi
      limits:
        # KServe's own limit applies where none is given, and would slow decompression.
        cpu: "8"
        memory: 256Mi
    # No UID: the image has one, and OpenShift and Istio's CNI plugin set their own.
    securityContext:
      runAsNonRoot: true
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
      seccompProfile:
        type: RuntimeDefault
