package gitmsg

import (
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/model/rootplan"
)

const (
	// DirsPath is where a sandbox sees its git directories, each under its number.
	DirsPath = rootplan.RunDir + "/git/dirs"

	// SettingsPath is where a sandbox sees the git settings generated from the host's:
	//
	//	config        the global config
	//	system        includes the system's config and then the global one
	//	uncovered     includes N/config for each repository that keeps the host's git directory
	//	patterns/N    copies of the user's ignore and attributes files
	//	filter        the script that replaces the host's filters
	//	N/            for repository N: its config, its LFS objects, and its filtered files
	SettingsPath = rootplan.RunDir + "/git/settings"

	// MaxDepth bounds the directories above a .git entry, each of which becomes a mount.
	MaxDepth = 32
)

// ObjectsPath returns where a sandbox sees the host's objects of repository n.
func ObjectsPath(n int) string { return rootplan.RunDir + "/git/objects/" + strconv.Itoa(n) }

// SettingsOf returns where a sandbox sees the settings of repository n.
func SettingsOf(n int) string { return SettingsPath + "/" + strconv.Itoa(n) }

// LFSPath returns where a sandbox sees the host's LFS objects of repository n.
func LFSPath(n int) string { return SettingsOf(n) + "/lfs/objects" }

func isClean(name string) bool {
	return name == path.Clean(name) && len(name) < 4096 && !strings.ContainsRune(name, 0)
}

// IsHostPath reports whether a path is clean and absolute.
func IsHostPath(name string) bool { return isClean(name) && path.IsAbs(name) }

// IsLocal reports whether a path is clean and relative, stays in its directory, and is at most MaxDepth deep.
func IsLocal(name string) bool {
	return isClean(name) && filepath.IsLocal(name) && strings.Count(name, "/") <= MaxDepth
}

// IsPlainPath reports whether a path is local, avoids .git, and needs no quoting in a notice or a config.
func IsPlainPath(name string) bool {
	return IsLocal(name) && name != "." && strconv.QuoteToGraphic(name) == `"`+name+`"` && !slices.Contains(strings.Split(strings.ToLower(name), "/"), ".git")
}
