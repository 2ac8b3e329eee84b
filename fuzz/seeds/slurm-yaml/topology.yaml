---
- topology: plain
  flat: true
- topology: nvl
  block:
    block_sizes: [18, 36]
    blocks:
      - block: b1
        nodes: n[1-18]
      - block: b2
        nodes: n[19-36]
      - block: b3
        nodes: n[37-54]
- topology: ib
  cluster_default: true
  tree:
    switches:
      - switch: s0
        nodes: n[08-11],login
      - switch: s1
        nodes: r[1-2]-n[1,3],n12
      - switch: top
        children: s[0-1]
