# Each key is a flag of `tightknit agent`. Paths are relative to this file.
service: http://127.0.0.1:7450
# token_file: node.token
# ca_file: ca.pem
# launch_as_owner: true
