package changes

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/model/redact"
)

// Held files are the writes that the guard kept from the host. A set of them has no overlay and
// no survey: the guard has stored which host file each one replaces. The set's directories are
// only containers, so their modes are not compared.

func (h *helper) isHeld() bool { return h.origins.top != nil }

// openHeld opens the two layers in dir, the directory that the guard was given.
func (h *helper) openHeld(dir *os.File) error {
	for name, layer := range map[string]*tree{held.Upper: &h.upper, held.Origins: &h.origins} {
		fd, err := unix.Openat(int(dir.Fd()), name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		layer.top = os.NewFile(uintptr(fd), name)
	}
	return nil
}

// originOf returns the host's file that a held one replaces. Without a record, the held file is taken to be new.
func (h *helper) originOf(d *difference) (origin held.Origin, hasSecrets bool) {
	var text string
	if h.isHeld() {
		_ = h.origins.in(d.path, func(dir *handle, name string) error {
			n, err := dir.stat(name)
			text = n.target
			return err
		})
	}
	record := held.ParseRecord(text)
	return record.Origin, record.HasSecrets
}

// deleteDirectory reports a directory as deleted, unless the host has files in it that
// the workload has not deleted.
func (s *scanner) deleteDirectory(d *difference, inner place) error {
	index := len(s.found)
	d.new = node{}
	s.add(d)
	if err := s.walk(inner); err != nil {
		return err
	}
	left, err := inner.host.names()
	left = slices.DeleteFunc(left, func(name string) bool {
		return slices.ContainsFunc(s.found[index+1:], func(c *difference) bool { return c.path == join(d.path, name) && !c.new.exists() })
	})
	if len(left) > 0 {
		s.found = slices.Delete(s.found, index, index+1)
	}
	return err
}

// asShown returns the host's text, original, without its secrets, for a patch. edited is the
// workload's version, and restored is edited with the secrets put back. A line that the workload
// kept is shown with its placeholders. Any other line may have a secret, so its value is hidden.
func asShown(original, edited, restored string) string {
	shown := map[string]string{}
	before, after := strings.Split(edited, "\n"), strings.Split(restored, "\n")
	for i := range min(len(before), len(after)) {
		shown[after[i]] = before[i]
	}
	lines := strings.Split(original, "\n")
	for i, line := range lines {
		var isKept bool
		if lines[i], isKept = shown[line]; !isKept && line != "" {
			lines[i] = line[:strings.IndexByte(line, '=')+1] + "[not shown]"
		}
	}
	return strings.Join(lines, "\n")
}

// conflictOfHeld finds a held file's conflict, by the origin that the guard has stored.
func (s *scanner) conflictOfHeld(at place, name string, d *difference) (conflict string, unsure bool) {
	if shared, ok := s.base.agreedAt(d.path); ok && s.hostHas(at, name, d, shared) || d.new.isDir() && (d.old.isDir() || !d.old.exists()) {
		return "", false
	}
	origin, hasSecrets := s.originOf(d)
	now := held.Nothing
	var stat unix.Statx_t
	if d.old.exists() && unix.Statx(at.host.fd, name, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS, &stat) == nil {
		now = held.OriginOf(&stat)
	}
	switch {
	case hasSecrets && !d.new.isFile():
		// The deletion may be half of a rename, and the file under the new name has only placeholders.
		return "it has a secret that the sandbox did not see, and that would be lost", false
	case now == origin, s.base.other != nil && now == held.Nothing:
		return "", false
	case origin == held.Nothing:
		return hostCreated, false
	case now == held.Nothing:
		return hostDeleted, false
	case s.base.other != nil:
		return "may not be the file that the sandbox started from", true
	}
	return hostChanged, false
}

// withSecrets returns the content of a held file with the host's secrets back where
// the workload was shown placeholders. It returns nil if there are none to put back.
func (h *helper) withSecrets(d *difference) []byte {
	if !h.isHeld() || h.host.isGone() || !d.new.isFile() || !d.old.isFile() || max(d.new.Size, d.old.Size) > changesmsg.MaxPatch {
		return nil
	}
	var edited, original strings.Builder
	ours, theirs := d.new, d.old
	if h.upper.readPath(d.path, &ours, &edited) != nil || d.new.Sum != "" && ours.state != d.new.state || h.host.readPath(d.path, &theirs, &original) != nil {
		return nil
	}
	if restored := redact.Restore(edited.String(), original.String()); restored != edited.String() {
		return []byte(restored)
	}
	return nil
}

// matchesButForSecrets reports whether applying d would change nothing.
func (h *helper) matchesButForSecrets(d *difference) bool {
	restored, theirs := h.withSecrets(d), d.old
	var original bytes.Buffer
	return restored != nil && d.new.Mode == d.old.Mode && h.host.readPath(d.path, &theirs, &original) == nil && bytes.Equal(restored, original.Bytes())
}

// removeStubs deletes the empty files that the guard made on the host as mount points, and the
// directories made since the launch that held nothing else.
func (h *helper) removeStubs() error {
	upper, upperErr := h.upper.openTop()
	defer upper.close()
	writable := h.host
	writable.extraPerm = mayWrite
	host, hostErr := writable.openTop()
	defer host.close()
	if err := errors.Join(upperErr, hostErr); err != nil || host == nil {
		return err
	}
	_, err := h.removeStubsIn(writable, upper, host)
	return err
}

func (h *helper) removeStubsIn(writable tree, upper, host *handle) (removed bool, err error) {
	entries, err := upper.entries()
	if err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	for _, entry := range entries {
		var stat unix.Statx_t
		name := entry.Name()
		if unix.Statx(host.fd, name, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat) != nil {
			continue
		}
		if held.IsStub(&stat) {
			removed = held.RemoveStub(host.fd, name) || removed
			continue
		}
		if !entry.IsDir() {
			continue
		}
		// Errors are ignored: only a path that is a directory on both sides can hold a stub.
		innerUpper, _ := h.upper.open(upper, name, unix.S_IFDIR)
		innerHost, _ := writable.open(host, name, unix.S_IFDIR)
		emptied := false
		if innerUpper != nil && innerHost != nil {
			emptied, err = h.removeStubsIn(writable, innerUpper, innerHost)
		}
		innerUpper.close()
		innerHost.close()
		if err != nil {
			return removed, err
		}
		if emptied && nanoseconds(stat.Btime) >= h.base.since {
			removed = unix.Unlinkat(host.fd, name, unix.AT_REMOVEDIR) == nil || removed
		}
	}
	return removed, nil
}
