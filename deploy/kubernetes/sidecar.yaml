# A pod with a shmd daemon of its own. Replace IMAGE with one that has shmd, and the trainer's
# command and memory with yours. Sidecar containers need Kubernetes 1.29.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  restartPolicy: OnFailure
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
  volumes:
    - name: shmd
      emptyDir: {}
  initContainers:
    - name: shmd
      image: IMAGE
      # This makes it a sidecar: it starts first and stops last.
      restartPolicy: Always
      # The capacity is in bytes, since a share would be of this container's own memory limit.
      command: [shmd, serve, --capacity, 32GiB, --metrics, ":9847"]
      ports:
        - name: metrics
          containerPort: 9847
      # Holds the trainer back until the daemon answers.
      startupProbe:
        exec:
          command: [shmd, status]
        periodSeconds: 1
        timeoutSeconds: 10
        failureThreshold: 60
      resources:
        # Segments are not charged here, but to the container that creates them.
        limits:
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: shmd
          mountPath: /run/shmd
  containers:
    - name: trainer
      image: IMAGE
      command: [python, train.py]
      resources:
        limits:
          memory: 48Gi
      volumeMounts:
        - name: shmd
          mountPath: /run/shmd
          readOnly: true
