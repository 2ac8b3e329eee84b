# Each key is a flag of `tightknit serve`. Paths are relative to this file.
listen: 127.0.0.1:7450
# tokens: tokens.yaml
# tls_cert: service.pem
# tls_key: service.key
# queues: queues.yaml
# domains: /etc/slurm/topology.conf
