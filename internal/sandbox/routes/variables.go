package routes

import (
	"errors"
	"maps"
	"sync"

	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/process/keeper"
)

// trustVariables are those that lead clients to the sandbox's certificate authority.
type trustVariables struct {
	Env map[string]string `json:"env"`
}

var trustRecord = keeper.Record[trustVariables]{Name: "_trust", Version: 1}

// Variables holds what a sandbox's secrets add to the environment of each command. The zero
// value has nothing, and is safe for concurrent use.
type Variables struct {
	mu  sync.Mutex
	env map[string]string
}

// Get returns the variables, which are not to be changed.
func (v *Variables) Get() map[string]string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.env
}

// SetTrust replaces the variables that lead to the certificate authority.
func (v *Variables) SetTrust(s Set, env map[string]string) error {
	return errors.Join(trustRecord.Save(s.Bucket, trustVariables{env}), v.Load(s))
}

// Load brings the variables up to date with what is saved of s.
func (v *Variables) Load(s Set) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	routes, err := s.Load()
	trust, _, trustErr := trustRecord.Load(s.Bucket)
	if err != nil || trustErr != nil && !errors.Is(trustErr, keeper.ErrNotFound) {
		return errors.Join(err, trustErr)
	}
	v.env = map[string]string{}
	maps.Copy(v.env, trust.Env)
	var names []string
	var remotes []*gitremote.Remote
	for _, r := range routes {
		if r.Git != nil {
			names, remotes = append(names, r.Name), append(remotes, r.Git)
		}
		if v.env[r.Variable] = r.Placeholder; r.Login != nil {
			v.env[r.Login.RefreshVariable] = r.Login.RefreshPlaceholder
		}
	}
	if command := gitremote.SSHCommand(names, remotes); command != "" {
		v.env["GIT_SSH_COMMAND"], v.env["GIT_SSH_VARIANT"] = command, "ssh"
	}
	delete(v.env, "")
	return nil
}
