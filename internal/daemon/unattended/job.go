package unattended

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/cordon/cordon/internal/daemon/schedule"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// The labels of a run's sandbox.
const (
	scheduleLabel = "cordon/schedule"
	runLabel      = "cordon/run"
)

const maxEnvFiles = 32

// Job is what a schedule runs.
type Job struct {
	// Spec returns a new copy each time, since a spec is completed in place, and only once.
	Spec    func() spec.Spec
	Command spec.Command
	// EnvFromFiles has, by variable, the host file that holds its value.
	EnvFromFiles map[string]string
}

// check refuses the settings that a launch would accept but a schedule cannot have.
func (j Job) check() error {
	var problems errdefs.Problems
	sp := j.Spec()
	for field, r := range sp.Credentials() {
		if r.Secret.Value != "" || r.Secret.Env != "" || len(r.Headers) > 0 {
			problems.Addf(field+".secret", "a schedule stores no secret; put it in a file, and give that file in its place")
		}
	}
	if sp.Lifetime.EndsWithClient {
		problems.Addf("spec.lifetime.ends_with_client", "a scheduled run has no client")
	}
	if !sp.Lifetime.EndTime.IsZero() {
		problems.Addf("spec.lifetime.end_time", "it would hold for every run; give max_age")
	}
	for _, label := range []string{scheduleLabel, runLabel} {
		if _, taken := sp.Labels[label]; taken {
			problems.Addf("spec.labels", "%s is set by each run", label)
		}
	}
	if j.Command.Terminal != nil {
		problems.Addf("command.terminal", "a scheduled run has no terminal")
	}
	if len(j.EnvFromFiles) > maxEnvFiles {
		problems.Addf("env_from_files", "%d files; at most %d", len(j.EnvFromFiles), maxEnvFiles)
	}
	for _, name := range slices.Sorted(maps.Keys(j.EnvFromFiles)) {
		_, inSpec := sp.Env[name]
		_, inCommand := j.Command.Env[name]
		switch shown, _, hasEquals := strings.Cut(name, "="); {
		case name == "" || hasEquals || strings.ContainsRune(name, 0):
			problems.Addf("env_from_files", "%.80q: a name cannot be empty or have '=' or a NUL byte", shown)
		case inSpec || inCommand:
			problems.Addf(envFileField(name), "the variable has a value as well; give one or the other")
		case !path.IsAbs(j.EnvFromFiles[name]):
			problems.Addf(envFileField(name), "give the absolute path of a file")
		}
	}
	return problems.Err()
}

func envFileField(name string) string { return fmt.Sprintf("env_from_files[%.80q]", name) }

// specFor returns the spec of one run.
func (j Job) specFor(name, runID string) spec.Spec {
	sp := j.Spec()
	if sp.Labels == nil {
		sp.Labels = map[string]string{}
	}
	sp.Labels[scheduleLabel], sp.Labels[runLabel] = name, runID
	return sp
}

// Accept checks that a run of job could start now, and fills in the Owner and Paths of d.
// A mistake is thus reported to the caller who adds the schedule.
func (r *Runner) Accept(who caller.Identity, job Job, d *schedule.Definition) (notices []string, err error) {
	if err := job.check(); err != nil {
		return nil, err
	}
	a, err := lookUp(who.UID)
	if err != nil {
		return nil, err
	}
	d.Owner = a.ownerFor(who)
	if who, err = r.authorize(d.Owner, job); err != nil {
		return nil, err
	}
	sp := job.specFor("", "")
	if sp.Keep {
		return nil, errdefs.New(errdefs.InvalidArgument, "spec.keep", "each run has a sandbox of its own, which is torn down; keep files between runs in a volume")
	}
	if notices, err = r.manager.Admit(who, &sp); err != nil {
		return nil, err
	}
	pinned := pins{}
	if err := r.visitPaths(who, &sp, job, pinned.add); err != nil {
		return nil, err
	}
	d.Paths = pinned
	for field, asked := range sp.Credentials() {
		if asked.Secret.File == "" || asked.Login != nil {
			continue
		}
		if _, err := r.readValue(who, &sp, field+".secret.file", asked.Secret.File); err != nil {
			return nil, err
		}
	}
	if limit := r.manager.Config().Schedules.MaxRunTime; job.Command.Timeout > limit {
		notices = append(notices, fmt.Sprintf("a run is killed after %v, the operator's schedules.max_run_time, which is less than the timeout", limit))
	}
	_, err = r.readEnvFiles(who, &sp, job.EnvFromFiles)
	return notices, err
}

func (r *Runner) readEnvFiles(who caller.Identity, sp *spec.Spec, files map[string]string) (map[string]string, error) {
	values := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		value, err := r.readValue(who, sp, envFileField(name), path.Clean(files[name]))
		if err != nil {
			return nil, err
		}
		values[name] = value
	}
	return values, nil
}

// readValue reads a secret from a host file, with the owner's rights. Its errors quote nothing of the file.
func (r *Runner) readValue(who caller.Identity, sp *spec.Spec, field, file string) (value string, err error) {
	err = r.manager.WithPath(who, sp, field, func(opener *caller.Opener) error {
		content, _, err := opener.ReadFile(file, route.MaxSecretBytes)
		// Editors add a byte order mark and a final newline.
		value = strings.TrimSuffix(strings.TrimSuffix(strings.TrimPrefix(string(content), "\ufeff"), "\n"), "\r")
		switch {
		case err != nil:
			return err
		case value == "":
			return fmt.Errorf("%s is empty", file)
		case !utf8.ValidString(value) || strings.ContainsRune(value, 0):
			return fmt.Errorf("%s is not text in UTF-8", file)
		}
		return nil
	})
	return value, err
}
