description: gh and git over HTTPS with your GitHub token, to read only
toolchain: github
companions: [gh, git-lfs]
pass_env: [GH_REPO]
