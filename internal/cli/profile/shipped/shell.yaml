description: Bash, to work by hand as an agent would
binary: bash
git: sync
probe: [bash, --version]
