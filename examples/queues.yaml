grace_seconds: 120
queues:
- name: research
  guaranteed: 60%
  user_limit: 32
  queues:
  - {name: vision, guaranteed: 50%}
  - {name: speech, guaranteed: 50%}
- {name: serving, guaranteed: 40%, maximum: 50%, preemptible: false}
- {name: default}
