# A simulated node of three GPUs, the last of them in MIG mode.
simulated: true
gpus:
- {index: 0, model: H100, memory_mib: 81559}
- {index: 1, model: H100, memory_mib: 81559}
- index: 2
  model: H100
  memory_mib: 81559
  mig_instances:
  - {profile: 3g.40gb, uuid: MIG-4a1f, memory_mib: 40448}
  - {profile: 1g.10gb, uuid: MIG-77c0, memory_mib: 9984}
  - {profile: 1g.10gb, uuid: MIG-b3e9, memory_mib: 9984}
links: [[X, NV18, NV18], [NV18, X, NV18], [NV18, NV18, X]]
