package gitdir

import (
	"errors"
	"io/fs"
	"maps"
	"slices"
)

// Broken is the value that a RefReader gives a ref whose file git could not use.
const Broken = "broken"

// RefReader reads the refs of one git directory again and again, and each time parses only
// what has changed. Unlike ReadRefs, it includes the operationRefs and the Broken refs.
type RefReader struct {
	Dir      Dir
	Reftable bool

	// packed are the refs of packed-refs, or of all reftables.
	packed      Refs
	packedStamp Stamp
	loose       looseDir
}

// looseDir is a directory of loose refs, as it was last read.
type looseDir struct {
	stamp Stamp
	files map[string]looseRef
	dirs  map[string]*looseDir
}

type looseRef struct {
	stamp Stamp
	value string
}

// Read returns the refs in a new map, and adds what they were read from to w.
func (r *RefReader) Read(w *Watch) (Refs, error) {
	loose := Refs{}
	if !r.Reftable {
		// Loose refs first: git pack-refs packs a ref before it removes its file.
		left := maxEntries
		if err := r.readLoose(w, &r.loose, "refs", loose, &left); err != nil {
			return nil, err
		}
		for _, name := range slices.Concat(rootRefs(), operationRefs()) {
			if w.Add(r.Dir, name).Exists() {
				if value := r.readFile(name); value != "" {
					loose[name] = value
				}
			}
		}
	}
	w.Add(r.Dir, r.packedName())
	if err := r.readPacked(); err != nil {
		return nil, err
	}
	refs := maps.Clone(r.packed)
	maps.Copy(refs, loose)
	return refs, nil
}

// Current returns the present value of one ref, or "" if there is none.
func (r *RefReader) Current(name string) (string, error) {
	if !r.Reftable {
		if value := r.readFile(name); value != "" {
			return value, nil
		}
	}
	err := r.readPacked()
	return r.packed[name], err
}

func (r *RefReader) packedName() string {
	if r.Reftable {
		return "reftable/tables.list"
	}
	return "packed-refs"
}

func (r *RefReader) readPacked() (err error) {
	stamp := r.Dir.Stamp(r.packedName())
	if r.packedStamp.Holds(stamp) {
		return nil
	}
	if r.packedStamp = (Stamp{}); r.Reftable {
		r.packed, err = readTables(r.Dir)
	} else {
		var text string
		text, err = r.Dir.Optional("packed-refs", MaxRefBytes)
		r.packed = Unpack(text)
	}
	if err == nil {
		r.packedStamp = stamp
	}
	return err
}

// readFile returns the value of a loose ref, or "" if there is no such file.
func (r *RefReader) readFile(name string) string {
	text, err := r.Dir.Text(name, 2*maxNameBytes)
	if err != nil {
		if stamp := r.Dir.Stamp(name); errors.Is(err, fs.ErrNotExist) || !stamp.Exists() || stamp.Type().IsDir() {
			return ""
		}
	}
	ref := Refs{name: Broken}
	ref.add(name, text)
	return ref[name]
}

// readLoose adds the refs beneath a directory. Git replaces a ref by rename, which changes the directory's stamp.
func (r *RefReader) readLoose(w *Watch, cached *looseDir, dir string, refs Refs, left *int) error {
	if stamp := w.Add(r.Dir, dir); !cached.stamp.Holds(stamp) {
		names, err := r.Dir.List(dir)
		if err != nil {
			return err
		}
		next := looseDir{stamp, make(map[string]looseRef, len(names)), map[string]*looseDir{}}
		for _, name := range names {
			if name = dir + "/" + name; !ValidName(name) {
				continue
			}
			switch now := r.Dir.Stamp(name); {
			case now.Type().IsDir():
				if next.dirs[name] = cached.dirs[name]; next.dirs[name] == nil {
					next.dirs[name] = &looseDir{}
				}
			case cached.files[name].stamp.Holds(now):
				next.files[name] = cached.files[name]
			default:
				next.files[name] = looseRef{now, r.readFile(name)}
			}
		}
		*cached = next
	}
	if *left -= len(cached.files) + len(cached.dirs); *left < 0 {
		return errTooManyRefs
	}
	for name, file := range cached.files {
		if file.value != "" {
			refs[name] = file.value
		}
	}
	for name, sub := range cached.dirs {
		if err := r.readLoose(w, sub, name, refs, left); err != nil {
			return err
		}
	}
	return nil
}
