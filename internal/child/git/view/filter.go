package view

import (
	_ "embed"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// maxSavedBytes bounds the copies of filtered files, of all repositories together.
// Each copy counts as at least minSavedBytes, which bounds their number.
const (
	maxSavedBytes = gitmsg.SettingsBytes / 4
	minSavedBytes = 8 << 10
)

//go:embed filter.sh
var filterProgram string

// The modes of filter.sh, the script that replaces each of the host's filters. The script describes them.
const (
	filterCopy = "copy"
	filterRun  = "run"
	filterNone = "none"
	filterLFS  = "lfs"
)

// filterModes are the modes of filter.sh for the two directions of one filter.
type filterModes struct{ clean, smudge string }

// filters returns the filters that the host's git would run, by name.
func (c hostConfig) filters() map[string]filterModes {
	effective := map[string]setting{}
	for _, s := range c {
		effective[s.Key] = s
	}
	found := map[string]filterModes{}
	for key := range effective {
		rest, isFilter := strings.CutPrefix(key, "filter.")
		dot := strings.LastIndexByte(rest, '.')
		if !isFilter || dot <= 0 {
			continue
		}
		name := rest[:dot]
		required := gitconfig.IsTrue(effective["filter."+name+".required"].Value)
		mode := func(direction string) string {
			command := effective["filter."+name+".process"]
			if command.Value == "" {
				command = effective["filter."+name+"."+direction]
			}
			switch {
			case command.Value == "cat", command.Value == "" && !required:
				return filterCopy
			case command.Value == "":
			case name == "lfs" && c.usesLFS():
				if direction == "smudge" && strings.Contains(command.Value, " --skip") {
					return filterCopy
				}
				return filterLFS
			// The system's git-lfs would run without the extensions that the user has set.
			case command.visible && (name != "lfs" || command.local):
				return filterRun
			}
			return filterNone
		}
		found[name] = filterModes{mode("clean"), mode("smudge")}
	}
	return found
}

// replaceFilters sets filter.sh in config as the command of each of the host's filters. The host's
// commands are not passed on: one may hold a key, or name programs that the sandbox lacks.
func (p *preparer) replaceFilters(r *repository, attributes string, config gitdir.Config) error {
	filters := r.config.filters()
	for name, modes := range filters {
		quoted := "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
		// A process takes precedence over clean and smudge, wherever those are set.
		config["filter."+name+".process"] = fmt.Sprintf("exec sh %s/filter %s %s %s %s", gitmsg.SettingsPath, gitmsg.SettingsOf(r.number), quoted, modes.clean, modes.smudge)
		config["filter."+name+".required"] = "true"
	}
	maps.DeleteFunc(filters, func(_ string, modes filterModes) bool {
		return modes.clean == filterLFS || modes == filterModes{filterCopy, filterCopy}
	})
	if len(filters) == 0 || r.source == nil {
		return nil
	}
	index, err := r.Index()
	if err != nil {
		p.notice("a checkout may empty the filtered files of %s: %v", path.Join(p.Source, r.worktree), err)
	}
	attributesOf := r.Filters(p.workspace, r.worktree, p.file("/etc/gitattributes", true).text+"\n"+attributes)
	for _, entry := range index.Entries {
		if !entry.Regular() || !gitmsg.IsLocal(entry.Path) {
			continue
		}
		if modes, filtered := filters[attributesOf.Of(entry.Path)]; filtered {
			if err := p.saveFiltered(r, entry, modes); err != nil {
				return err
			}
		}
	}
	return nil
}

// saveFiltered copies a filtered file to the repository's settings. filter.sh uses the copy
// to tell that the file is unchanged, and to restore the file after git has removed it.
func (p *preparer) saveFiltered(r *repository, entry gitdir.IndexEntry, modes filterModes) error {
	name, number := path.Join(r.worktree, entry.Path), strconv.Itoa(r.number)
	// A planted index must not bring a covered file into view.
	if p.isReplaced(name) || slices.Contains(strings.Split(strings.ToLower(name), "/"), ".git") {
		return nil
	}
	// The limit turns negative once the room is used up.
	file, info, err := p.workspace.Open(name, maxSavedBytes-p.saved)
	if err != nil {
		if modes.smudge == filterNone && !gitmsg.IsAbsent(err) {
			p.notice("a checkout may empty a filtered file: %s/%v", p.Source, err)
		}
		return nil
	}
	defer file.Close()
	p.saved += max(info.Size(), minSavedBytes)

	copied := number + "/unchanged/" + entry.Path
	edited := !entry.Merged() || entry.Size() != 0 && entry.Size() != uint32(info.Size()) //nolint:gosec // The index has the low bits.
	if edited {
		copied = number + "/edited/" + entry.Path
	} else if modes.clean == filterNone && entry.Modified().Unix() != info.ModTime().Unix() {
		p.notice("git in the sandbox cannot run the filter of %s, and takes it as unchanged; if it has changed, stage it before the launch", path.Join(p.Source, name))
	}
	out, err := p.settings.Create(copied)
	if err != nil {
		return ignoreExist(err)
	}
	_, err = io.Copy(out, io.LimitReader(file, info.Size()))
	if err := errors.Join(err, out.Chmod(info.Mode().Perm()|0o400), out.Close()); err != nil || edited {
		return err
	}
	dir := int(p.settings.Fd())
	return errors.Join(ignoreExist(p.settings.Mkdir(number+"/blobs")), ignoreExist(unix.Linkat(dir, copied, dir, number+"/blobs/"+entry.ID(), 0)))
}

func ignoreExist(err error) error {
	if errors.Is(err, os.ErrExist) {
		return nil
	}
	return err
}
