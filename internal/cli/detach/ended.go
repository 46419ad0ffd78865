package detach

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/renameio/v2"

	"github.com/cordon/cordon/internal/cli/userdir"
	"github.com/cordon/cordon/internal/cli/userenv"
)

// endedVersion numbers the format of Ended's file.
const endedVersion = 1

// Ended is the report of a run that ended with no terminal attached.
type Ended struct {
	Version int `json:"version"`
	Info
	Time     time.Time `json:"ended"`
	ExitCode int       `json:"exitCode"`
	// Said is supctl's messages after the command, a line each.
	Said string `json:"said"`
}

func endedDir() (string, error) { return userdir.State(userenv.New(os.Environ()), "ended") }

func (e Ended) save() error {
	dir, err := endedDir()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	e.Version = endedVersion
	text, err := json.Marshal(e)
	if err != nil {
		return err
	}
	return renameio.WriteFile(filepath.Join(dir, e.Sandbox+".json"), text, 0o600)
}

// storedReports yields each report that has not been shown yet, with its file.
func storedReports(yield func(string, Ended) bool) {
	dir, err := endedDir()
	if err != nil {
		return
	}
	entries, _ := os.ReadDir(dir) // It exists only once a run has ended detached.
	for _, entry := range entries {
		var e Ended
		path := filepath.Join(dir, entry.Name())
		if text, err := os.ReadFile(path); err == nil && json.Unmarshal(text, &e) == nil && e.Version == endedVersion && !yield(path, e) {
			return
		}
	}
}

// TakeEnded returns the reports that are wanted, and removes them.
func TakeEnded(wanted func(Info) bool) (reports []Ended) {
	for path, e := range storedReports {
		if wanted(e.Info) {
			reports = append(reports, e)
			_ = os.Remove(path) // If it stays, it is shown again.
		}
	}
	return reports
}

// Retract removes the lines that have a phrase from the reports that have not been shown yet. It is for advice that no longer applies.
func Retract(phrase string) {
	for _, e := range storedReports {
		if strings.Contains(e.Said, phrase) {
			e.Said = strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(e.Said)), func(line string) bool { return strings.Contains(line, phrase) }), "")
			_ = e.save() // At worst, the advice stays.
		}
	}
}
