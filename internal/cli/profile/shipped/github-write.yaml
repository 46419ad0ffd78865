description: gh and git over HTTPS with your GitHub token, to do all that the token can
toolchain: github-write
companions: [gh, git-lfs]
pass_env: [GH_REPO]
