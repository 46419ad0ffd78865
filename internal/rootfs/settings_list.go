package rootfs

import (
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/redact"
)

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

type settingsFile struct {
	name   string
	format redact.Format
}

// settingsFiles returns the files of those places, in a fixed order. They need not exist.
func settingsFiles() []settingsFile {
	var files []settingsFile
	for format, places := range settingsPlaces() {
		for _, place := range places {
			names := []string{""}
			if strings.HasSuffix(place, "/") {
				names = namesIn(place)
			}
			for _, name := range names {
				files = append(files, settingsFile{place + name, redact.Format(format)})
			}
		}
	}
	return files
}

// namesIn takes a name that ends in a slash, and so opens nothing but a directory.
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
