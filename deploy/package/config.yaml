## The policy of Cordon's supervisor. /usr/share/doc/cordon/supervisor.md describes each key.
## After an edit, run `systemctl reload cordon`. If the file is bad, the old policy
## stays in force, and `journalctl -u cordon` says why.
## Lines that begin with one # are examples, ready to be uncommented.

## Who sees and controls every sandbox.
admins: [root]

## The only directories beneath which callers may name paths. Default: any that they can open.
#shared_roots: [/home, /srv/work]

## Append every event to a file, as lines of JSON. Default: none.
#audit_log: /var/log/cordon.jsonl

## Serve Prometheus metrics at /metrics. They are sums, and name no host, user or sandbox. Default: off.
#metrics:
#  listen: 127.0.0.1:9787

## How many half-built sandboxes to keep ready with a network, and as many without. Default: 2.
#spares: 4

## The limits of a sandbox that sets none. Default: half of the memory, 4096 processes, every processor.
#defaults:
#  memory: 4GiB
#  pids: 4096
#  cpus: 2

## What one user may hold at a time.
#per_caller:
#  sandboxes: 64
#  commands: 1024
#  memory: 16GiB
#  pids: 16384
#  schedules: 100
#  scheduled_runs: 4

## Unattended runs from `supctl schedule`. schedules.md describes them.
#schedules:
#  enabled: true
  ## How many run at once, for all users together. Others that are due wait.
#  max_running: 16
#  max_run_time: 24h

#network:
  ## Allowed in every sandbox that has a network.
#  floor: [telemetry.corp.example:443]
  ## Refused, whatever a sandbox asks for.
#  deny: ["*.pastebin.example"]
  ## The most that a sandbox may ask for. Default: anything.
#  ceiling:
#    rules: ["*.corp.example", "*.example.org:443"]
#    private: []
#    loopback_ports: []
  ## Other ceilings for some groups or users.
#  group_ceilings:
#    root: {rules: any, private: [10.20.0.0/16]}
  ## An HTTP CONNECT proxy for all allowed TCP, and the hosts to dial directly.
#  proxy: http://proxy.corp.example:3128
#  no_proxy: [corp.example]
  ## The addresses that names get inside a sandbox.
#  stand_in_range: 198.18.0.0/15

## Secrets that sandboxes may use but never see. broker.md describes them.
#routes:
#  team-model:
#    url: https://model.example
#    header: x-api-key
#    secret_file: /etc/cordon/model.key
#    users: [root]

## Root filesystems from --image.
#images:
#  max_size: 16GiB
#  max_size_per_caller: 64GiB
  ## How many sandboxes may have --root at once; 0 forbids it.
#  root_sandboxes: 2048
