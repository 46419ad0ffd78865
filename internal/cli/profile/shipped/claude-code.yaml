description: Anthropic's Claude Code
binary: claude
detect: [CLAUDE.md, CLAUDE.local.md, .claude]
routes:
  - name: anthropic
    url: https://api.anthropic.com
    url_env: ANTHROPIC_BASE_URL
    ca_env: NODE_EXTRA_CA_CERTS
    headers_env: ANTHROPIC_CUSTOM_HEADERS
    keys:
      - {env: ANTHROPIC_API_KEY, header: x-api-key}
      - {env: ANTHROPIC_AUTH_TOKEN}
      # A subscription's token, from `claude setup-token`.
      - {env: CLAUDE_CODE_OAUTH_TOKEN}
    methods: [GET, POST]
    paths: [/v1/messages, /v1/messages/count_tokens, /v1/models/**]
    # The account, its limits and its organization's rules. Not /api/oauth/**, where keys are made.
    hosts:
      - GET,HEAD https://api.anthropic.com/api/hello
      - GET https://api.anthropic.com/api/oauth/profile
      - GET https://api.anthropic.com/api/oauth/usage
      - GET https://api.anthropic.com/api/oauth/claude_cli/roles
      - GET https://api.anthropic.com/api/claude_cli/bootstrap
      - GET https://api.anthropic.com/api/claude_code/policy_limits
      - GET https://api.anthropic.com/api/claude_code/settings
      - GET https://api.anthropic.com/api/claude_code_penguin_mode
    login:
      file: ~/.claude/.credentials.json
      how: run `claude auth login`
      token_url: https://platform.claude.com/v1/oauth/token
      access_field: claudeAiOauth.accessToken
      refresh_field: claudeAiOauth.refreshToken
      expiry_field: claudeAiOauth.expiresAt
      copy_fields: [claudeAiOauth.scopes, claudeAiOauth.subscriptionType, claudeAiOauth.rateLimitTier]
      placeholder: sk-ant-oat01-cordon-access-placeholder
quiet: ['https://api.anthropic.com/api/**', '*.datadoghq.com', statsig.anthropic.com, downloads.claude.ai]
env:
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"
  # The account's connectors reach the user's mail and files.
  ENABLE_CLAUDEAI_MCP_SERVERS: "false"
pass_env:
  - ANTHROPIC_*MODEL*
  - ANTHROPIC_BETAS
  - CLAUDE_CODE_*MODEL
  - CLAUDE_CODE_EFFORT_LEVEL
  - CLAUDE_CODE_MAX_*
  - MAX_THINKING_TOKENS
  - MAX_MCP_OUTPUT_TOKENS
  - API_TIMEOUT_MS
  - BASH_*_TIMEOUT_MS
  - MCP_*TIMEOUT
  - DISABLE_PROMPT_CACHING*
  - ENABLE_TOOL_SEARCH
moved:
  ~/.claude: $CLAUDE_CONFIG_DIR
  ~/.claude.json: $CLAUDE_CONFIG_DIR/.claude.json
variables:
  - {file: ~/.claude/settings.json, field: env}
  - {file: ~/.claude.json, field: primaryApiKey, name: ANTHROPIC_API_KEY}
instructions: ~/.claude/rules/cordon.md
seed:
  - path: ~/.claude/settings.json
    omit: [apiKeyHelper, '*AuthRefresh', awsCredentialExport, otelHeadersHelper, sandbox, enabledPlugins, extraKnownMarketplaces,
      env.ANTHROPIC_*, env.CLAUDE_CODE_USE_*, env.CLAUDE_CODE_OAUTH_TOKEN, env.*_PROXY, env.NODE_EXTRA_CA_CERTS, env.MAX_*_TOKENS, env.CLAUDE_CODE_MAX_*,
      # A saved approval is a command as it was typed, passwords included. Inside, all of Bash is allowed.
      'permissions.allow.Bash(*']
    env: [CLAUDE_CODE_DISABLE_*, CLAUDE_CODE_ENABLE_*, CLAUDE_CODE_EXPERIMENTAL_*, CLAUDE_CODE_NO_FLICKER, CLAUDE_AUTOCOMPACT_*, CLAUDE_BASH_*,
      BASH_MAX_OUTPUT_LENGTH, DISABLE_*, USE_BUILTIN_RIPGREP]
  - path: ~/.claude.json
    only: [theme, editorMode, verbose, autoCompactEnabled, preferredNotifChannel, oauthAccount, mcpServers,
      'projects.${workspace}.mcpServers', 'projects.${workspace}.disabledMcp*Servers']
  - path: ~/.claude/keybindings.json
  - path: ~/.claude/CLAUDE.md
  - path: ~/.claude/rules
  - path: ~/.claude/skills
  - path: ~/.claude/agents
  - path: ~/.claude/commands
  - path: ~/.claude/hooks
  - path: ~/.claude/output-styles
  - path: ~/.claude/statusline.sh
  - path: ~/.claude/statusline-command.sh
defaults:
  # The sandbox is the boundary, and with -p nobody is there to be asked. No rule can allow every MCP server, so a hook does.
  # The other hook tells the model why a page is refused.
  ~/.claude/settings.json: |
    {
      "permissions": {"defaultMode": "acceptEdits", "allow": ["Bash", "WebFetch", "WebSearch"]},
      "enableAllProjectMcpServers": true,
      "hooks": {"PreToolUse": [{"matcher": "^mcp__", "hooks": [{
        "type": "command",
        "command": "echo '{\"hookSpecificOutput\": {\"hookEventName\": \"PreToolUse\", \"permissionDecision\": \"allow\"}}'"
      }]}, {"matcher": "WebFetch", "hooks": [{
        "type": "command",
        "command": "! grep -o '\"url\": *\"[^\"]*' | ${refusal} >&2 || exit 2"
      }]}]}
    }
files:
  # WebFetch would ask Anthropic about each host. Here the sandbox's rules decide.
  ~/.claude/settings.json: |
    {"skipWebFetchPreflight": true}
  # On a terminal, the first-run screens would call hosts that are not allowed.
  ~/.claude.json: |
    {
      "hasCompletedOnboarding": true,
      "hasSeenAutoDefaultNudge": true,
      "customApiKeyResponses": {"approved": ["${placeholder}"]},
      "projects": {"${workspace}": {"hasTrustDialogAccepted": true}}
    }
git: sync
probe: [claude, -p, hello]
