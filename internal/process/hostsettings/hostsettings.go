// Package hostsettings lists the host's machine-wide settings files that may hold a credential.
// Both of its users run as root: a child that builds a root filesystem redacts these files, and the
// supervisor discards a spare root when one of them changes.
package hostsettings

import (
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/redact"
)

// MaxBytes is the most that is read of one settings file.
const MaxBytes = 1 << 20

// maxDirectoryFiles bounds what is read of one directory of settings.
const maxDirectoryFiles = 1024

// settingsPlaces lists, by format, where tools keep settings for the whole machine that
// may hold a credential. A name that ends in a slash stands for the files in that directory.
func settingsPlaces() [][]string {
	return [][]string{
		redact.Git: {"/etc/gitconfig", "/etc/gitconfig.d/", "/usr/etc/gitconfig", "/usr/local/etc/gitconfig"},
		redact.Lines: {
			"/etc/environment", "/etc/environment.d/", "/etc/security/pam_env.conf", "/etc/sysconfig/proxy",
			"/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc", "/etc/yarnrc", "/usr/local/etc/yarnrc",
			"/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/usr/pip.conf", "/usr/local/pip.conf", "/etc/uv/uv.toml", "/etc/xdg/uv/uv.toml",
			"/etc/conda/.condarc", "/etc/conda/condarc", "/etc/conda/condarc.d/", "/opt/conda/.condarc",
			"/etc/apt/apt.conf", "/etc/apt/apt.conf.d/", "/etc/apt/sources.list", "/etc/apt/sources.list.d/",
			"/etc/yum.conf", "/etc/dnf/dnf.conf", "/etc/yum.repos.d/", "/etc/zypp/repos.d/", "/etc/apk/repositories",
			"/etc/pacman.conf", "/etc/pacman.d/mirrorlist", "/etc/nix/nix.conf",
			"/etc/wgetrc", "/usr/local/etc/wgetrc", "/etc/curlrc", "/etc/gemrc", "/usr/local/etc/gemrc", "/usr/local/go/go.env",
			"/etc/R/Renviron.site", "/etc/mercurial/hgrc", "/etc/subversion/servers",
			"/etc/docker/daemon.json", "/etc/systemd/system/docker.service.d/", "/etc/systemd/system/containerd.service.d/",
		},
		redact.Shell: {
			"/etc/profile", "/etc/profile.d/", "/etc/bash.bashrc", "/etc/bashrc", "/etc/zshenv", "/etc/zsh/zshenv", "/etc/zsh/zprofile",
			"/etc/mavenrc", "/etc/default/docker",
		},
		redact.XML: {"/etc/maven/settings.xml", "/usr/share/maven/conf/settings.xml", "/opt/maven/conf/settings.xml", "/etc/opt/NuGet/Config/"},
		redact.Logins: {
			"/etc/netrc", "/etc/nix/netrc", "/etc/git-credentials", "/etc/apt/auth.conf", "/etc/apt/auth.conf.d/", "/etc/zypp/credentials.d/",
		},
	}
}

// File is a settings file, and the syntax that it is written in.
type File struct {
	Name   string
	Format redact.Format
}

// Files returns the settings files, their backups, and the files that git's configs include, in a
// fixed order. They need not exist.
func Files() []File {
	var files []File
	listed := map[string][]string{}
	for format, places := range settingsPlaces() {
		var names []string
		for _, place := range places {
			dir, base := path.Split(place)
			if _, ok := listed[dir]; !ok {
				listed[dir] = namesIn(dir)
			}
			if base != "" {
				names = append(names, place)
			}
			for _, name := range listed[dir] {
				if base == "" || isBackup(name, base) {
					names = append(names, dir+name)
				}
			}
		}
		if redact.Format(format) == redact.Git {
			names = withIncludes(names)
		}
		for _, name := range names {
			files = append(files, File{name, redact.Format(format)})
		}
	}
	return files
}

// Dirs returns the directories that Files reads, some of them more than once.
func Dirs() (dirs []string) {
	for _, place := range slices.Concat(settingsPlaces()...) {
		dir, _ := path.Split(place)
		dirs = append(dirs, dir)
	}
	return dirs
}

// isBackup reports whether name looks like a backup copy of base, such as npmrc~, npmrc.dpkg-old or
// npmrc-2024.
func isBackup(name, base string) bool {
	suffix, ok := strings.CutPrefix(name, base)
	return ok && suffix != "" && strings.Contains(".~-_", suffix[:1])
}

// withIncludes appends the files that git's configs include, at any depth and under any condition.
func withIncludes(configs []string) []string {
	limit := len(configs) + maxDirectoryFiles
	for i := 0; i < len(configs); i++ {
		for _, setting := range gitSettingsIn(configs[i]) {
			name := setting.Value
			if !obeyed.IsInclude(setting.Key) || name == "" || name[0] == '~' {
				continue // A home is not among the host's settings.
			}
			if !path.IsAbs(name) {
				name = path.Join(path.Dir(configs[i]), name)
			}
			if len(configs) < limit && !slices.Contains(configs, name) {
				configs = append(configs, name)
			}
		}
	}
	return configs
}

// gitSettingsIn parses a git config, and returns nothing if it cannot.
func gitSettingsIn(name string) []gitconfig.Setting {
	// Skipping empty files also skips those of /proc, which have size 0 and where a read may have
	// side effects.
	if info, err := os.Stat(name); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return nil
	}
	file, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, MaxBytes))
	settings, _ := gitconfig.Parse(string(text)) // Git follows nothing in a file that it cannot parse.
	return settings
}

// namesIn lists a directory. dir ends in a slash, so that no other kind of file is opened.
func namesIn(dir string) []string {
	file, err := os.Open(dir)
	if err != nil {
		return nil
	}
	defer file.Close()
	names, _ := file.Readdirnames(maxDirectoryFiles)
	slices.Sort(names)
	return names
}
