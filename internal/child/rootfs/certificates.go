package rootfs

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/rootplan"
)

const (
	// maxCertificateBytes bounds the copies. A distribution's come to about 2 MiB.
	maxCertificateBytes = 32 << 20
	maxLinks            = 40
)

// copyCertificates keeps the host's CA certificates readable by their usual paths when those
// are links to a place that the sandbox does not show, such as /var/lib. Each such place
// becomes a link to a copy, since mounting the place would also show any keys in it.
// Call it before mounting the overlay on /etc.
//
// A place that cannot be copied is left out, and `supctl doctor` names it.
func copyCertificates(plan rootplan.Plan) error {
	missing := map[string]string{}
	for _, place := range cacerts.Places() {
		if _, err := os.Stat(place); err == nil {
			if name, found := unshownTarget(plan, place); found && belongsToRoot(path.Dir(name)) {
				missing[place] = name
			}
		}
	}
	if len(missing) == 0 {
		return nil
	}
	// Use an os.Root, or absolute links in the stage would lead to the host.
	root, err := os.OpenRoot(stage)
	if err != nil {
		return err
	}
	defer root.Close()
	const store, flags = stage + rootplan.CertificatesDir, unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if err := errors.Join(os.Mkdir(store, 0o755), unix.Mount("cordon", store, "tmpfs", flags, fmt.Sprint("mode=755,size=", maxCertificateBytes))); err != nil {
		return fmt.Errorf("make room for the CA certificates: %w", err)
	}
	for _, place := range cacerts.Places() {
		// The link fails beneath a directory that is already a link to its copy, where it is not needed.
		if name, ok := missing[place]; ok && copyPlace(place, store+name) == nil && root.MkdirAll("."+path.Dir(name), 0o755) == nil {
			_ = root.Symlink(rootplan.CertificatesDir+name, name[1:])
		}
	}
	return unix.Mount("", store, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|flags, "")
}

// unshownTarget follows the links in name as the workload would. If they lead to a path that the
// sandbox does not show, it returns that path.
func unshownTarget(plan rootplan.Plan, name string) (hidden string, found bool) {
	at, rest := "/", strings.Split(name, "/")
	for links := 0; len(rest) > 0 && links < maxLinks; {
		next := path.Join(at, rest[0])
		if rest = rest[1:]; !isShown(plan, next) {
			return path.Join(next, path.Join(rest...)), true
		}
		target, err := os.Readlink(next)
		if err != nil {
			at = next
			continue
		}
		if links++; path.IsAbs(target) {
			at = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return "", false
}

// isShown reports whether the sandbox shows the host's entry at name, given that it shows the parent.
func isShown(plan rootplan.Plan, name string) bool {
	switch {
	case strings.HasPrefix(name, "/etc/"):
		// The overlay does not show what is mounted beneath /etc.
		var info unix.Statx_t
		return unix.Statx(unix.AT_FDCWD, name, unix.AT_SYMLINK_NOFOLLOW, 0, &info) != nil || info.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0
	case name == "/" || name == "/etc":
		return true
	case plan.Full:
		return !slices.Contains(ownPaths(), name)
	}
	return slices.ContainsFunc(append(rootplan.SystemDirs(), rootplan.OptDir), func(dir string) bool { return rootplan.IsAtOrBeneath(name, dir) || rootplan.IsAtOrBeneath(dir, name) })
}

// belongsToRoot reports whether root owns dir and every directory above it, so that none is a
// user's home.
func belongsToRoot(dir string) bool {
	var stat unix.Stat_t
	return dir == "/" || unix.Stat(dir, &stat) == nil && stat.Uid == 0 && belongsToRoot(path.Dir(dir))
}

// copyPlace copies the certificates of a file, or of the files in a directory.
func copyPlace(place, to string) error {
	if _, err := os.Lstat(to); err == nil {
		return nil // another place leads there too
	}
	if err := os.MkdirAll(path.Dir(to), 0o755); err != nil {
		return err
	}
	if !slices.Contains(cacerts.Directories(), place) {
		return copyCertificateFile(place, to)
	}
	restore := actAs(nobodyAccount())
	entries, err := os.ReadDir(place)
	restore()
	if err == nil {
		err = os.Mkdir(to, 0o755)
	}
	if err != nil {
		return err
	}
	for _, entry := range entries {
		from, copied := place+"/"+entry.Name(), to+"/"+entry.Name()
		// OpenSSL finds a certificate by a link that is named for its hash.
		if target, err := os.Readlink(from); err == nil && !strings.Contains(target, "/") && !strings.HasPrefix(target, ".") {
			_ = os.Symlink(target, copied)
		} else {
			_ = copyCertificateFile(from, copied)
		}
	}
	return nil
}

// nobodyAccount is an account that owns nothing. Certificates are read with its rights, since a
// spare is built before its user is known.
func nobodyAccount() rootplan.Account {
	return rootplan.Account{UID: nobody, Groups: []rootplan.Group{{GID: nobody}}}
}

var errNoCertificates = errors.New("it is not a public file of certificates")

func copyCertificateFile(from, to string) error {
	restore := actAs(nobodyAccount())
	text, err := readPublicFile(from)
	restore()
	if !slices.Contains(cacerts.Keystores(), from) {
		text = cacerts.Only(text)
	}
	if err != nil || len(text) == 0 {
		return errors.Join(errNoCertificates, err)
	}
	return os.WriteFile(to, text, 0o644)
}

func readPublicFile(name string) ([]byte, error) {
	if info, err := os.Stat(name); err != nil || !cacerts.IsPublicFile(info) {
		return nil, err
	}
	file, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxCertificateBytes))
}
