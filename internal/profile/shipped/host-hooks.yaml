description: Protects the files that editors, shells, git and agents run on the host
protect:
  - .claude
  - .mcp.json
  - .codex
  - .gemini
  - .cursor
  - .vscode
  - .idea
  - .devcontainer
  - .envrc
  - .husky
  - .githooks
  - .pre-commit-config.yaml
