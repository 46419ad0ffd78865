package model

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"
)

// Vendors is the login and account servers of Anthropic, OpenAI, Google and GitHub, in front of a
// model server. It serves each of Hosts, and has one user. Each refresh token works once.
type Vendors struct {
	model *Server

	mu        sync.Mutex
	login     Login
	refreshes int
}

// Login is the user's tokens. Each has TokenMark in it.
type Login struct{ Access, Refresh, ID string }

// TokenMark is a part of each token that Vendors issues.
const TokenMark = "Rea1T0ken"

// GitHubToken is the user's token for Copilot, which never expires.
const GitHubToken = "gho_" + TokenMark + "0123456789abcdefghijklmnopq"

// Hosts returns the names that Vendors serves.
func Hosts() []string {
	return []string{
		"api.anthropic.com", "platform.claude.com", "api.openai.com", "chatgpt.com", "auth.openai.com",
		"generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", "oauth2.googleapis.com", "www.googleapis.com",
		"models.opencode.ai", "api.github.com", "api.githubcopilot.com", "api.individual.githubcopilot.com",
	}
}

// NewVendors returns the servers, and makes model take the login's access token beside its key.
func NewVendors(model *Server) *Vendors {
	v := &Vendors{model: model, login: newLogin()}
	model.accepts = func(token string) bool { return token == v.Login().Access || token == GitHubToken }
	return v
}

func newLogin() Login {
	jwt := func() string {
		claims := object{
			"email": "alice@a.test", "exp": time.Now().Add(time.Hour).Unix(),
			"https://api.openai.com/auth": object{"chatgpt_plan_type": "plus", "chatgpt_account_id": "account-1", "chatgpt_user_id": "user-1"},
		}
		part := func(o object) string { return base64.RawURLEncoding.EncodeToString([]byte(encode(o))) }
		return part(object{"alg": "RS256", "typ": "JWT"}) + "." + part(claims) + "." + TokenMark + rand.Text()
	}
	return Login{Access: jwt(), Refresh: TokenMark + rand.Text(), ID: jwt()}
}

// Login returns the tokens that work now.
func (v *Vendors) Login() Login {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.login
}

// Expire makes the access token useless, as a night does.
func (v *Vendors) Expire() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.login.Access = newLogin().Access
}

// Refreshes counts the refreshes that have worked.
func (v *Vendors) Refreshes() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.refreshes
}

func (v *Vendors) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x, endpoint := &exchange{w: w}, r.Host+r.URL.Path
	_, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	switch reply := accountReplies()[endpoint]; {
	case endpoint == "platform.claude.com/v1/oauth/token", endpoint == "auth.openai.com/oauth/token", endpoint == "oauth2.googleapis.com/token":
		v.refresh(x, r)
	case reply == nil:
		v.model.ServeHTTP(w, r)
	case v.model.takes(token):
		x.whole(http.StatusOK, reply)
	default:
		x.fail(http.StatusUnauthorized, "authentication_error", "wrong token")
	}
}

// refresh takes a request as JSON or as a form.
func (v *Vendors) refresh(x *exchange, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	var request struct {
		Token string `json:"refresh_token"`
	}
	if json.Unmarshal(body, &request) != nil {
		form, _ := url.ParseQuery(string(body))
		request.Token = form.Get("refresh_token")
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if request.Token != v.login.Refresh {
		x.whole(http.StatusBadRequest, object{"error": "invalid_grant"})
		return
	}
	old := v.login
	v.login, v.refreshes = newLogin(), v.refreshes+1
	reply := object{"access_token": v.login.Access, "refresh_token": v.login.Refresh, "id_token": v.login.ID, "token_type": "Bearer", "expires_in": 3600}
	switch r.Host {
	case "oauth2.googleapis.com":
		// Google's refresh tokens last.
		v.login.Refresh = old.Refresh
		delete(reply, "refresh_token")
	case "platform.claude.com":
		reply["scope"] = "user:inference user:profile"
		delete(reply, "id_token")
	}
	x.whole(http.StatusOK, reply)
}

// accountReplies returns what the agents are told about the user, by host and path.
func accountReplies() map[string]object {
	const assist, copilot = "cloudcode-pa.googleapis.com/v1internal:", "api.individual.githubcopilot.com"
	return map[string]object{
		"api.anthropic.com/api/oauth/profile": {
			"account":      object{"uuid": "account-1", "email": "alice@a.test", "display_name": "Alice"},
			"organization": object{"uuid": "organization-1", "organization_type": "claude_max"},
		},
		"chatgpt.com/backend-api/wham/accounts/check": {
			"accounts": []object{{"id": "account-1", "plan_type": "plus", "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}},
		},
		"chatgpt.com/backend-api/codex/models":             {"models": []object{}},
		"oauth2.googleapis.com/tokeninfo":                  {"expires_in": 3600, "scope": "https://www.googleapis.com/auth/cloud-platform"},
		"www.googleapis.com/oauth2/v2/userinfo":            {"email": "alice@a.test"},
		assist + "loadCodeAssist":                          {"currentTier": object{"id": "standard-tier", "name": "Standard"}, "cloudaicompanionProject": "project-1"},
		assist + "listExperiments":                         {},
		assist + "retrieveUserQuota":                       {"buckets": []object{}},
		assist + "fetchAdminControls":                      {},
		"api.github.com/user":                              {"login": "alice", "id": 1},
		"api.github.com/copilot_internal/managed_settings": {},
		"api.github.com/copilot_internal/user": {
			"login": "alice", "copilot_plan": "individual", "access_type_sku": "plus_monthly_subscriber", "chat_enabled": true, "cli_enabled": true, "is_mcp_enabled": true,
			"endpoints": object{"api": "https://" + copilot, "telemetry": "https://telemetry.individual.githubcopilot.com"},
		},
		copilot + "/models": {"object": "list", "data": []object{{
			"id": "claude-sonnet-5.5", "name": "Claude Sonnet 5.5", "object": "model", "vendor": "Anthropic", "version": "claude-sonnet-5.5",
			"model_picker_enabled": true, "is_chat_default": true, "policy": object{"state": "enabled"},
			"supported_endpoints": []string{"/chat/completions"},
			"capabilities": object{
				"type": "chat", "family": "claude-sonnet-5.5", "supports": object{"tool_calls": true, "streaming": true},
				"limits": object{"max_context_window_tokens": 200000, "max_prompt_tokens": 168000, "max_output_tokens": 32000},
			},
		}}},
	}
}
