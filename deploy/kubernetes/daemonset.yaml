# One shmd daemon on each node, for the pods that mount its folder as workload.yaml does. Replace
# IMAGE with one built from deploy/Containerfile. Do not also install the service on these nodes.
apiVersion: v1
kind: Namespace
metadata:
  name: shmd
  labels:
    # The other levels forbid a hostPath.
    pod-security.kubernetes.io/enforce: privileged
---
# Once a change has reached a pod, apply it with `kubectl exec POD -- sh -c 'kill -HUP 1'`, which
# loses nothing.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shmd
  namespace: shmd
data:
  shmd.toml: |
    metrics = ":9847"

    [pools.cpu]
    capacity = "16GiB"

    # By uid, since the image does not know the cluster's users.
    # [users.1000]
    # quota = "4GiB"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shmd
  namespace: shmd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shmd
  # A new pod has lost the node's names, so you choose when each node gets one. For the same reason
  # there is no liveness probe.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shmd
    spec:
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      # Root, with no capabilities: the kubelet makes the folder root's, and
      # `kubectl exec POD -- shmd top` should show every user.
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile:
          type: RuntimeDefault
      volumes:
        - name: sockets
          hostPath:
            path: /run/shmd
            type: DirectoryOrCreate
        - name: settings
          configMap:
            name: shmd
      containers:
        - name: shmd
          image: IMAGE
          command: [shmd, serve, --config, /etc/shmd/shmd.toml]
          # For GPU pools, give the pod NVIDIA's runtime class and NVIDIA_VISIBLE_DEVICES=all.
          # Asking for nvidia.com/gpu would take the GPUs from other pods.
          ports:
            - name: metrics
              containerPort: 9847
          readinessProbe:
            exec:
              command: [shmd, status]
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            # The capacity, plus 1Gi for the daemon itself. Pages that outlast the pod that created
            # them count against no pod, so this keeps the scheduler from handing them out again.
            requests:
              cpu: 100m
              memory: 17Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: sockets
              mountPath: /run/shmd
            - name: settings
              mountPath: /etc/shmd
              readOnly: true
