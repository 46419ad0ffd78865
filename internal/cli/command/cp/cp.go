// Package cp is `supctl cp`, which copies files between the host and a sandbox. It runs
// with the user's rights, and trusts neither the sandbox's listings nor links on the
// host's side.
package cp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/session"
)

// Command returns `supctl cp`.
func Command(sess *session.Session) *cobra.Command {
	var follow, quiet bool
	cmd := &cobra.Command{
		Use:   "cp [-L] [-q] SRC DST",
		Short: "Copy files and directories into or out of a sandbox",
		Long: `Cp copies a file, a link or a whole directory. One side is ID:PATH, where a
relative PATH starts at the workspace. Write a local name with a colon as ./NAME.

If DST is a directory, SRC is copied into it; otherwise the copy is named DST.
SRC/. copies only what a directory holds. Files are replaced whole or not at all,
and directories are merged. Modes, links and holes are kept; owners and times are not.
A local side of - is the bytes of one file, on stdin or stdout.`,
		Example: `  supctl cp report.pdf dev:/tmp/
  supctl cp dev:out/. ./results
  supctl cp dev:build.log - | tail`,
		Args: cmdline.Operands("SRC", "DST"),
		RunE: func(cmd *cobra.Command, args []string) error {
			fromRef, from := splitCopyOperand(args[0])
			toRef, to := splitCopyOperand(args[1])
			if (fromRef == "") == (toRef == "") {
				return cmdline.Usagef("exactly one of SRC and DST must be ID:PATH; write a local name with a colon as ./NAME")
			}
			inSandbox := from
			if toRef != "" {
				inSandbox = to
			}
			if err := cmdline.RefuseTilde(inSandbox); err != nil {
				return err
			}
			// By id from here on, since a name could pass to another sandbox.
			record, err := sess.Client.Sandbox(fromRef + toRef).Get(cmd.Context())
			if err != nil {
				return err
			}
			box := sess.Client.Sandbox(record.GetId())
			switch {
			case args[0] == "-":
				return copyFromStdin(cmd.Context(), sess, box, to)
			case args[1] == "-":
				return copyToStdout(cmd.Context(), sess, box, from)
			}
			c := &copier{Session: sess, follow: follow, progress: newProgress(sess, quiet)}
			return untilSignal(cmd.Context(), func(ctx context.Context) error {
				if toRef != "" {
					return c.copyIn(ctx, from, box, to)
				}
				return c.copyOut(ctx, remoteTree{box: box, spec: record.GetSpec()}, from, to)
			})
		},
	}
	cmd.Flags().BoolVarP(&follow, "follow-link", "L", false, "if SRC is a symbolic link, copy what it leads to")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "show no progress on a terminal")
	return cmd
}

// splitCopyOperand splits ID:PATH into the sandbox and the path. For a local path, ref is
// empty.
func splitCopyOperand(operand string) (ref, name string) {
	ref, name, found := strings.Cut(operand, ":")
	switch {
	case !found || ref == "" || ref[0] == '.' || strings.Contains(ref, "/"):
		return "", operand
	case name == "":
		return ref, "."
	}
	return ref, name
}

// untilSignal runs do, and cancels its context on a signal, so that it can remove its
// temporary files. A second signal ends supctl at once.
func untilSignal(ctx context.Context, do func(context.Context) error) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		defer signal.Stop(signals)
		select {
		case got := <-signals:
			cancel(cmdline.ExitStatus(cmdline.ExitSignalBase + got.(syscall.Signal)))
		case <-ctx.Done():
		}
	}()
	err := do(ctx)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func copyFromStdin(ctx context.Context, sess *session.Session, box *client.Sandbox, to string) error {
	if namesDirectory(to) {
		return cmdline.Usagef("%s is a directory; name the file that stdin is to become", to)
	}
	_, err := box.WriteFile(ctx, to, sess.Stdin)
	return err
}

func copyToStdout(ctx context.Context, sess *session.Session, box *client.Sandbox, from string) error {
	file, err := box.ReadFile(ctx, from)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(sess.Stdout, file)
	return err
}

// namesContents reports whether a source has no name of its own to give its copy.
func namesContents(name string) bool {
	base := path.Base(name)
	return base == "." || base == ".." || base == "/"
}

// namesDirectory reports whether a path, by its spelling, can only be a directory.
func namesDirectory(name string) bool { return strings.HasSuffix(name, "/") || namesContents(name) }

// chooseTarget applies cp's rules. existing is what is at dst, or nil. It returns
// the name that the copy takes inside dst, or "" if the copy is dst itself.
func chooseTarget(src string, top entry, dst string, existing *entry) (string, error) {
	switch isDir := top.mode.IsDir(); {
	case !isDir && namesDirectory(src):
		return "", fmt.Errorf("%s is not a directory", src)
	case top.mode&fs.ModeIrregular != 0:
		return "", fmt.Errorf("%s is a FIFO, a socket or a device, which cannot be copied", src)
	case existing == nil && !isDir && namesDirectory(dst):
		return "", fmt.Errorf("there is no directory %s; to make the file's parents, give its whole name", dst)
	case existing == nil:
		return "", nil
	case existing.mode.IsDir() && namesContents(src):
		return "", nil
	case existing.mode.IsDir():
		return path.Base(src), nil
	case isDir || namesDirectory(dst):
		return "", fmt.Errorf("%s exists and is not a directory", dst)
	}
	return "", nil
}

func (c *copier) copyIn(ctx context.Context, src string, box *client.Sandbox, dst string) error {
	from, top, err := openLocalSource(src, c.follow)
	if err != nil {
		return err
	}
	defer from.close()
	var existing *entry
	if info, err := box.Stat(ctx, dst); err == nil {
		existing = new(remoteEntry(".", info))
	} else if !errors.Is(err, client.ErrPathNotFound) {
		return err
	}
	name, err := chooseTarget(src, top, dst, existing)
	if err != nil {
		return err
	}
	return c.copy(ctx, from, remoteTree{box: box, top: path.Join(dst, name)}, top)
}

func (c *copier) copyOut(ctx context.Context, from remoteTree, src, dst string) error {
	stat := from.box.Lstat
	if c.follow || namesDirectory(src) {
		stat = from.box.Stat
	}
	info, err := stat(ctx, src)
	if err != nil {
		return err
	}
	if from.top = string(info.GetPath()); info.GetType() != cordonv1.FileType_FILE_TYPE_SYMLINK {
		if from.real, err = from.resolve(ctx, from.top); err != nil {
			return err
		}
	}
	if from.hides(from.real) {
		return fmt.Errorf("%s is hidden from the sandbox, which has only an empty stand-in", src)
	}
	top := remoteEntry(".", info)
	to, err := openLocalTarget(src, top, dst)
	if err != nil {
		return err
	}
	defer to.close()
	return c.copy(ctx, from, to, top)
}
