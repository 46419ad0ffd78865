package home

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// recordFile, in the home, says what earlier starts have put there.
	recordFile    = ".cordon-home.json"
	recordVersion = 1
	// parallelCalls bounds the file calls that are under way at once.
	parallelCalls = 8
)

// record is the content of recordFile. A workload can change it, and so mislead only its own home.
type record struct {
	Version int `json:"version"`
	// Files are by their paths inside.
	Files map[string]entry `json:"files"`
	// Notices are those that the user has been shown.
	Notices []string `json:"notices,omitempty"`
}

// entry is what was last put in one file.
type entry struct {
	// Stamp identifies the original's version, and SHA256 is the sum of the copy.
	Stamp  string `json:"stamp,omitempty"`
	SHA256 string `json:"sha256,omitempty"`
	// Settings is the text of the values that were given to a file of settings.
	Settings string `json:"settings,omitempty"`
	// Fixed marks a file that was written whole, whatever it held.
	Fixed bool `json:"fixed,omitempty"`
}

// Files is a sandbox's file calls.
type Files interface {
	// Read returns fs.ErrNotExist for a missing file.
	Read(ctx context.Context, name string) ([]byte, error)
	// Write makes the missing directories.
	Write(ctx context.Context, name string, text []byte, mode fs.FileMode) error
	Remove(ctx context.Context, name string) error
}

// SandboxFiles returns the file calls of a running sandbox.
func SandboxFiles(sandbox *client.Sandbox) Files { return sandboxFiles{sandbox} }

type sandboxFiles struct{ *client.Sandbox }

func (s sandboxFiles) Read(ctx context.Context, name string) ([]byte, error) {
	file, err := s.ReadFile(ctx, name)
	if errors.Is(err, client.ErrPathNotFound) {
		return nil, fs.ErrNotExist
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	return readBounded(file)
}

func (s sandboxFiles) Write(ctx context.Context, name string, text []byte, mode fs.FileMode) error {
	_, err := s.WriteFile(ctx, name, bytes.NewReader(text), client.FileMode(mode))
	return err
}

// A Filler puts a Content in a home.
type Filler struct {
	content Content
	scrub   scrubber
	copies  map[string]copied
	// own has the user's settings without their secrets, by their paths inside.
	own map[string]Settings

	mu      sync.Mutex
	notices []string
}

// NewFiller reads the user's settings, and lists their other files.
func NewFiller(content Content) *Filler {
	f := &Filler{content: content, scrub: scrubber{content.Secrets}, own: map[string]Settings{}}
	list := lister{env: content.Env, files: map[string]copied{}}
	var paths []string
	for _, o := range content.Originals {
		paths = append(paths, o.Source, o.Target)
	}
	for _, o := range content.Originals {
		if IsSettings(o.Target) {
			f.readSettings(o, strings.NewReplacer(paths...))
		} else if !list.isFull() {
			list.add(o.Source, o.Target, "", 0)
		}
	}
	if f.copies, f.notices = list.files, append(f.notices, list.notices...); list.isFull() {
		f.noticef("the agent's home gets only the first %d files, or %d MiB, of your instructions and skills", maxFiles, maxTotalBytes>>20)
	}
	return f
}

func (f *Filler) noticef(format string, args ...any) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.notices = append(f.notices, fmt.Sprintf(format, args...))
}

func (f *Filler) readSettings(o Original, paths *strings.Replacer) {
	settings, err := ReadSettings(f.content.Env, o.Source)
	if err != nil {
		f.noticef("%s is left out of the agent's home: %v", o.Source, err)
	}
	if settings == nil {
		return
	}
	if o.Only != nil {
		settings = filter(settings, o.Only, true)
	}
	settings = filter(settings, o.Omit, false)
	relocate(settings, paths)
	variables, others := f.scrub.variables(settings["env"], o.Variables)
	delete(settings, "env")
	settings, dropped := f.scrub.settings(settings, "")
	if len(variables) > 0 {
		settings["env"] = variables
	}
	if others != nil {
		f.noticef("the agent's copy of %s has only the agent's own models and flags in env, and lacks %s; give --env or --secret for one that it needs",
			o.Source, strings.Join(others, ", "))
	}
	if dropped != nil {
		f.noticef("the agent's copy of %s lacks what may hold a secret: %s", o.Source, strings.Join(dropped, ", "))
	}
	f.own[o.Target] = settings
}

// Fill brings a home up to date. It returns the notices that no earlier start has given.
func (f *Filler) Fill(ctx context.Context, files Files) (notices []string, err error) {
	c, recordPath := f.content, path.Join(f.content.Dir, recordFile)
	var old record
	// A missing or damaged record only makes each file count as the agent's own.
	if text, err := files.Read(ctx, recordPath); err == nil && json.Unmarshal(text, &old) == nil && old.Version > recordVersion {
		return nil, fmt.Errorf("the agent's home has version %d, and this supctl reads %d; use a newer one, or remove its volume", old.Version, recordVersion)
	}
	names := slices.Concat(keysOf(c.Fixed), keysOf(c.Defaults), keysOf(c.Logins), keysOf(f.copies), keysOf(f.own))
	for name := range old.Files {
		if spec.Within(c.Dir, name) && path.Clean(name) == name && len(old.Files) <= 2*maxFiles {
			names = append(names, name)
		}
	}
	slices.Sort(names)

	now := record{Version: recordVersion, Files: map[string]entry{}}
	var group errgroup.Group
	// Each call that runs beside another costs a process, which pays only for the many files of a first start.
	if group.SetLimit(1); len(f.copies) > len(old.Files) {
		group.SetLimit(parallelCalls)
	}
	for _, name := range slices.Compact(names) {
		group.Go(func() error {
			put, err := f.fillOne(ctx, files, name, old.Files[name])
			if err != nil {
				// The agent may have left anything there, and must still start so that it can be mended.
				f.noticef("cannot update %s in the agent's home: %v", name, err)
				put = old.Files[name]
			}
			f.mu.Lock()
			defer f.mu.Unlock()
			if put != (entry{}) {
				now.Files[name] = put
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	now.Notices = slices.Sorted(slices.Values(f.notices))
	notices = slices.DeleteFunc(slices.Clone(now.Notices), func(notice string) bool { return slices.Contains(old.Notices, notice) })
	if !reflect.DeepEqual(now, old) {
		text, _ := json.Marshal(now) // It has only strings, numbers and booleans.
		if err := files.Write(ctx, recordPath, text, 0o600); err != nil {
			notices = append(notices, fmt.Sprintf("cannot write %s: %v", recordPath, err))
		}
	}
	return notices, nil
}

// ensure writes a file, unless it has that text already.
func ensure(ctx context.Context, files Files, name, text string, mode fs.FileMode) error {
	if current, err := files.Read(ctx, name); err == nil && string(current) == text {
		return nil
	}
	return files.Write(ctx, name, []byte(text), mode)
}

func keysOf[V any](m map[string]V) []string { return slices.Collect(maps.Keys(m)) }

// fillOne brings one file up to date, and returns its new entry.
func (f *Filler) fillOne(ctx context.Context, files Files, name string, old entry) (entry, error) {
	fixed, isFixed := f.content.Fixed[name]
	text, hasDefault := f.content.Defaults[name]
	login, isLogin := f.content.Logins[name]
	original, isCopied := f.copies[name]
	switch {
	case isLogin:
		return entry{Fixed: true}, ensure(ctx, files, name, login, 0o600)
	case IsSettings(name) && (isFixed || hasDefault || f.own[name] != nil || old.Settings != ""):
		return f.fillSettings(ctx, files, name, old)
	case isFixed:
		return entry{Fixed: true}, ensure(ctx, files, name, fixed, 0o644)
	case isCopied && original.stamp(text) == old.Stamp:
		return old, nil
	case isCopied:
		return f.fillCopy(ctx, files, name, original, old)
	case hasDefault && sumOf([]byte(text)) == old.SHA256:
		return old, nil
	case hasDefault:
		return entry{SHA256: sumOf([]byte(text))}, f.replace(ctx, files, name, []byte(text), 0o644, old)
	}
	return entry{}, f.replace(ctx, files, name, nil, 0, old)
}

func sumOf(text []byte) string { return fmt.Sprintf("%x", sha256.Sum256(text)) }

func (f *Filler) fillCopy(ctx context.Context, files Files, name string, original copied, old entry) (entry, error) {
	addition := f.content.Defaults[name]
	text, err := ReadFile(f.content.Env, original.source)
	if text == nil {
		return old, err
	}
	if isSecretFile(original.source, text) || isSecretFile(name, nil) {
		f.noticef("%s is left out of the agent's home: it may hold a secret", original.source)
		return entry{Stamp: original.stamp(addition)}, f.replace(ctx, files, name, nil, 0, old)
	}
	text = withoutApprovals(name, text)
	clean := []byte(f.scrub.text(string(text)))
	if !bytes.Equal(clean, text) {
		f.noticef("the agent's copy of %s has a placeholder for what may be a secret", original.source)
	}
	if addition != "" {
		clean = fmt.Appendf(clean, "\n\n%s", addition)
	}
	now := entry{Stamp: original.stamp(addition), SHA256: sumOf(clean)}
	if now.SHA256 == old.SHA256 {
		return now, nil
	}
	return now, f.replace(ctx, files, name, clean, original.info.Mode().Perm()|0o600, old)
}

// replace writes a file, or removes it if text is nil, unless the agent has changed it since old was put there.
func (f *Filler) replace(ctx context.Context, files Files, name string, text []byte, mode fs.FileMode, old entry) error {
	current, err := files.Read(ctx, name)
	switch isMissing := errors.Is(err, fs.ErrNotExist); {
	case err != nil && !isMissing:
		return err
	case isMissing && text == nil, !isMissing && text != nil && bytes.Equal(current, text):
		return nil
	case !isMissing && !old.Fixed && sumOf(current) != old.SHA256:
		if text != nil {
			f.noticef("%s keeps the agent's edits, and lacks your latest; remove it inside, then save yours again, to replace it", name)
		}
		return nil
	case text == nil:
		return files.Remove(ctx, name)
	}
	return files.Write(ctx, name, text, mode)
}

// fillSettings gives a file of settings the values that have changed outside since the last start, and the fixed ones.
func (f *Filler) fillSettings(ctx context.Context, files Files, name string, old entry) (entry, error) {
	fixed, fixedErr := Parse(name, []byte(f.content.Fixed[name]))
	defaults, defaultsErr := Parse(name, []byte(f.content.Defaults[name]))
	wanted := overlay(overlay(defaults, f.own[name]), fixed)
	wantedText, err := encode(name, wanted)
	if err := cmp.Or(fixedErr, defaultsErr, err); err != nil {
		return old, err
	}
	now := entry{Settings: string(wantedText)}
	if len(wanted) == 0 {
		now = entry{}
	}
	text, err := files.Read(ctx, name)
	if errors.Is(err, fs.ErrNotExist) {
		if len(wanted) == 0 {
			return now, nil
		}
		return now, files.Write(ctx, name, wantedText, 0o600)
	} else if err != nil {
		return old, err
	}
	current, err := Parse(name, text)
	if err != nil {
		return old, err
	}
	given, _ := Parse(name, []byte(old.Settings)) // If that is damaged, all of wanted is new.
	updated := overlay(update(current, given, wanted), fixed)
	if reflect.DeepEqual(updated, current) {
		return now, nil
	}
	if text, err = encode(name, updated); err != nil {
		return old, err
	}
	return now, files.Write(ctx, name, text, 0o600)
}
