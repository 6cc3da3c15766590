application:
  title: melapath, for research use
  input-formats: [file]
  output-formats: [file]
resources:
  cpu: 8
  gpu: 1
  memory: 16Gi
  gpuMemory: 8Gi
