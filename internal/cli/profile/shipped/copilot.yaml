description: GitHub's Copilot CLI
binary: copilot
secrets:
  - name: copilot
    env: [COPILOT_GITHUB_TOKEN, GH_TOKEN, GITHUB_TOKEN]
    command: [gh, auth, token, --hostname, github.com]
    variable: COPILOT_GITHUB_TOKEN
    ca_env: NODE_EXTRA_CA_CERTS
    # The token may be good for all of the user's repositories, so it goes only to the account and the models.
    hosts:
      - GET https://api.github.com/user
      - GET https://api.github.com/copilot_internal/user
      - GET https://api.github.com/copilot_internal/managed_settings
      - GET,POST https://*.githubcopilot.com/models/**
      - POST https://*.githubcopilot.com/chat/completions
      - GET,POST https://*.githubcopilot.com/responses
      - POST https://*.githubcopilot.com/v1/messages
quiet: ['*.githubcopilot.com', 'https://api.github.com/copilot_internal/**', 'https://api.github.com/repos/github/copilot-cli/**', '*.exp-tas.com']
env:
  # The sandbox is the boundary, and with -p nobody is there to be asked.
  COPILOT_ALLOW_ALL: "true"
  COPILOT_AUTO_UPDATE: "false"
pass_env: [COPILOT_MODEL, COPILOT_AUTO_TIER]
moved:
  ~/.copilot: $COPILOT_HOME
variables:
  - {file: ~/.copilot/config.json, field: 'authTokens.https://github?com:*.token', name: COPILOT_GITHUB_TOKEN}
instructions: ~/.copilot/copilot-instructions.md
seed:
  - {path: ~/.copilot/settings.json, omit: [sandbox, proxyUrl, enabledPlugins, extraKnownMarketplaces]}
  - path: ~/.copilot/mcp-config.json
  - path: ~/.copilot/copilot-instructions.md
  - path: ~/.copilot/instructions
  - path: ~/.copilot/agents
  - path: ~/.copilot/skills
  - path: ~/.agents/skills
defaults:
  # That server would give the model all that the token can read.
  ~/.copilot/settings.json: |
    {"disabledMcpServers": ["github-mcp-server"]}
  # Tells the model why a page is refused.
  ~/.copilot/hooks/cordon.json: |
    {"version": 1, "hooks": {"preToolUse": [{"matcher": "web_fetch", "type": "command",
      "bash": "${refusal} | tr -d '\"\\\\' | sed 's/.*/{\"permissionDecision\": \"deny\", \"permissionDecisionReason\": \"&\"}/;q'"}]}}
git: sync
probe: [copilot, --version]
