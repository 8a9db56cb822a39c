# Untested: this has never been applied to a cluster. It needs the image of cuda.Dockerfile, and
#   kubectl create secret generic hadal --from-literal=api-key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hadal-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hadal
spec:
  replicas: 1
  strategy:
    type: Recreate  # The new pod needs the old one's GPU and volume.
  selector:
    matchLabels: {app: hadal}
  template:
    metadata:
      labels: {app: hadal}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
    spec:
      terminationGracePeriodSeconds: 75  # The preStop pause, --drain-timeout and some slack.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: hadal
          image: hadal:cuda
          # Naming the device makes a pod without its GPU fail, rather than serve from the CPU.
          args: [deepseek-ai/DeepSeek-V2-Lite-Chat, --device, cuda, --drain-timeout, "60"]
          env:
            - name: HADAL_API_KEY
              valueFrom:
                secretKeyRef: {name: hadal, key: api-key}
            # If --tp fails at its first exchange between PCIe cards:
            # - {name: NCCL_P2P_DISABLE, value: "1"}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits:
              nvidia.com/gpu: 1  # For AMD: amd.com/gpu, the image hadal:rocm and --device hip.
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
          # /health is 503 until the model has been downloaded and loaded. Allow an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # Hadal exits by itself after --watchdog-timeout, so this is only the last resort.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]  # Until the Service has stopped sending requests.
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: hadal-models}
        # With --tp, NCCL needs more than the 64 MiB that a pod gets by default.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: hadal
spec:
  selector: {app: hadal}
  ports:
    - {name: http, port: 80, targetPort: http}
