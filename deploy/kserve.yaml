# An InferenceService's storageUri holds one model: model.onnx, 1/model.onnx, NAME/1/model.onnx...
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: primserve
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  protocolVersions: [v2, grpc-v2]
  supportedModelFormats:
    - {name: primserve, version: "1", autoSelect: true}
    # Other runtimes claim ONNX too, so ask for this one with `runtime: primserve`.
    - {name: onnx, version: "1", autoSelect: false}
  containers:
    - name: kserve-container
      image: primserve:0.1.0
      # As a flag, the port wins over the PRIMSERVE_PORT that a Service named primserve would set.
      # KServe's routes call the model by the name of its InferenceService.
      args: [serve, /mnt/models, "--name={{.Name}}", --port=8080, --grpc-port=9000]
      resources:
        # The limits set the number of threads and the memory budget.
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 10
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
