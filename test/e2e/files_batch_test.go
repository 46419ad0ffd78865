package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

func batchFile(path, data string) *cordonv1.BatchEntry {
	return &cordonv1.BatchEntry{Path: []byte(path), Data: []byte(data)}
}

func (b filesBox) wantSkipped(want []uint32, entries ...*cordonv1.BatchEntry) {
	b.t.Helper()
	if skipped, err := b.api.WriteBatch(b.ctx, entries); err != nil || !slices.Equal(skipped, want) {
		b.t.Fatalf("skipped %v (%v), want %v", skipped, err, want)
	}
}

func TestWriteBatchWritesWhatItMayAndSkipsTheRest(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "old", Content: "old"})
	b := filesLaunch(t, s.In(dir), "--workspace", dir)
	b.Sh("chmod 640 old; mkdir -m 711 kept; mkdir -m 500 shut; mkfifo pipe").OK()
	directory := func(path string) *cordonv1.BatchEntry {
		return &cordonv1.BatchEntry{Path: []byte(path), Type: cordonv1.FileType_FILE_TYPE_DIRECTORY, Mode: new(uint32(0o750))}
	}
	b.wantSkipped([]uint32{1, 4, 6, 7, 9},
		batchFile("old", "new"), batchFile("shut/f", "refused"), directory("made"), batchFile("made/f", "in made"),
		batchFile("missing/f", "no parent"), directory("kept"), batchFile("pipe", "special"), batchFile("/usr/f", "read-only"),
		&cordonv1.BatchEntry{Path: []byte("link"), Type: cordonv1.FileType_FILE_TYPE_SYMLINK, LinkTarget: []byte("made/f")},
		batchFile("kept", "a directory"), batchFile("empty", ""))
	b.Sh("find . -mindepth 1 -printf '%P %y %m\\n' | sort; cat old link empty").
		WantOut("empty f 644\nkept d 711\nlink l 777\nmade d 750\nmade/f f 644\nold f 640\npipe p 644\nshut d 500\nnewin made")
}

func TestReadBatchReadsWhatItMayAndWhatFits(t *testing.T) {
	s := harness.Start(t)
	dir, outside := s.TempDir(harness.File{Name: ".env", Content: "hidden"}), s.TempDir(harness.File{Name: "f", Content: "the host's"})
	b := filesLaunch(t, s.In(dir), "--workspace", dir, "--hide", ".env")
	b.Sh("printf one >a; : >empty; printf x >shut; chmod 0 shut; mkfifo pipe; head -c 200K /dev/zero >big; ln -s a link; ln -s " + outside + "/f out").OK()
	got, err := b.api.ReadBatch(b.ctx, []string{"a", "missing", "empty", "shut", "pipe", "big", "big", ".", "link", "out", "/proc/version", ".env"})
	if len(got[11]) == 0 {
		delete(got, 11) // It may be read as its empty stand-in.
	}
	want := map[uint32][]byte{0: []byte("one"), 2: nil, 5: make([]byte, 200<<10), 8: []byte("one")}
	if err != nil || !maps.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("got %.20q, %v", slices.Collect(maps.Values(got)), err)
	}
}

func TestBatchesAreBounded(t *testing.T) {
	b := filesLaunch(t, harness.Start(t).Caller)
	var full []*cordonv1.BatchEntry
	for i := range client.MaxBatchFiles {
		full = append(full, &cordonv1.BatchEntry{Path: fmt.Append(nil, i), Data: make([]byte, client.MaxBatchBytes/client.MaxBatchFiles)})
	}
	for name, entries := range map[string][]*cordonv1.BatchEntry{
		"none":              nil,
		"too many":          append(slices.Clone(full), batchFile("more", "")),
		"too much":          append(slices.Clone(full[1:]), batchFile("more", string(full[0].GetData())+"x")),
		"no path":           {batchFile("f", ""), batchFile("", "")},
		"setuid":            {{Path: []byte("f"), Mode: new(uint32(0o4755))}},
		"a directory, data": {{Path: []byte("d"), Type: cordonv1.FileType_FILE_TYPE_DIRECTORY, Data: []byte("x")}},
	} {
		if _, err := b.api.WriteBatch(b.ctx, entries); !errors.Is(err, client.ErrInvalidArgument) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if _, err := b.api.ReadBatch(b.ctx, slices.Repeat([]string{"f"}, client.MaxBatchFiles+1)); !errors.Is(err, client.ErrInvalidArgument) {
		t.Errorf("too many to read: got %v", err)
	}
	b.Sh("ls -A").WantOut("")
	b.wantSkipped(nil, full...)
	b.Sh("cat * | wc -c").WantOut(fmt.Sprintln(client.MaxBatchBytes))
}

func TestCpCarriesManyBatchesOfMixedFiles(t *testing.T) {
	const describe = `export LC_ALL=C; find . -printf '%p %y %m %l\n' | sort | cksum; find . -type f -exec cksum {} + | sort | cksum`
	s := harness.Start(t)
	user, workspace := s.In(s.TempDir()), s.TempDir()
	user.Host("sh", "-ec", `umask 022; mkdir tree; cd tree; seq -f 'd%g/e' 150 | xargs mkdir -p
		seq 100000 | split -a 3 -l 150 - d1/; seq 400000 | split -l 30000 - d2/; seq 600000 >d1/aba.big; ln -s ../d1 d2/link; chmod 500 d75`).OK()
	want := user.Host("sh", "-c", "cd tree; "+describe).Stdout
	box := user.Launch("--workspace", workspace)
	user.Supctl("cp", "tree", box.ID+":").OK()
	box.Sh("cd tree; " + describe).WantOut(want)
	user.Host("sh", "-c", "umask 022; supctl cp $0:tree back && cd back && "+describe, box.ID).WantOut(want)
}

func TestBatchesHaveTheRightsOfOneUserAndCpFindsTheOthers(t *testing.T) {
	s := harness.Start(t)
	b := filesLaunchWithUsers(t, s)
	b.Sh("mkdir -m 775 /t/shared; chown ann:root /t/shared").OK()
	b.as("ann").wantSkipped([]uint32{1}, batchFile("a", "ann's"), batchFile("/t/bob/a", "ann's"))
	b.wantSkipped([]uint32{0, 1}, batchFile("/t/ann/b", ""), batchFile("/t/shared/b", ""), batchFile("/t/b", ""))
	user := s.In(s.TempDir(harness.File{Name: "tree/ann/c"}, harness.File{Name: "tree/shared/c"}, harness.File{Name: "tree/c"}))
	user.Supctl("cp", "tree/.", b.ID+":/t").OK()
	b.Sh("cd /t; stat -c %U ann/a b ann/c shared/c c; ls -A bob").WantOut("ann\nroot\nann\nann\nroot\n")
	user.Supctl("cp", b.ID+":/t/ann", ".").OK()
	user.Host("cat", "ann/a").WantOut("ann's")
}

func TestTheGuardHoldsWhatABatchWritesToAGuardedName(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	dir := s.TempDir()
	b := filesLaunch(t, s.In(dir), "--workspace", dir)
	b.wantSkipped(nil, batchFile(".mcp.json", "planted"), batchFile("plain", "written"))
	b.Sh("cat .mcp.json plain").WantOut("plantedwritten")
	s.In(dir).Host("sh", "-c", "cat .mcp.json plain").WantOut("written")
}
