# Two workers of 1 GB each, which leave the rest of this machine's memory alone. Reachable from this machine only.
version: 1
module: distributed
class: LocalCluster
kwargs:
  n_workers: 2
  threads_per_worker: 1
  memory_limit: 1GB
  host: 127.0.0.1
  dashboard_address: null
