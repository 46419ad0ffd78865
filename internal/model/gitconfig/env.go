package gitconfig

import (
	"path"
	"slices"
	"strings"
)

// SystemFile is git's config for all users, unless a variable names another.
const SystemFile = "/etc/gitconfig"

// IsTrue reports whether git reads a value as true.
func IsTrue(value string) bool {
	return !slices.Contains([]string{"", "false", "no", "off", "0"}, strings.ToLower(value))
}

// Env holds the environment variables by which git finds its config files.
type Env map[string]string

// InHome returns the path of a file in the home directory, or "" if HOME is not absolute.
func (e Env) InHome(name string) string {
	if !path.IsAbs(e["HOME"]) {
		return ""
	}
	return strings.TrimRight(e["HOME"], "/") + "/" + name
}

// XDGFile returns the path of a file in git's XDG config directory, or "" if there is none.
func (e Env) XDGFile(name string) string {
	if dir := e["XDG_CONFIG_HOME"]; path.IsAbs(dir) {
		return path.Join(dir, "git", name)
	}
	return e.InHome(".config/git/" + name)
}

// ConfigFiles returns the files that git reads before a repository's config, in git's order.
func (e Env) ConfigFiles() []string {
	files := []string{SystemFile, e.XDGFile("config"), e.InHome(".gitconfig")}
	if name, ok := e["GIT_CONFIG_SYSTEM"]; ok {
		files[0] = name
	}
	if IsTrue(e["GIT_CONFIG_NOSYSTEM"]) {
		files[0] = ""
	}
	if name, ok := e["GIT_CONFIG_GLOBAL"]; ok {
		files = []string{files[0], name}
	}
	return slices.DeleteFunc(files, func(name string) bool { return !path.IsAbs(name) })
}

// UserFiles returns the paths of the user's own config, ignore and attributes files, which need not exist.
func (e Env) UserFiles() []string {
	files := append(e.ConfigFiles(), e.XDGFile("ignore"), e.XDGFile("attributes"))
	return slices.DeleteFunc(files, func(name string) bool { return name == "" || name == SystemFile })
}
