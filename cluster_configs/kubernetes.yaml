# Ten worker pods. Needs dask-kubernetes here, its operator in the Kubernetes cluster, and an image
# with the same Python, Dask and dkmeans as this machine.
version: 1
module: dask_kubernetes.operator
class: KubeCluster
kwargs:
  name: dkmeans
  image: registry.example.com/dkmeans:latest
  n_workers: 10
  worker_command: [dask, worker, --nthreads, "4", --memory-limit, 16GiB]
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {cpu: "4", memory: 16Gi}
  idle_timeout: 1800  # Seconds after which the cluster removes itself, should the driver be killed.
  shutdown_on_close: true
