package trust

import (
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/spec"
)

func isRepository(dir string) bool {
	return slices.ContainsFunc([]string{".git", ".hg", ".jj", ".sl", ".svn"}, func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return err == nil
	})
}

// repositoryOf returns the top of the first repository that holds the file at a path, or a link on
// the way to it, or "" if there is none. A repository that holds home does not count, since many
// people keep their home directory in git.
func repositoryOf(name string, home func() string) string {
	target, links := userenv.FollowLinks(resolve(workingDir()), name)
	for _, name := range append(links, target) {
		for dir := filepath.Dir(name); dir != "/"; dir = filepath.Dir(dir) {
			if isRepository(dir) && !spec.Within(dir, resolve(home())) {
				return dir
			}
		}
	}
	return ""
}

// accountHome returns the home in the user's account. $HOME will not do: in a CI job it may be the checkout.
func accountHome() string {
	if account, err := user.LookupId(strconv.Itoa(os.Getuid())); err == nil {
		return account.HomeDir
	}
	return ""
}

func workingDir() string {
	dir, _ := os.Getwd() // If this fails, no relative path could have been opened.
	return dir
}

// resolve follows the links in an absolute path, which need not exist.
func resolve(name string) string {
	resolved, _ := userenv.FollowLinks("/", name)
	return resolved
}
