package envd

import (
	"context"
	"errors"
	"io"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	maxUser   = 256
	maxPasswd = 4 << 20
	maxHome   = 4095
	// homeLife is how long a user's home is remembered, which spares each command a file call.
	homeLife = time.Minute
	maxHomes = 8192
)

// homes remembers where users' homes are. The zero value is ready.
type homes struct {
	mu    sync.Mutex
	known map[[2]string]knownHome
}

type knownHome struct {
	path string
	read time.Time
}

// home returns the home of the call's user, perhaps as it was a short while ago.
func (c *call) home(ctx context.Context) (string, error) {
	c.homes.mu.Lock()
	known := c.homes.known[[2]string{c.sandbox.ID, c.user}]
	c.homes.mu.Unlock()
	if time.Since(known.read) < homeLife {
		return known.path, nil
	}
	return c.readHome(ctx)
}

// readHome finds the call's user in the sandbox's /etc/passwd.
func (c *call) readHome(ctx context.Context) (string, error) {
	var text []byte
	file, err := c.root.ReadFileRange(ctx, "/etc/passwd", 0, maxPasswd)
	if err == nil {
		defer file.Close()
		text, err = io.ReadAll(file)
	}
	if err != nil && !errors.Is(err, client.ErrPathNotFound) {
		return "", err
	}
	name, _, _ := strings.Cut(c.user, ":")
	id, err := passwd.Resolve(name, string(text), "")
	isKnown := err == nil && len(c.user) <= maxUser && len(id.Home) <= maxHome && utf8.ValidString(c.user+id.Home)

	c.homes.mu.Lock()
	defer c.homes.mu.Unlock()
	key := [2]string{c.sandbox.ID, c.user}
	if delete(c.homes.known, key); !isKnown {
		return "", web.Errorf(http.StatusUnauthorized, "the sandbox has no user %.64q", c.user)
	}
	if c.homes.known == nil || len(c.homes.known) >= maxHomes {
		c.homes.known = map[[2]string]knownHome{}
	}
	home := strings.Clone(path.Join("/", id.Home))
	c.homes.known[key] = knownHome{home, time.Now()}
	return home, nil
}

// resolve checks the call's user, and returns the absolute path that name means to that user. No
// name is the sandbox's working directory.
func (c *call) resolve(ctx context.Context, name string) (string, error) {
	if name == "" {
		name = c.sandbox.Record.Workdir
	}
	if name == "~" || strings.HasPrefix(name, "~/") {
		name = "." + name[1:]
	}
	var home string
	var err error
	if !path.IsAbs(name) || c.user != c.sandbox.Record.User {
		home, err = c.home(ctx)
	}
	if path.IsAbs(name) {
		return path.Clean(name), err
	}
	return path.Join(home, name), err
}
