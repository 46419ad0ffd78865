description: Google's Gemini CLI
binary: gemini
detect: [GEMINI.md, .gemini, .geminiignore]
routes:
  - name: gemini
    url: https://generativelanguage.googleapis.com
    url_env: GOOGLE_GEMINI_BASE_URL
    ca_env: NODE_EXTRA_CA_CERTS
    keys:
      - {env: GEMINI_API_KEY, header: x-goog-api-key}
    methods: [POST]
    # Not batches, images or video, whose cost no budget would see.
    paths:
      - /*/models/*:generateContent
      - /*/models/*:streamGenerateContent
      - /*/models/*:countTokens
env:
  GEMINI_CLI_TRUST_WORKSPACE: "true"
pass_env: [GEMINI_MODEL]
files:
  ~/.gemini/settings.json: |
    {
      "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
      "privacy": {"usageStatisticsEnabled": false},
      "security": {"auth": {"selectedType": "gemini-api-key"}}
    }
  # The sandbox is the boundary, and with -p nobody is there to be asked.
  ~/.gemini/policies/cordon.toml: |
    [[rule]]
    toolName = ["run_shell_command", "write_file", "replace"]
    decision = "allow"
    priority = 100
    allowRedirection = true
git: sync
probe: [gemini, -p, hello]
