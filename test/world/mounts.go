package world

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"golang.org/x/sys/unix"
)

// What /etc/hosts and /etc/resolv.conf hold when a world begins.
const (
	DefaultHosts      = "127.0.0.1 localhost\n::1 localhost\n"
	DefaultResolvConf = "nameserver " + Resolver + "\n"
)

// mountAll gives the new mount namespace its own /proc and name service.
func mountAll(dir string) error {
	// This must come first, or the mounts below would propagate to the real machine.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	if err := replaceInEtc(dir, "hosts", DefaultHosts); err != nil {
		return err
	}
	if err := replaceInEtc(dir, "resolv.conf", DefaultResolvConf); err != nil {
		return err
	}
	return bypassNameDaemons(dir)
}

// bypassNameDaemons keeps glibc from asking nscd, systemd-resolved or Avahi.
// Their Unix sockets cross network namespaces, and they would look the world's
// names up on the real network.
func bypassNameDaemons(dir string) error {
	err := unix.Mount("tmpfs", "/var/run/nscd", "tmpfs", unix.MS_RDONLY, "")
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("hide nscd: %w", err)
	}
	config, err := os.ReadFile("/etc/nsswitch.conf")
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	hostsLine := regexp.MustCompile(`(?m)^[ \t]*hosts:.*$`)
	return replaceInEtc(dir, "nsswitch.conf", hostsLine.ReplaceAllString(string(config), "hosts: files dns"))
}

func replaceInEtc(dir, name, content string) error {
	source := filepath.Join(dir, name)
	if err := writePublic(source, []byte(content)); err != nil {
		return err
	}
	return bindOver(source, filepath.Join("/etc", name))
}

// bindOver mounts the file source on target. If target is a symlink it covers
// the link itself, where mount(2) would follow it and fail if it dangled.
func bindOver(source, target string) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err == nil {
		err = errors.Join(
			unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH),
			unix.Close(tree),
		)
	}
	if err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

// writePublic writes a file that every user can read, whatever the umask.
func writePublic(path string, content []byte) error {
	if err := os.WriteFile(path, content, 0o644); err != nil {
		return err
	}
	return os.Chmod(path, 0o644)
}
