# A pod with a shmd daemon of its own. Replace IMAGE with one that has shmd, and the trainer's
# command and memory with yours. Sidecar containers need Kubernetes 1.29. The pod meets the
# `restricted` Pod Security level.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  restartPolicy: OnFailure
  # Names belong to a uid, so all containers that share them run as one.
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile:
      type: RuntimeDefault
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
        # The capacity, plus 1Gi for the daemon itself. Segments are charged to the container that
        # creates them. Those that outlast it count only against the pod's limit, which is the sum
        # of its containers' limits and which no container can see. This leaves room for them.
        limits:
          memory: 33Gi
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
        # The segments that it creates, plus its private memory.
        limits:
          memory: 48Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: shmd
          mountPath: /run/shmd
          readOnly: true
