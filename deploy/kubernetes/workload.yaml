# A pod that uses its node's daemon. Replace IMAGE with one that has shmd, and the command and
# memory with yours. The folder comes through a claim, because the `restricted` Pod Security level
# forbids a hostPath in a pod. Each namespace needs a volume and a claim of its own.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: shmd-default
spec:
  claimRef:
    namespace: default
    name: shmd
  accessModes: [ReadOnlyMany]
  # Required, and of no effect.
  capacity:
    storage: 1Mi
  hostPath:
    path: /run/shmd
    type: Directory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shmd
  namespace: default
spec:
  volumeName: shmd-default
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  resources:
    requests:
      storage: 1Mi
---
apiVersion: v1
kind: Pod
metadata:
  name: worker
  namespace: default
spec:
  restartPolicy: OnFailure
  # Pods of one uid share their names, and can run code in each other. Enforce a uid for each
  # tenant, which Pod Security does not do.
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile:
      type: RuntimeDefault
  volumes:
    - name: shmd
      persistentVolumeClaim:
        claimName: shmd
        readOnly: true
  containers:
    - name: worker
      image: IMAGE
      command: [python, train.py]
      resources:
        # The segments that it creates, plus its private memory.
        limits:
          memory: 24Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: shmd
          mountPath: /run/shmd
          readOnly: true
