package review

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// keptRef is a ref beneath refs/cordon/.
type keptRef struct {
	Name     string    `json:"name"`
	ObjectID string    `json:"objectId"`
	Time     time.Time `json:"time"`
	Subject  string    `json:"subject"`
	// Merged says that the user's own refs have all that this one keeps.
	Merged bool `json:"merged"`
	// Log says that the ref is gitmsg.RemovedRef, whose reflog has what it keeps.
	Log bool `json:"log,omitempty"`
}

// keptRefs returns the refs beneath refs/cordon/ of the repository in dir. With ids, it
// returns only those whose next component begins with one of them.
func keptRefs(ctx context.Context, dir string, ids []string) (git hostGit, refs []keptRef, err error) {
	if dir, err = specfile.HostPath(dir, "."); err == nil {
		git, err = findGit(ctx, dir)
	}
	if err != nil {
		return git, nil, err
	}
	if _, err := git.output(ctx, "rev-parse", "--git-dir"); err != nil {
		return git, nil, fmt.Errorf("git finds no repository in %s; name one with -C", dir)
	}
	list, err := git.output(ctx, "for-each-ref", "--format=%(refname) %(objectname) %(objecttype) %(creatordate:unix) %(subject)", gitmsg.ExportsPrefix)
	if err != nil {
		return git, nil, err
	}
	unmerged, err := git.output(ctx, "rev-list", "--glob="+gitmsg.ExportsPrefix+"*", "--not", "--branches", "--tags", "--remotes")
	if err != nil {
		return git, nil, err
	}
	tags, err := git.output(ctx, "for-each-ref", "--format=%(objectname)", "refs/tags/")
	unused := slices.Clone(ids)
	for line := range strings.Lines(list) {
		f := append(strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 5), "", "", "", "")
		names := func(id string) bool { return id != "" && strings.HasPrefix(f[0], gitmsg.ExportsPrefix+id) }
		if unused = slices.DeleteFunc(unused, names); len(ids) > 0 && !slices.ContainsFunc(ids, names) {
			continue
		}
		seconds, _ := strconv.ParseInt(f[3], 10, 64) // A tree or a blob has no date.
		merged := f[2] == "commit" && !strings.Contains(unmerged, f[1]) || f[2] != "commit" && strings.Contains(tags, f[1])
		isLog := f[0] == gitmsg.RemovedRef
		refs = append(refs, keptRef{f[0], f[1], time.Unix(seconds, 0).UTC(), f[4], merged && !isLog, isLog})
	}
	if err == nil && len(unused) > 0 {
		err = fmt.Errorf("%s has no ref under %s%s", dir, gitmsg.ExportsPrefix, unused[0])
	}
	return git, refs, err
}

func repositoryFlag(cmd *cobra.Command) *string {
	return cmd.Flags().StringP("repository", "C", ".", "use the repository in `DIR`")
}

func gitListCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ls [ID...] [flags]",
		Short: "List the refs that sandboxes have left under refs/cordon/",
		Long: `Ls lists the refs under refs/cordon/ in the current repository, of all sandboxes or
of those named by id. A ref is merged if your branches, tags or remote branches have
all its commits. It runs your git, and needs no supervisor.`,
		Example: "  supctl git ls\n  supctl git ls -C ~/app 3f9a",
		Args:    cmdline.Operands("[ID...]"),
	}
	dir, asJSON := repositoryFlag(cmd), cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, ids []string) error {
		_, refs, err := keptRefs(cmd.Context(), *dir, ids)
		if err != nil {
			return err
		}
		if *asJSON {
			return output.WriteJSON(sess.Stdout, map[string][]keptRef{"refs": append([]keptRef{}, refs...)})
		}
		var t output.Table
		t.Row("REF", "STATE", "AGE", "SUBJECT")
		for _, ref := range refs {
			state, subject := output.Choose(ref.Merged, "merged", "unmerged"), ref.Subject
			if ref.Log {
				state, subject = "log", "what sandboxes have deleted; see `git reflog "+ref.Name+"`"
			}
			t.Row(ref.Name, state, output.Age(timestamppb.New(ref.Time)), subject)
		}
		return t.Print(sess.Stdout)
	}
	return cmd
}

func gitPruneCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prune [ID...] [flags]",
		Short: "Delete the merged refs under refs/cordon/",
		Long: `Prune deletes the refs that ls shows as merged, of all sandboxes or of those named by
id, and prints each with its commit. With --force it deletes the others too, and git
may then drop their commits for good. The log of what sandboxes have deleted,
refs/cordon/removed, goes only with --force and the id "removed".`,
		Example: "  supctl git prune\n  supctl git prune --force 3f9a",
		Args:    cmdline.Operands("[ID...]"),
	}
	dir, force := repositoryFlag(cmd), cmd.Flags().Bool("force", false, "delete unmerged refs too")
	cmd.RunE = func(cmd *cobra.Command, ids []string) error {
		git, refs, err := keptRefs(cmd.Context(), *dir, ids)
		if err != nil {
			return err
		}
		var left uint64
		for _, ref := range refs {
			if ref.Log && (!*force || !slices.Contains(ids, path.Base(ref.Name))) {
				if *force || len(ids) > 0 {
					sess.Sayf("kept %s, the log of what sandboxes have deleted; to lose that too, run `supctl git prune --force removed`", ref.Name)
				}
				continue
			}
			if !ref.Merged && !*force {
				left++
				continue
			}
			// With the old value, git refuses if a running sandbox has moved the ref since.
			if _, err := git.output(cmd.Context(), "update-ref", "--no-deref", "-d", ref.Name, ref.ObjectID); err != nil {
				return err
			}
			if err := sess.Println(output.Escape(ref.ObjectID + " " + ref.Name)); err != nil {
				return err
			}
		}
		if left > 0 {
			sess.Sayf("kept %s; see `supctl git ls`, or add --force", output.Plural(left, "unmerged ref"))
		}
		return nil
	}
	return cmd
}
