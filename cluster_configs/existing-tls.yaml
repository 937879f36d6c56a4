# Join a running scheduler, with certificates on both sides. It is left running afterwards.
# Set the address and the three paths, which are relative to the working directory.
version: 1
module: distributed
class: Client
args:
  - tls://scheduler.example.com:8786
kwargs:
  security:
    require_encryption: true
    tls_ca_file: certs/ca.pem
    tls_client_cert: certs/client.pem
    tls_client_key: certs/client.key
