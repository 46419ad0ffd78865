package envd

import (
	"context"
	"errors"
	"io"
	"net/http"
	"path"
	"strings"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	maxUser   = 256
	maxPasswd = 4 << 20
)

// readHome finds the call's user in the sandbox's /etc/passwd.
func (c *call) readHome(ctx context.Context) (string, error) {
	var users []byte
	file, err := c.root.ReadFileRange(ctx, "/etc/passwd", 0, maxPasswd)
	if err == nil {
		defer file.Close()
		users, err = io.ReadAll(file)
	}
	if err != nil && !errors.Is(err, client.ErrPathNotFound) {
		return "", err
	}
	name, _, _ := strings.Cut(c.user, ":")
	id, err := passwd.Resolve(name, string(users), "")
	if err != nil || len(c.user) > maxUser {
		return "", c.noUser()
	}
	c.home = path.Join("/", text([]byte(id.Home)))
	return c.home, nil
}

func (c *call) noUser() error {
	return web.Errorf(http.StatusUnauthorized, "the sandbox has no user %.64q", c.user)
}

// expand returns a path that is absolute, or relative to the user's home. No name is the sandbox's working directory.
func (c *call) expand(name string) string {
	if name == "" {
		name = c.sandbox.Record.Workdir
	}
	if name == "~" || strings.HasPrefix(name, "~/") {
		return "." + name[1:]
	}
	return name
}

// resolve checks the call's user, and returns the absolute path that name means to that user.
func (c *call) resolve(ctx context.Context, name string) (_ string, err error) {
	home := c.home
	if name = c.expand(name); home == "" && (!path.IsAbs(name) || c.user != c.sandbox.Record.User) {
		home, err = c.readHome(ctx)
	}
	if path.IsAbs(name) {
		return path.Clean(name), err
	}
	return path.Join(home, name), err
}
