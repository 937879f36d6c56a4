# Two worker processes that share this machine's cores and memory. Reachable from this machine only.
version: 1
module: distributed
class: LocalCluster
kwargs:
  n_workers: 2
  host: 127.0.0.1
  dashboard_address: 127.0.0.1:8787
