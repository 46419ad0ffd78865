package review

import (
	"bufio"
	"fmt"
	"io"
	"strconv"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
)

// changeTable lists changes. The path comes last, so that a file's name cannot imitate
// another column.
func changeTable(changes []*cordonv1.Change, folds []*fold) *output.Table {
	t := &output.Table{}
	t.Row("CHANGE", "FLAGS", "PATH")
	for _, c := range changes {
		path := quoteIfOdd(changePath(c))
		if c.GetSandbox().GetType() == cordonv1.ChangeSide_TYPE_DIRECTORY || c.GetSandbox() == nil && c.GetHost().GetType() == cordonv1.ChangeSide_TYPE_DIRECTORY {
			path += "/"
		}
		if notes := changeNotes(c); len(notes) > 0 {
			path += "  (" + strings.Join(notes, "; ") + ")"
		}
		t.Row(output.EnumName(c.GetKind()), strings.Join(c.GetFlags(), ","), path)
	}
	for _, f := range folds {
		t.Row("ignored", strings.Join(f.flags, ","), f.String())
	}
	return t
}

// writeGitChanges lists what an apply would do in git, if anything, after a diff's files.
func writeGitChanges(to io.Writer, diff *cordonv1.DiffChangesResponse) error {
	if len(diff.GetGitChanges()) == 0 {
		return nil
	}
	if len(diff.GetChanges()) > 0 {
		if _, err := fmt.Fprintln(to); err != nil {
			return err
		}
	}
	var t output.Table
	t.Row("GIT", "CHANGE", "NAME")
	for _, c := range diff.GetGitChanges() {
		var notes []string
		unit := output.Choose(c.GetKind() == "stash", "", " commit")
		count := func(verb string, n uint32) {
			if n > 0 {
				notes = append(notes, fmt.Sprint(verb, n, unit, output.Choose(n > 1 && unit != "", "s", "")))
			}
		}
		count("gains ", c.GetGained())
		count("loses ", c.GetLost())
		if c.GetDetail() != "" {
			notes = append(notes, c.GetDetail())
		}
		if dir := c.GetRepository(); dir != "" && dir != diff.GetChangeSet().GetWorkspace() {
			notes = append(notes, "in "+quoteIfOdd(dir))
		}
		name := quoteIfOdd(c.GetName())
		if len(notes) > 0 {
			name = strings.TrimSpace(name + "  (" + strings.Join(notes, "; ") + ")")
		}
		t.Row(c.GetKind(), c.GetChange(), name)
	}
	return t.Print(to)
}

func changePath(c *cordonv1.Change) string {
	if raw := c.GetRawPath(); len(raw) > 0 {
		return string(raw)
	}
	return c.GetPath()
}

// quoteIfOdd quotes a name that could be read as two names, or as a name and a note.
func quoteIfOdd(name string) string {
	if output.Escape(name) != name || strings.ContainsAny(name, ` "\`) {
		return strconv.Quote(name)
	}
	return name
}

// changeNotes lists what a change's kind and patch do not show: modes, link targets,
// conflicts and reasons to skip it.
func changeNotes(c *cordonv1.Change) []string {
	var notes []string
	host, sandbox := c.GetHost(), c.GetSandbox()
	switch {
	case c.GetKind() == cordonv1.ChangeKind_CHANGE_KIND_TYPE_CHANGED:
		notes = append(notes, output.EnumName(host.GetType())+" to "+output.EnumName(sandbox.GetType()))
	case host != nil && sandbox != nil && host.GetMode() != sandbox.GetMode():
		notes = append(notes, fmt.Sprintf("mode %03o to %03o", host.GetMode(), sandbox.GetMode()))
	case host == nil && sandbox.GetMode()&0o002 != 0 && sandbox.GetLinkTarget() == "":
		notes = append(notes, fmt.Sprintf("mode %03o", sandbox.GetMode()))
	}
	if target := sandbox.GetLinkTarget(); target != "" {
		notes = append(notes, "link to "+quoteIfOdd(target))
	}
	if c.GetConflict() != "" {
		notes = append(notes, "CONFLICT: "+c.GetConflict())
	}
	if c.GetSkipReason() != "" {
		notes = append(notes, "SKIPPED: "+c.GetSkipReason())
	}
	return notes
}

// writePatches writes each change as a unified diff. It escapes all control characters but
// tabs, even into a pipe, since a pager may pass them to a terminal.
func writePatches(to io.Writer, changes []*cordonv1.Change, folds []*fold) error {
	w := bufio.NewWriter(to)
	for _, c := range changes {
		notes := changeNotes(c)
		if len(c.GetFlags()) > 0 {
			notes = append(notes, "flags: "+strings.Join(c.GetFlags(), ","))
		}
		if why := c.GetNoPatchReason(); why != "" {
			notes = append(notes, fmt.Sprintf("not shown: %s, %d to %d bytes", why, c.GetHost().GetSizeBytes(), c.GetSandbox().GetSizeBytes()))
		}
		heading := output.EnumName(c.GetKind()) + " " + quoteIfOdd(changePath(c))
		if len(notes) > 0 {
			heading += "  (" + strings.Join(notes, "; ") + ")"
		}
		fmt.Fprintln(w, output.Escape(heading))
		if c.GetPatch() == "" {
			continue
		}
		name := func(side *cordonv1.ChangeSide, prefix string) string {
			return output.Choose(side.GetType() == cordonv1.ChangeSide_TYPE_FILE, quoteIfOdd(prefix+changePath(c)), "/dev/null")
		}
		fmt.Fprintf(w, "--- %s\n+++ %s\n", name(c.GetHost(), "a/"), name(c.GetSandbox(), "b/"))
		for line := range strings.Lines(c.GetPatch()) {
			cells := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
			for i, cell := range cells {
				cells[i] = output.Escape(cell)
			}
			fmt.Fprintln(w, strings.Join(cells, "\t"))
		}
	}
	for _, f := range folds {
		fmt.Fprintln(w, output.Escape("ignored "+f.String()))
	}
	return w.Flush()
}

// summary counts the changes, and those that are flagged, in conflict or cannot be
// applied.
func summary(changes []*cordonv1.Change) string {
	var flagged, conflicts, skipped int
	for _, c := range changes {
		flagged += min(len(c.GetFlags()), 1)
		conflicts += min(len(c.GetConflict()), 1)
		skipped += min(len(c.GetSkipReason()), 1)
	}
	text := output.Plural(uint64(len(changes)), "change")
	for _, part := range []struct {
		count int
		what  string
	}{{flagged, "that the host might execute or obey"}, {conflicts, "in conflict"}, {skipped, "that cannot be applied"}} {
		if part.count > 0 {
			text += fmt.Sprintf(", %d %s", part.count, part.what)
		}
	}
	return text
}
