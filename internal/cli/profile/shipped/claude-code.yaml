description: Anthropic's Claude Code
binary: claude
detect: [CLAUDE.md, CLAUDE.local.md, .claude]
routes:
  - name: anthropic
    url: https://api.anthropic.com
    url_env: ANTHROPIC_BASE_URL
    ca_env: NODE_EXTRA_CA_CERTS
    keys:
      - {env: ANTHROPIC_API_KEY, header: x-api-key}
      - {env: ANTHROPIC_AUTH_TOKEN}
      # A subscription's token, from `claude setup-token`.
      - {env: CLAUDE_CODE_OAUTH_TOKEN}
    methods: [GET, POST]
    paths: [/v1/messages, /v1/messages/count_tokens, /v1/models/**]
env:
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
pass_env: [ANTHROPIC_MODEL]
files:
  # The sandbox is the boundary, and with -p nobody is there to be asked.
  ~/.claude/settings.json: |
    {"permissions": {"defaultMode": "acceptEdits", "allow": ["Bash"]}}
  # On a terminal, the first-run screens would call hosts that are not allowed.
  ~/.claude.json: |
    {
      "hasCompletedOnboarding": true,
      "customApiKeyResponses": {"approved": ["${placeholder}"]},
      "projects": {"${workspace}": {"hasTrustDialogAccepted": true}}
    }
git: sync
probe: [claude, -p, hello]
