package spec

import (
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// Lifetime holds the conditions that end a sandbox.
type Lifetime struct {
	EndsWithClient bool          `json:"EndsWithClient"`
	MaxAge         time.Duration `json:"MaxAge"`
	IdleTimeout    time.Duration `json:"IdleTimeout"`
	EndTime        time.Time     `json:"EndTime,omitzero"`
	EndAction      EndAction     `json:"EndAction,omitempty"`
}

// EndAction is what happens at a lifetime's EndTime.
type EndAction int

// The actions, numbered as in the API.
const (
	EndOrStop EndAction = iota
	EndByTeardown
	EndByPause
	EndBySuspend
)

func (l Lifetime) check(problems *errdefs.Problems, field string) {
	checkDuration(problems, field+".max_age", l.MaxAge)
	checkDuration(problems, field+".idle_timeout", l.IdleTimeout)
	// JSON, in which the time is stored, has no other years.
	if year := l.EndTime.Year(); !l.EndTime.IsZero() && (year < 1970 || year > 9999) {
		problems.Addf(field+".end_time", "give a time in the years 1970 to 9999")
	}
}

// HasPassed reports whether there is an end time, and it is not after now.
func (l Lifetime) HasPassed(now time.Time) bool { return !l.EndTime.IsZero() && !l.EndTime.After(now) }

// CheckNotPassed refuses to let a sandbox go on after its end time.
func (l Lifetime) CheckNotPassed(now time.Time, sandbox string) error {
	if !l.HasPassed(now) {
		return nil
	}
	return errdefs.New(errdefs.SandboxNotRunning, "", "the end time of sandbox %s passed at %s; give it another with %w",
		sandbox, l.EndTime.UTC().Format(time.RFC3339), advice.Call("UpdateSandbox", sandbox))
}

// Settings are the parts of a spec that can change after the launch, apart from the network's.
type Settings struct {
	Metadata Metadata `json:"metadata"`
	Lifetime Lifetime `json:"lifetime"`
}

// Settings returns those of s.
func (s *Spec) Settings() Settings { return Settings{Metadata{s.Labels, s.Annotations}, s.Lifetime} }

// SetSettings replaces those of s.
func (s *Spec) SetSettings(to Settings) {
	s.Labels, s.Annotations, s.Lifetime = to.Metadata.Labels, to.Metadata.Annotations, to.Lifetime
}

// Update is a change to a sandbox's Settings.
type Update struct {
	Metadata MetadataChange
	// Lifetime is nil if that is to stay.
	Lifetime *Lifetime
}

// Apply returns s with the update made, or what is wrong with it.
func (u Update) Apply(s Settings) (_ Settings, err error) {
	if s.Metadata, err = u.Metadata.Apply(s.Metadata, "metadata."); err != nil || u.Lifetime == nil {
		return s, err
	}
	var problems errdefs.Problems
	next := *u.Lifetime
	if next.check(&problems, "lifetime"); next.EndsWithClient && !s.Lifetime.EndsWithClient {
		problems.Addf("lifetime.ends_with_client", "only a launch can tie a sandbox to its client")
	}
	next.EndsWithClient = s.Lifetime.EndsWithClient
	s.Lifetime = next
	return s, problems.Err()
}
