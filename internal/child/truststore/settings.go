package truststore

import (
	"path"
	"strings"
)

// A tool's settings can name a file of certificates, which then takes the place of the system's.
type settings struct {
	// key is the setting, in lower case.
	key string
	// variables name settings files, and files are the usual ones. Those with a relative path are in the home.
	variables, files []string
}

func pipSettings() settings {
	return settings{"cert", []string{"PIP_CONFIG_FILE"}, []string{"/etc/pip.conf", "/etc/xdg/pip/pip.conf", ".config/pip/pip.conf", ".pip/pip.conf"}}
}

func gitSettings() settings {
	return settings{"sslcainfo", []string{"GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"}, []string{"/etc/gitconfig", ".gitconfig", ".config/git/config"}}
}

func allSettings() []settings {
	return []settings{
		pipSettings(), gitSettings(),
		{"cafile", []string{"NPM_CONFIG_USERCONFIG", "npm_config_userconfig"}, []string{"/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc", ".npmrc"}},
		{"cainfo", nil, []string{"/usr/local/cargo/config.toml", ".cargo/config.toml"}},
		{"cacert", nil, []string{".curlrc"}},
		{"ca_certificate", []string{"WGETRC"}, []string{"/etc/wgetrc", ".wgetrc"}},
	}
}

// bundlesIn returns the files of certificates that tools' settings name.
func (in *installer) bundlesIn(tools ...settings) (bundles []string) {
	for _, tool := range tools {
		for _, name := range tool.variables {
			if in.Env[name] != "" {
				tool.files = append(tool.files, in.Env[name])
			}
		}
		for _, file := range tool.files {
			if !path.IsAbs(file) {
				file = path.Join(in.Root.Account.Home, file)
			}
			text, _ := readFile(file) // Most do not exist.
			bundles = append(bundles, pathsSetIn(string(text), tool.key)...)
		}
	}
	return bundles
}

// pathsSetIn returns the first few absolute paths that lines of the form "key = path" give.
// The key may follow a section's name and a dot, as in TOML.
func pathsSetIn(text, key string) (paths []string) {
	const most = 8
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(line, "=")
		name = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(name)), "http.")
		if value = strings.Trim(value, " \t\r\n\"'"); name == key && path.IsAbs(value) && len(paths) < most {
			paths = append(paths, value)
		}
	}
	return paths
}
