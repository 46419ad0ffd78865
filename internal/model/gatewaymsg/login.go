package gatewaymsg

import (
	"time"

	"github.com/cordon/cordon/internal/model/login"
)

// RefreshTimeout is how long a gateway waits for a token endpoint.
const RefreshTimeout = 30 * time.Second

// A LoginStep is what an OpLogin does. Each gets the login's present tokens in its reply.
type LoginStep string

// The steps.
const (
	// LoginRead does nothing more.
	LoginRead LoginStep = "read"
	// LoginLock waits until no other sandbox is refreshing the login, and keeps them from it
	// until LoginUnlock.
	LoginLock LoginStep = "lock"
	// LoginUnlock ends a refresh. If the request has Tokens, they replace those that had the
	// refresh token Replaces.
	LoginUnlock LoginStep = "unlock"
	// LoginOwn keeps Tokens of a login that the workload made. From then on the host's file is
	// neither read nor written.
	LoginOwn LoginStep = "own"
)

// A LoginRequest goes with OpLogin.
type LoginRequest struct {
	// Secret is the login's name.
	Secret   string       `json:"Secret"`
	Step     LoginStep    `json:"Step"`
	Tokens   login.Tokens `json:"Tokens,omitzero"`
	Replaces string       `json:"Replaces,omitempty"`
}
