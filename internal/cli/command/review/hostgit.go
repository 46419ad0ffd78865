package review

import (
	"context"
	"os"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// hostGit is the user's git, in one directory.
type hostGit struct {
	env          *userenv.Env
	program, dir string
}

// findGit returns the user's git for dir. It refuses a program that lies in dir or in another of a workload's directories.
func findGit(ctx context.Context, dir string, untrusted ...string) (hostGit, error) {
	env := userenv.New(os.Environ(), append(untrusted, dir)...).With(map[string]string{"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"})
	program, err := env.Find(ctx, "git")
	return hostGit{env, program, dir}, err
}

// output runs git so that it fetches nothing and starts no hook, and returns what it printed.
func (g hostGit) output(ctx context.Context, args ...string) (string, error) {
	inert := []string{"-C", g.dir, "-c", "core.fsmonitor=false", "-c", "core.hooksPath=" + os.DevNull, "-c", "core.quotePath=false"}
	return g.env.Output(ctx, g.program, append(inert, args...)...)
}
