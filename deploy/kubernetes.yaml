# Name your copy of the image, and a volume with your models, in the Deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: primserve
spec:
  # No `replicas`, which each apply would reset behind the autoscaler's back.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: primserve}
  template:
    metadata:
      labels: {app: primserve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The Service would otherwise set PRIMSERVE_PORT to a URL, and the server would refuse it.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The shutdown delay, and then the time that open HTTP and gRPC requests may take.
      terminationGracePeriodSeconds: 50
      containers:
        - name: primserve
          image: primserve:0.1.0
          args: [serve, /models, --port=8000, --grpc-port=8001, --poll=10]
          envFrom:
            # For PRIMSERVE_API_KEY.
            - secretRef: {name: primserve, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          resources:
            # The limits set the number of threads and the memory budget. The server may fill its
            # budget with models, so it asks for all of that memory.
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          # The server is live while its models load, so a slow or broken model restarts nothing.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          # Without a volume, it serves the models of the image.
          # volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
      # volumes: [{name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}]
---
apiVersion: v1
kind: Service
metadata:
  name: primserve
spec:
  selector: {app: primserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: primserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: primserve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        # Under half, since a small model keeps only the event loop's core busy, of the two.
        target: {type: Utilization, averageUtilization: 40}
