package schedule

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// The sample stands for what users have on disk, and is never to be changed.
func TestFormat1IsReadAndWrittenAsInTheSample(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, key := t.TempDir(), Key{1000, "nightly"}
		check(t, os.CopyFS(filepath.Join(dir, "schedules"), os.DirFS("testdata/format-1")))
		b := startBed(t, dir, "2026-01-05T02:10Z", roomy()).starts("resumed:SECOND")
		run, report, err := b.GetRun(t.Context(), key, 1, false)
		if err != nil || run.Error != "it failed" || !bytes.Contains(report, []byte("0123456789abcdef")) {
			t.Fatalf("%+v, %s, %v", run, report, err)
		}
		check(t, errors.Join(b.store.save(b.info(key).Record), b.store.saveReport(key, 1, report)))
		for _, name := range []string{recordFile, "run-1.json"} {
			want, _ := os.ReadFile("testdata/format-1/1000/nightly/" + name)
			if got, err := os.ReadFile(filepath.Join(b.store.dirOf(key), name)); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%s is written as %s (%v)", name, got, err)
			}
		}
		if next := b.end("nightly", Outcome{}).info(key).Next; next != at("2026-01-06T03:00+01:00") {
			t.Errorf("the next slot is %v", next)
		}
	})
}

func TestOnlyTheSupervisorCanReadTheStore(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		b.add(1, "a", "@hourly")
		b.step("2026-01-05T13:00Z").end("a", Outcome{Report: json.RawMessage("1")})
		check(t, filepath.Walk(b.store.dir, func(path string, info fs.FileInfo, err error) error {
			if err == nil && info.Mode()&0o077 != 0 {
				t.Errorf("%s has mode %v", path, info.Mode())
			}
			return err
		}))
	})
}

func TestADamagedScheduleIsSetAsideAndTheOthersRun(t *testing.T) {
	for _, damage := range [][2]string{
		{"}\n", ""}, {`"version":1`, `"version":2`}, {"@hourly", "never"}, {`"uid":1`, `"uid":0`}, {`"name":"bad"`, `"name":"good"`},
		{"settled_time", "x"}, {`"job"`, `"x"`},
	} {
		inBed(t, func(t *testing.T, b *bed) {
			b.add(1, "good", "@hourly")
			path := filepath.Join(b.store.dirOf(b.add(1, "bad", "@hourly")), recordFile)
			text, err := os.ReadFile(path)
			text = bytes.Replace(text, []byte(damage[0]), []byte(damage[1]), 1)
			check(t, errors.Join(err, os.WriteFile(path, text, 0o600)))

			b = b.crash("2026-01-05T13:00Z").starts("good")
			aside, _ := filepath.Glob(b.store.dir + "/aside/1-bad-*/" + recordFile)
			if len(aside) != 1 || !strings.Contains(b.log.String(), filepath.Dir(aside[0])) {
				t.Fatalf("%q: aside are %v, and the log is %s", damage, aside, &b.log)
			}
			if kept, _ := os.ReadFile(aside[0]); !bytes.Equal(kept, text) {
				t.Errorf("%q: what is kept is %s", damage, kept)
			}
			b.add(1, "bad", "@daily")
		})
	}
}

func TestWhatIsStoredIsBounded(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		text := func(size int) json.RawMessage { return json.RawMessage(`"` + strings.Repeat("<", size-2) + `"`) }
		for _, edit := range []func(*Definition){
			func(d *Definition) { d.Name = "../a" },
			func(d *Definition) { d.Name = strings.Repeat("a", 64) },
			func(d *Definition) { d.Job = text(MaxJobBytes + 1) },
			func(d *Definition) { d.Paths = map[string]Pin{"/a": {RealPath: strings.Repeat("a", MaxJobBytes)}} },
			func(d *Definition) { d.Owner.Unlisted = make([]uint32, maxGroups+1) },
		} {
			d := definition(1, "a", "@hourly")
			edit(&d)
			_, err := b.Add(d)
			wantReason(t, err, errdefs.InvalidArgument)
		}
		d := definition(1, "a", "@hourly")
		d.Job = text(MaxJobBytes)
		_, err := b.Add(d)
		check(t, err)
		b = b.crash("2026-01-05T13:00Z").starts("a").end("a", Outcome{Report: text(MaxReportBytes + 1)})
		if run, report, err := b.GetRun(t.Context(), d.key(), 0, false); err != nil || report != nil || !strings.Contains(run.Error, "too large") {
			t.Errorf("%+v, %d bytes, %v", run, len(report), err)
		}
	})
}

func TestARunThatCannotBeRecordedIsNotStarted(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		key := b.add(1, "a", "@hourly")
		obstacle := filepath.Join(b.store.dirOf(key), recordFile)
		check(t, os.Remove(obstacle))
		check(t, os.MkdirAll(obstacle+"/x", 0o700))
		if run := b.step("2026-01-05T13:00Z").starts().info(key).newest(); run.ExitCode != 125 {
			t.Errorf("%+v", run)
		}
		check(t, os.RemoveAll(obstacle))
		b.step("2026-01-05T14:00Z").starts("a")
	})
}
