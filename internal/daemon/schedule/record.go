package schedule

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
)

// Bounds on what is stored.
const (
	MaxJobBytes    = 256 << 10
	MaxReportBytes = 512 << 10
	// KeptRuns is how many of a schedule's runs stay on record.
	KeptRuns       = 20
	maxErrorBytes  = 1 << 10
	maxGroups      = 1024
	maxAccountName = 256
)

// codeFailure is the exit code of a run with an error.
const codeFailure = 125

// Key names a schedule.
type Key struct {
	Owner uint32
	Name  string
}

// Owner is what is stored of a schedule's owner. It grants nothing: the Runner
// looks the owner's rights up at each run, and these can only narrow them.
type Owner struct {
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
	// Account is the uid's name when the schedule was added, if it had one.
	Account string `json:"account,omitempty"`
	Admin   bool   `json:"admin,omitempty"`
	// Groups are those that both the account and the caller had.
	Groups []uint32 `json:"groups,omitempty"`
	// Withheld are groups that the account had and the caller did not.
	Withheld []uint32 `json:"withheld_groups,omitempty"`
	// Unlisted are groups that the caller had and the account did not.
	Unlisted []uint32 `json:"unlisted_groups,omitempty"`
	// Env has the caller's variables that said where its git settings are.
	Env map[string]string `json:"env,omitempty"`
}

// Pin is where a host path led when its schedule was added.
type Pin struct {
	RealPath string `json:"real_path"`
	// UID owned what was there.
	UID uint32 `json:"uid"`
	// LinkWithin is the real path of its directory, if it was a link that stayed beneath that.
	LinkWithin string `json:"link_within,omitempty"`
}

// Definition is what a schedule is added with.
type Definition struct {
	Name     string `json:"name"`
	Owner    Owner  `json:"owner"`
	Cron     string `json:"cron"`
	TimeZone string `json:"time_zone"`
	Enabled  bool   `json:"enabled"`
	// Job and Paths are for the Runner to read.
	Job   json.RawMessage `json:"job"`
	Paths map[string]Pin  `json:"paths,omitempty"`
}

// Record is a schedule as it is stored. Its slices are replaced, never written to.
type Record struct {
	Version int `json:"version"`
	Definition
	Created time.Time `json:"create_time"`
	// Settled is the time up to which every slot has been run or passed over.
	Settled time.Time `json:"settled_time"`
	// Runs is oldest first. Only the last can be under way.
	Runs []Run `json:"runs,omitempty"`
}

// Run is one run of a schedule.
type Run struct {
	Number uint64 `json:"number"`
	// ID is random. The Runner finds the run's sandbox by it.
	ID string `json:"id"`
	// Slot is the time for which the run was scheduled, or zero for a run on request.
	Slot    time.Time `json:"slot_time,omitzero"`
	Started time.Time `json:"start_time"`
	// Ended is zero while the run is under way.
	Ended    time.Time       `json:"end_time,omitzero"`
	ExitCode int             `json:"exit_code"`
	Error    string          `json:"error,omitempty"`
	Advice   []advice.Advice `json:"advice,omitempty"`
}

func (d Definition) key() Key { return Key{d.Owner.UID, d.Name} }

// check checks every field but Cron and TimeZone.
func (d Definition) check() error {
	var problems errdefs.Problems
	spec.CheckName(&problems, "name", d.Name)
	if len(d.Job) > MaxJobBytes {
		problems.Addf("job", "%d bytes as JSON; at most %d", len(d.Job), MaxJobBytes)
	} else if !json.Valid(d.Job) {
		problems.Addf("job", "it is missing")
	}
	if paths, _ := json.Marshal(d.Paths); len(paths) > MaxJobBytes { // Strings and numbers always encode.
		problems.Addf("job", "its host paths, with the places that they lead to, come to %d bytes; at most %d", len(paths), MaxJobBytes)
	}
	if o := d.Owner; len(o.Groups)+len(o.Withheld)+len(o.Unlisted) > maxGroups || len(o.Account) > maxAccountName {
		problems.Addf("", "the owner has more than %d groups, or its name is over %d bytes", maxGroups, maxAccountName)
	}
	return problems.Err()
}

// newest returns the zero Run if there has been none.
func (r Record) newest() Run {
	if len(r.Runs) == 0 {
		return Run{}
	}
	return r.Runs[len(r.Runs)-1]
}

func (r Run) underWay() bool { return r.Number > 0 && r.Ended.IsZero() }

// fail records an error as the run's result. It keeps both ends of a long error,
// which say what failed and why.
func (r *Run) fail(err error) {
	r.Advice = advice.Of(err)
	r.ExitCode, r.Error = codeFailure, strings.ToValidUTF8(clip.Middle(err.Error(), maxErrorBytes, " ... "), "?")
}
