package base

import (
	"archive/tar"
	"embed"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/cacerts"
)

// ownFiles has the image's files that do not come from the host.
//
//go:embed root
var ownFiles embed.FS

// sudoGID is the group whose members may become root.
const sudoGID = 27

// file is one entry of the image.
type file struct {
	tar.Header
	content []byte
}

// tree holds the image's files by absolute path.
type tree map[string]*file

// put adds an entry of root's, and the directories above it.
func (t tree) put(name string, kind byte, mode int64, content []byte) *file {
	if dir := path.Dir(name); dir != "/" && t[dir] == nil {
		t.put(dir, tar.TypeDir, 0o755, nil)
	}
	t[name] = &file{tar.Header{Name: name[1:], Typeflag: kind, Mode: mode, Size: int64(len(content))}, content}
	return t[name]
}

func (t tree) link(name, target string) { t.put(name, tar.TypeSymlink, 0o777, nil).Linkname = target }

// publicSettings lists what programs need of the host's /etc. None of it is a place for a
// credential, or says anything about the host but which programs it has.
func publicSettings() []string {
	return []string{
		"/etc/alternatives", "/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d",
		"/etc/os-release", "/etc/debian_version", "/etc/protocols", "/etc/services", "/etc/mime.types", "/etc/magic",
		"/etc/inputrc", "/etc/terminfo", "/etc/fonts", "/etc/locale.alias", "/etc/matplotlibrc",
		"/etc/ssl/openssl.cnf", "/etc/pki/tls/openssl.cnf", "/etc/crypto-policies/back-ends",
		"/etc/java-*/security/java.security", "/etc/java-*/security/*.policy", "/etc/java-*/security/policy", "/etc/java-*/jvm*.cfg",
		"/etc/java-*/logging.properties", "/etc/ssl/certs/java/cacerts",
	}
}

func rootFiles(mounts []*cordonv1.Mount) tree {
	t := tree{}
	for _, m := range mounts {
		t.put(m.Target, tar.TypeDir, 0o755, nil)
	}
	for _, dir := range programDirs() {
		if target, err := os.Readlink(dir); err == nil && !strings.HasPrefix(dir, "/usr/local/") {
			t.link(dir, target)
		}
	}
	for _, dir := range []string{"/mnt", "/opt", "/srv", "/var/cache", "/var/lib", "/var/log", "/etc/profile.d"} {
		t.put(dir, tar.TypeDir, 0o755, nil)
	}
	t.put("/root", tar.TypeDir, 0o700, nil)
	for _, dir := range []string{Home, "/workspace", "/usr/local", "/usr/local/bin", "/usr/local/etc", "/usr/local/include", "/usr/local/lib", "/usr/local/share"} {
		entry := t.put(dir, tar.TypeDir, 0o755, nil)
		entry.Uid, entry.Gid = UID, UID
	}
	t.addHostSettings()
	t.addOwnFiles()
	t.addSudo()
	// The host's ld.so.cache has these at their own paths.
	libraries, _ := filepath.Glob("/usr/local/lib/*.so*")
	for _, name := range libraries {
		t.link(name, path.Join(hostLocal, "lib", path.Base(name)))
	}
	if !exists("/usr/bin/python") && !exists("/usr/local/bin/python") && exists("/usr/bin/python3") {
		t.link("/usr/local/bin/python", "/usr/bin/python3")
	}
	return t
}

func (t tree) addHostSettings() {
	for _, pattern := range publicSettings() {
		tops, _ := filepath.Glob(pattern)
		for _, top := range tops {
			// What cannot be read is left out, as on a host that lacks it.
			_ = filepath.WalkDir(top, func(name string, _ fs.DirEntry, _ error) error {
				if target, err := os.Readlink(name); err == nil {
					t.link(name, target)
				} else {
					t.copyPublic(name, name)
				}
				return nil
			})
		}
	}
	// The bundles are copied, not mounted, so that the supervisor can add a sandbox's CA to them.
	first := ""
	for _, name := range cacerts.Bundles() {
		switch {
		case first == "" && t.copyPublic(name, name) != nil:
			first = name
		case first != "" && exists(name):
			t.link(name, first)
		}
	}
	// OpenSSL's default file is a link to this on some systems, and its default directory is not copied.
	if first != "" && t["/etc/ssl/cert.pem"] == nil {
		t.link("/etc/ssl/cert.pem", first)
	}
}

// copyPublic copies a regular file that every user of the host may read. Otherwise it returns nil.
func (t tree) copyPublic(source, name string) *file {
	info, err := os.Stat(source)
	if err != nil || !info.Mode().IsRegular() || info.Mode()&0o004 == 0 {
		return nil
	}
	content, err := os.ReadFile(source)
	if err != nil {
		return nil
	}
	return t.put(name, tar.TypeReg, 0o644, content)
}

func (t tree) addOwnFiles() {
	entries, _ := ownFiles.ReadDir("root/etc") // It is embedded.
	for _, entry := range entries {
		content, _ := ownFiles.ReadFile("root/etc/" + entry.Name())
		t.put("/etc/"+entry.Name(), tar.TypeReg, 0o644, content)
	}
	// The host's would fail with a riddle about a lock file.
	refusal, _ := ownFiles.ReadFile("root/apt")
	t.put("/usr/local/sbin/apt-get", tar.TypeReg, 0o755, refusal)
	t.link("/usr/local/sbin/apt", "apt-get")
}

// addSudo adds a script that takes sudo's usual options. The host's sudo cannot serve: in a mount
// it has no setuid bit, and a copy refuses plugins that the sandbox's root does not own.
func (t tree) addSudo() {
	helper := t.copyPublic("/usr/bin/setpriv", "/usr/local/libexec/sudo-setpriv")
	if helper == nil {
		return
	}
	helper.Mode, helper.Gid = 0o4750, sudoGID
	script, _ := ownFiles.ReadFile("root/sudo")
	t.put("/usr/local/bin/sudo", tar.TypeReg, 0o755, script)
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}
