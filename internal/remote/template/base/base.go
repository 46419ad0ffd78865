// Package base makes the template "base" out of the host's own programs, so that cordon-api
// needs no registry. It runs as cordon-api's user.
//
// The image is small: two accounts, their homes, and copies of the public parts of /etc. The
// host's program directories are mounted in it read-only. They are no part of a snapshot, so
// whoever launches from a snapshot of such a sandbox adds HostPrograms again.
package base

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/process/hostsettings"
)

// The account that commands run as by default.
const (
	User = "user"
	Home = "/home/user"
	UID  = 1000
)

const shell = "/bin/sh"

// hostLocal is where the host's /usr/local appears. /usr/local itself is the sandbox's to write in.
const hostLocal = "/usr/host"

// Prepare writes the image in dir, has the supervisor store it, and returns the part of a spec
// that launches it: Image and Mounts. The environment is in the image. Call it once, and
// clone the result for each launch.
//
// The supervisor must see dir at the same path. private names the files that no sandbox may
// read, such as the keys file; it is an error if a mount would show one.
func Prepare(ctx context.Context, c *client.Client, dir string, private ...string) (*cordonv1.Spec, error) {
	mounts, err := HostPrograms(private...)
	if err != nil {
		return nil, err
	}
	spec := &cordonv1.Spec{Mounts: mounts}
	archive, err := writeArchive(dir, rootFiles(hostMounts()))
	if err != nil {
		return nil, fmt.Errorf("writing the image of the template base: %w", err)
	}
	spec.Image = &cordonv1.Image{Source: archive, Root: true}
	if _, err := c.PullImage(ctx, &cordonv1.PullImageRequest{Image: spec.Image}, nil); err != nil {
		return nil, fmt.Errorf("storing the image of the template base: %w", err)
	}
	return spec, nil
}

// HostPrograms returns the mounts of the host's programs.
func HostPrograms(private ...string) (mounts []*cordonv1.Mount, _ error) {
	mounts = hostMounts()
	if !exists(shell) {
		return nil, errors.New("there is no /bin/sh here, and so no programs to make the template base of")
	}
	for _, name := range private {
		if source, _ := mountedAt(mounts, name); source != "" {
			return nil, fmt.Errorf("the template base shows %s to every sandbox, and %s lies in it: move that, or name an image as base", source, name)
		}
	}
	// A settings file may hold a credential, so it is covered with a public file that is sure to be there at
	// each later start. Spec.Hide would cost the file calls their right to give files away.
	for _, file := range hostsettings.Files() {
		if _, inside := mountedAt(mounts, file.Name); inside != "" {
			mounts = append(mounts, &cordonv1.Mount{Source: shell, Target: inside})
		}
	}
	return mounts, nil
}

// programDirs lists the host's directories that the sandbox gets, as mounts or, where the host
// has a link, as the same link.
func programDirs() []string {
	return []string{
		"/bin", "/sbin", "/lib", "/lib64",
		"/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/include", "/usr/share",
		"/usr/local/bin", "/usr/local/lib",
	}
}

func hostMounts() (mounts []*cordonv1.Mount) {
	for _, dir := range programDirs() {
		if info, err := os.Lstat(dir); err == nil && info.IsDir() {
			mounts = append(mounts, &cordonv1.Mount{Source: dir, Target: strings.Replace(dir, "/usr/local", hostLocal, 1)})
		}
	}
	return mounts
}

// mountedAt returns the source of the mount that shows the host's file name, and the file's path
// inside. Both are empty if there is no such mount, or no such file.
func mountedAt(mounts []*cordonv1.Mount, name string) (source, inside string) {
	name, err := filepath.Abs(name)
	if err == nil {
		name, err = filepath.EvalSymlinks(name)
	}
	if err != nil {
		return "", ""
	}
	for _, m := range mounts {
		if rest, ok := strings.CutPrefix(name+"/", m.Source+"/"); ok {
			return m.Source, filepath.Join(m.Target, rest)
		}
	}
	return "", ""
}
