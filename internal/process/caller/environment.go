package caller

import (
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxEnvironment is the most that the kernel lets a program start with, under the usual stack limit.
const maxEnvironment = 2 << 20

// settingVariables lists the environment variables that locate a user's own settings.
func settingVariables() []string {
	return []string{"HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"}
}

// WithEnv returns the peer's identity with Env taken from the environment that its
// process started with, so that no client has to send it. Env stays empty for a peer
// in another pid namespace. It is read with the peer's rights, so a pid that has been
// reused tells the peer nothing that it could not read itself.
func (p Peer) WithEnv() Identity {
	var text []byte
	// An environment that cannot be read counts as empty.
	_ = p.do(func() error {
		file, err := os.Open("/proc/" + strconv.Itoa(int(p.PID)) + "/environ")
		if err != nil {
			return err
		}
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(file, maxEnvironment))
		return err
	})
	id := p.Identity
	id.Env = map[string]string{}
	for variable := range strings.SplitSeq(string(text), "\x00") {
		if name, value, _ := strings.Cut(variable, "="); slices.Contains(settingVariables(), name) && len(value) < unix.PathMax {
			id.Env[strings.Clone(name)] = strings.Clone(value)
		}
	}
	return id
}
