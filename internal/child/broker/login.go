package broker

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/login"
)

// maxPastTokens bounds the tokens of one login that replies are searched for.
const maxPastTokens = 6

// ErrNoSupervisor is Config.Login's error when no supervisor has answered.
var ErrNoSupervisor = errors.New("no supervisor is running")

// A loginState is what the broker knows of one login. The supervisor keeps the tokens, which
// the host's program or another sandbox may change at any time.
type loginState struct {
	ask func(step gatewaymsg.LoginRequest, wait bool) (login.Tokens, error)
	// refreshing orders this sandbox's requests to the token endpoint.
	refreshing sync.Mutex

	mu     sync.Mutex
	tokens login.Tokens
	// unsaved is the step that will save tokens, until it has worked.
	unsaved *gatewaymsg.LoginRequest
	past    []string
}

// accessToken returns the token to send now, or "" before the workload has logged in.
func (l *loginState) accessToken() (string, error) {
	t, err := l.step(gatewaymsg.LoginRead)
	return t.Access, err
}

// step reads or locks the login, and returns its tokens. A read makes do with the last tokens
// while there is no supervisor, and while newer ones cannot be saved.
func (l *loginState) step(step gatewaymsg.LoginStep) (login.Tokens, error) {
	l.mu.Lock()
	known := l.tokens
	l.mu.Unlock()
	wait := step != gatewaymsg.LoginRead || known.Access == ""
	err := l.save(wait)
	if err != nil && step == gatewaymsg.LoginRead {
		return known, nil
	}
	var t login.Tokens
	if err == nil {
		t, err = l.ask(gatewaymsg.LoginRequest{Step: step}, wait)
	}
	if errors.Is(err, ErrNoSupervisor) && !wait {
		return known, nil
	} else if err == nil {
		l.note(t, nil)
	}
	return t, err
}

// note records the latest tokens. unsaved is nil if they come from the supervisor.
func (l *loginState) note(t login.Tokens, unsaved *gatewaymsg.LoginRequest) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if unsaved != nil || l.unsaved == nil {
		l.tokens, l.unsaved = t, unsaved
	}
	for _, token := range []string{t.Access, t.Refresh, t.ID} {
		if token != "" {
			l.past = append(slices.DeleteFunc(l.past, func(old string) bool { return old == token }), token)
		}
	}
	l.past = l.past[max(0, len(l.past)-maxPastTokens):]
}

// save has the supervisor keep the tokens of the last refresh, unless it has.
func (l *loginState) save(wait bool) error {
	l.mu.Lock()
	unsaved := l.unsaved
	l.mu.Unlock()
	if unsaved == nil {
		return nil
	}
	_, err := l.ask(*unsaved, wait)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil && l.unsaved == unsaved {
		l.unsaved = nil
	}
	return err
}

// keepSaving tries for a minute to have the last refresh saved. After that, each request tries.
func (l *loginState) keepSaving() {
	for tries := 0; tries < 60 && l.save(false) != nil; tries++ {
		time.Sleep(time.Second)
	}
}

// secrets returns the login's recent tokens. A nil loginState has none.
func (l *loginState) secrets() secrets {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return newSecrets(l.past)
}

// SaveLogins has a new supervisor keep the tokens that its predecessor did not.
func (b *Broker) SaveLogins() {
	for _, s := range *b.slots.Load() {
		if s.login != nil {
			_ = s.login.save(false) // the next request tries again
		}
	}
}
