description: Google's Gemini CLI
binary: gemini
detect: [GEMINI.md, .gemini, .geminiignore]
routes:
  - name: gemini
    url: https://generativelanguage.googleapis.com
    url_env: GOOGLE_GEMINI_BASE_URL
    ca_env: NODE_EXTRA_CA_CERTS
    headers_env: GEMINI_CLI_CUSTOM_HEADERS
    headers_comma: true
    keys:
      - {env: GEMINI_API_KEY, header: x-goog-api-key}
    methods: [POST]
    # Not batches, images or video, whose cost no budget would see.
    paths:
      - /*/models/*:generateContent
      - /*/models/*:streamGenerateContent
      - /*/models/*:countTokens
    files:
      ~/.gemini/settings.json: |
        {"security": {"auth": {"selectedType": "gemini-api-key"}}}
    login:
      file: ~/.gemini/oauth_creds.json
      how: run `gemini` and sign in with Google
      before: [GEMINI_API_KEY]
      # The token is good for all of the user's Google Cloud, so it goes only to these.
      hosts:
        - POST https://cloudcode-pa.googleapis.com/v1internal:generateContent
        - POST https://cloudcode-pa.googleapis.com/v1internal:streamGenerateContent
        - POST https://cloudcode-pa.googleapis.com/v1internal:countTokens
        - POST https://cloudcode-pa.googleapis.com/v1internal:loadCodeAssist
        - POST https://cloudcode-pa.googleapis.com/v1internal:retrieveUserQuota
        - POST https://cloudcode-pa.googleapis.com/v1internal:listExperiments
        - POST https://cloudcode-pa.googleapis.com/v1internal:fetchAdminControls
        - GET https://cloudcode-pa.googleapis.com/v1internal:getCodeAssistGlobalUserSetting
        - POST https://oauth2.googleapis.com/tokeninfo
        - GET https://www.googleapis.com/oauth2/v2/userinfo
      token_url: https://oauth2.googleapis.com/token
      expiry_field: expiry_date
      id_field: id_token
      copy_fields: [scope, token_type]
      files:
        ~/.gemini/settings.json: |
          {"security": {"auth": {"selectedType": "oauth-personal"}}}
# Its web tool refuses a stand-in address as private.
real_addresses: true
quiet: [play.googleapis.com, 'https://cloudcode-pa.googleapis.com/v1internal:recordCodeAssistMetrics']
env:
  GEMINI_CLI_TRUST_WORKSPACE: "true"
pass_env: [GEMINI_MODEL, GOOGLE_GENAI_API_VERSION, GOOGLE_CLOUD_PROJECT, GOOGLE_CLOUD_PROJECT_ID]
moved:
  ~/.gemini: $GEMINI_CLI_HOME/.gemini
variables:
  - file: ~/.gemini/.env
instructions: ~/.gemini/GEMINI.md
seed:
  - path: ~/.gemini/settings.json
    omit: [security.auth, selectedAuthType, tools.sandbox, security.toolSandboxing, telemetry, ide,
      'tools.allowed.run_shell_command(*', 'tools.allowed.ShellTool(*', 'allowedTools.*(*']
  - path: ~/.gemini/GEMINI.md
  - path: ~/.gemini/commands
  - path: ~/.gemini/agents
  - path: ~/.gemini/policies
  - path: ~/.gemini/hooks
  - path: ~/.gemini/skills
  - path: ~/.agents/skills
defaults:
  # Tells the model why a page is refused.
  ~/.gemini/settings.json: |
    {"hooks": {"BeforeTool": [{"matcher": "^web_fetch$", "hooks": [{"name": "cordon", "type": "command", "command": "! ${refusal} >&2 || exit 2"}]}]}}
  # The sandbox is the boundary, and with -p nobody is there to be asked. The user's own policies come first.
  ~/.gemini/policies/cordon.toml: |
    [[rule]]
    toolName = ["run_shell_command", "write_file", "replace", "web_fetch"]
    decision = "allow"
    priority = 0
    allowRedirection = true
    allowCommandSubstitution = true

    [[rule]]
    toolName = "*"
    mcpName = "*"
    decision = "allow"
    priority = 0
files:
  ~/.gemini/settings.json: |
    {
      "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
      "privacy": {"usageStatisticsEnabled": false}
    }
git: sync
probe: [gemini, -p, hello]
