description: Bash, to work by hand as an agent would
binary: bash
# Not .bashrc, where people export their keys.
seed:
  - path: ~/.inputrc
git: sync
probe: [bash, --version]
