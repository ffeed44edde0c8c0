apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.onggi.io
  labels:
    {{- include "onggi.labels" . | nindent 4 }}
spec:
  attachRequired: false
  # The kubelet then names the pod's namespace, overriding any attribute that claims to.
  podInfoOnMount: true
  # Trees are shared, so the kubelet must not change their group.
  fsGroupPolicy: None
  volumeLifecycleModes: [Ephemeral, Persistent]
