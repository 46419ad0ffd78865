package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Group is one control group, named by its directory in each hierarchy. A
// controller is on v2 when its directory is Unified, and on v1 otherwise.
type Group struct {
	Unified           string
	Memory, Pids, CPU string
}

// Child names the group called name beneath g, which need not exist.
func (g Group) Child(name string) Group {
	return Group{
		Unified: filepath.Join(g.Unified, name),
		Memory:  filepath.Join(g.Memory, name),
		Pids:    filepath.Join(g.Pids, name),
		CPU:     filepath.Join(g.CPU, name),
	}
}

// V1 returns g's directories in v1 hierarchies, each once.
func (g Group) V1() []string {
	var dirs []string
	for _, dir := range []string{g.Memory, g.Pids, g.CPU} {
		if dir != g.Unified && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// Dirs returns all of g's directories, the v2 one first.
func (g Group) Dirs() []string {
	return append([]string{g.Unified}, g.V1()...)
}

func (g Group) memoryOnV2() bool { return g.Memory == g.Unified }
func (g Group) cpuOnV2() bool    { return g.CPU == g.Unified }

// V2Controllers lists the controllers that g has in the v2 tree.
func (g Group) V2Controllers() []string {
	var names []string
	if g.memoryOnV2() {
		names = append(names, "memory")
	}
	if g.Pids == g.Unified {
		names = append(names, "pids")
	}
	if g.cpuOnV2() {
		names = append(names, "cpu")
	}
	return names
}

// create makes g in every hierarchy or in none. It never removes a directory
// that was there before.
func (g Group) create() error {
	dirs := g.Dirs()
	for i, dir := range dirs {
		if err := mkdir(dir, 0o755); err != nil {
			for _, made := range dirs[:i] {
				err = errors.Join(err, rmdir(made))
			}
			return err
		}
	}
	return nil
}

// enable gives the children of g the named v2 controllers.
func (g Group) enable(controllers ...string) error {
	if len(controllers) == 0 {
		return nil
	}
	return write(g.Unified+"/cgroup.subtree_control", "+"+strings.Join(controllers, " +"))
}

// Destroy kills every process in g and beneath it, and removes the groups. It
// can be repeated, after a success or a failure.
func (g Group) Destroy(ctx context.Context) error {
	for pauses := rechecks(); ; {
		if err := kill(ctx, g.Unified); err != nil {
			return err
		}
		err := g.remove()
		if !errors.Is(err, unix.EBUSY) {
			return err
		}
		// Either a process was born here after the kill, or a thread that
		// joined a v1 group to fork has yet to leave. v1 has no event for that.
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", err, ctx.Err())
		case <-time.After(pauses.Duration()):
		}
	}
}

// remove removes g and the groups beneath it, which must hold no process.
func (g Group) remove() error {
	for _, dir := range g.Dirs() {
		if err := removeTree(dir); err != nil {
			return err
		}
	}
	return nil
}

func removeTree(dir string) error {
	// Most groups have no children, and listing one costs more than this try.
	if err := rmdir(dir); !errors.Is(err, unix.EBUSY) {
		return err
	}
	names, err := children(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := removeTree(dir + "/" + name); err != nil {
			return err
		}
	}
	return rmdir(dir)
}

// children names the groups directly beneath dir. A removed group has none.
func children(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !gone(err) {
		return nil, err
	}
	var names []string
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

// checkName fails unless name is one path element with no dot. Such a name cannot collide with a
// controller's file or [SupervisorGroup].
func checkName(what, name string) error {
	const alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"
	if name == "" || len(name) > 128 || strings.Trim(name, alphabet) != "" {
		return fmt.Errorf("%s %q must be 1 to 128 letters, digits, hyphens or underscores", what, name)
	}
	return nil
}
