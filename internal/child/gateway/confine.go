package gateway

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/process/harden"
)

// caBundle is where crypto/x509 looks first.
const caBundle = "/etc/ssl/certs/ca-certificates.crt"

// confine must run on the thread that the process began with.
func confine(user harden.Identity, filter []byte) error {
	// A gateway that was started by hand would otherwise take the host's root away.
	if os.Getpid() != 1 {
		return errors.New("not in namespaces of its own")
	}
	if err := harden.AllowOOMKill(); err != nil {
		return fmt.Errorf("allow the OOM killer: %w", err)
	}
	if err := enterEmptyRoot(); err != nil {
		return fmt.Errorf("build the root: %w", err)
	}
	return harden.Drop(user, filter)
}

// enterEmptyRoot leaves the process a read-only root with only the CA
// certificates in it. The resolver's files come as descriptors instead, because
// a mount would not follow their replacement.
func enterEmptyRoot() error {
	// Any directory that is sure to exist will do, and this one is done with.
	const staging = "/proc"
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	unix.Umask(0o022)
	for _, step := range []struct {
		name string
		do   func() error
	}{
		// First, or the rest would propagate to the host.
		{"make mounts private", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }},
		{"mount tmpfs", func() error { return unix.Mount("tmpfs", staging, "tmpfs", flags, "mode=0755,size=4k") }},
		{"mount the CA certificates", func() error { return bindCertificates(staging + caBundle) }},
		{"enter it", func() error { return unix.Chdir(staging) }},
		{"pivot_root", func() error { return unix.PivotRoot(".", ".") }},
		{"detach the host's root", func() error { return unix.Unmount(".", unix.MNT_DETACH) }},
		{"leave the host's root", func() error { return unix.Chdir("/") }},
		{"make it read-only", func() error {
			attr := unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC
			return unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: uint64(attr)})
		}},
	} {
		if err := step.do(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	return nil
}

// bindCertificates mounts the host's bundle, if it has one.
func bindCertificates(target string) error {
	source := cacerts.Bundle()
	if source == "" {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	if err := unix.Mknod(target, unix.S_IFREG|0o644, 0); err != nil {
		return err
	}
	return unix.Mount(source, target, "", unix.MS_BIND, "")
}
