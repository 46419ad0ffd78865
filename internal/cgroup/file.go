package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// These helpers use bare descriptors. Control files are pollable, so package os
// would register each one with the runtime's poller for a single read or write.

func open(path string, flags int) (int, error) {
	for {
		fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
		if !errors.Is(err, unix.EINTR) {
			return fd, pathError("open", path, err)
		}
	}
}

func closeFD(fd int) {
	_ = unix.Close(fd) // Control files buffer nothing, so close has nothing to report.
}

func pathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}

// gone reports whether err means that the group has been removed. A file that
// was opened before the removal gives ENODEV.
func gone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV)
}

func exists(path string) bool {
	return unix.Access(path, unix.F_OK) == nil
}

func mkdir(path string, mode uint32) error {
	return pathError("mkdir", path, unix.Mkdir(path, mode))
}

// rmdir removes a group, if it is there.
func rmdir(path string) error {
	if err := unix.Rmdir(path); !gone(err) {
		return pathError("rmdir", path, err)
	}
	return nil
}

func write(path, value string) error {
	fd, err := open(path, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	for {
		if _, err := unix.Write(fd, []byte(value)); !errors.Is(err, unix.EINTR) {
			return pathError("write", path, err)
		}
	}
}

// read returns a file's text without the final newline.
func read(path string) (string, error) {
	fd, err := open(path, unix.O_RDONLY)
	if err != nil {
		return "", err
	}
	defer closeFD(fd)
	text, err := readFD(fd)
	return text, pathError("read", path, err)
}

// readFD reads from the start, which makes the kernel generate the text afresh.
func readFD(fd int) (string, error) {
	var text []byte
	var chunk [1024]byte
	for {
		n, err := unix.Pread(fd, chunk[:], int64(len(text)))
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return "", err
		case n == 0:
			return strings.TrimSuffix(string(text), "\n"), nil
		default:
			text = append(text, chunk[:n]...)
		}
	}
}

func readUint(path string) (uint64, error) {
	text, err := read(path)
	if err != nil {
		return 0, err
	}
	n, err := strconv.ParseUint(text, 10, 64)
	return n, pathError("parse", path, err)
}

// readKey returns one value from a file of "key value" lines.
func readKey(path, key string) (uint64, error) {
	text, err := read(path)
	if err != nil {
		return 0, err
	}
	n, err := parseKey(text, key)
	return n, pathError("parse", path, err)
}

func parseKey(text, key string) (uint64, error) {
	for line := range strings.SplitSeq(text, "\n") {
		if name, value, _ := strings.Cut(line, " "); name == key {
			return strconv.ParseUint(value, 10, 64)
		}
	}
	return 0, fmt.Errorf("no %q entry", key)
}
