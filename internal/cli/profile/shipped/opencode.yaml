description: opencode, with a key for Anthropic, OpenAI or Google
binary: opencode
companions: [rg]
secrets:
  - name: opencode-anthropic
    env: [ANTHROPIC_API_KEY]
    optional: true
    ca_env: NODE_EXTRA_CA_CERTS
    hosts: ['POST https://api.anthropic.com/v1/messages']
  - name: opencode-openai
    env: [OPENAI_API_KEY]
    optional: true
    ca_env: NODE_EXTRA_CA_CERTS
    hosts: ['GET,POST https://api.openai.com/v1/responses', 'POST https://api.openai.com/v1/chat/completions']
  - name: opencode-google
    env: [GOOGLE_GENERATIVE_AI_API_KEY, GEMINI_API_KEY]
    variable: GOOGLE_GENERATIVE_AI_API_KEY
    optional: true
    ca_env: NODE_EXTRA_CA_CERTS
    hosts:
      - POST https://generativelanguage.googleapis.com/*/models/*:generateContent
      - POST https://generativelanguage.googleapis.com/*/models/*:streamGenerateContent
# The list of models.
hosts: [models.opencode.ai:443]
env:
  OPENCODE_DISABLE_AUTOUPDATE: "true"
  OPENCODE_DISABLE_LSP_DOWNLOAD: "true"
moved:
  ~/.config: $XDG_CONFIG_HOME
  ~/.local/share: $XDG_DATA_HOME
  ~/.local/state: $XDG_STATE_HOME
variables:
  - {file: ~/.local/share/opencode/auth.json, field: anthropic.key, name: ANTHROPIC_API_KEY}
  - {file: ~/.local/share/opencode/auth.json, field: openai.key, name: OPENAI_API_KEY}
  - {file: ~/.local/share/opencode/auth.json, field: google.key, name: GOOGLE_GENERATIVE_AI_API_KEY}
instructions: ~/.config/opencode/AGENTS.md
seed:
  - {path: ~/.config/opencode/opencode.json, omit: [plugin, provider.*.options.apiKey]}
  - {path: ~/.config/opencode/opencode.jsonc, omit: [plugin, provider.*.options.apiKey]}
  - path: ~/.config/opencode/tui.json
  - path: ~/.local/state/opencode/model.json
  - path: ~/.config/opencode/AGENTS.md
  - path: ~/.config/opencode/agents
  - path: ~/.config/opencode/agent
  - path: ~/.config/opencode/commands
  - path: ~/.config/opencode/command
  - path: ~/.config/opencode/themes
  - path: ~/.config/opencode/skills
  - path: ~/.agents/skills
defaults:
  # The sandbox is the boundary, and with `run` nobody is there to be asked.
  ~/.config/opencode/opencode.json: |
    {"$schema": "https://opencode.ai/config.json", "permission": {"external_directory": "allow"}}
  # Without these two, each start asks a package registry for the library of plugins.
  ~/.config/opencode/node_modules/.keep: "\n"
  ~/.config/opencode/package-lock.json: |
    {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
  # Tells the model why a page is refused.
  ~/.config/opencode/plugins/cordon.js: |
    import { spawnSync } from "node:child_process"
    export const Cordon = async () => ({
      "tool.execute.before": async ({ tool }, { args }) => {
        const reason = tool === "webfetch" && spawnSync("sh", ["-c", "${refusal}"], { input: String(args.url), encoding: "utf8" }).stdout
        if (reason) throw new Error(reason)
      },
    })
git: sync
probe: [opencode, --version]
