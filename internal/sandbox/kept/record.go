package kept

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/routes"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// Record is all that is needed to start a sandbox again, or to fork it. It has no secret's token.
type Record struct {
	Version int    `json:"version"`
	Owner   uint32 `json:"owner_uid"`
	// Spec is as it was admitted, with the rules and the secrets as they have been changed since.
	Spec spec.Spec `json:"spec"`
	// OwnRules says that the spec's allow rules are complete: those that its secrets imply are among them, or were revoked.
	OwnRules bool      `json:"own_rules,omitempty"`
	Base     Base      `json:"base"`
	Created  time.Time `json:"created"`
	// Run counts the starts after the first, those that failed included.
	Run      int             `json:"run,omitempty"`
	Counters egress.Counters `json:"counters"`
	// Paused says that the latest run is paused, or was at its end.
	Paused bool `json:"paused,omitempty"`
	// Status says how the last run ended. It is zero if that was not recorded.
	Status record.Status `json:"status,omitzero"`
}

// clone returns a copy that shares nothing, and has no secret's value.
func clone[T any](value T) (copied T) {
	text, _ := json.Marshal(value) // These types have no values that JSON lacks.
	_ = json.Unmarshal(text, &copied)
	return copied
}

// Record returns the record, which is not to be changed, and whether there is one. d may be nil.
func (d *Disk) Record() (Record, bool) {
	if d == nil {
		return Record{}, false
	}
	d.recordMu.Lock()
	defer d.recordMu.Unlock()
	if d.record == nil {
		return Record{}, false
	}
	return *d.record, true
}

// IsKept reports whether the sandbox outlasts its run. d may be nil.
func (d *Disk) IsKept() bool {
	r, _ := d.Record()
	return r.Spec.Keep
}

// Keep writes the record of a sandbox that is about to run. From then on only Remove deletes a kept one's files.
func (d *Disk) Keep(r Record) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	r.Version, r.Owner, r.Base = version, d.owner, d.base
	// These belong to one run.
	r.Status, r.Paused, r.Spec.Lifetime.EndsWithClient, r.Spec.Workspace.Journal = record.Status{}, false, false, ""
	takeReserve(d.mount)
	if _, has := d.Record(); has {
		return d.Update(func(old *Record) { *old = clone(r) })
	}
	d.recordMu.Lock()
	defer d.recordMu.Unlock()
	// Or a power failure could leave a record without a filesystem.
	err := disk.SyncFilesystem(disk.Within(d.mount, "."))
	if err == nil {
		err = d.commit(r)
	}
	if err == nil {
		d.record = new(clone(r))
	}
	return err
}

// Update changes the record, if there is one. It writes nothing if nothing has changed. d may be nil.
func (d *Disk) Update(change func(*Record)) error {
	if d == nil {
		return nil
	}
	d.recordMu.Lock()
	defer d.recordMu.Unlock()
	if d.record == nil {
		return nil
	}
	r := clone(*d.record)
	change(&r)
	if r = clone(r); reflect.DeepEqual(r, *d.record) {
		return nil
	} else if err := state.CommitAgain(d.path, r); err != nil {
		return fmt.Errorf("save the record of sandbox %s: %w", d.ID, err)
	}
	d.record = &r
	d.setTenant(r.Spec.Labels)
	return nil
}

// saveCountersEvery bounds the traffic of a running command that a power failure leaves uncounted.
const saveCountersEvery = 10 * time.Second

// FollowCounters records a kept sandbox's counters at each prompt, and now and then, until
// life ends. wait returns after that. d may be nil.
func (d *Disk) FollowCounters(life context.Context, prompt <-chan struct{}, read func() (egress.Counters, error)) (wait func()) {
	var running sync.WaitGroup
	if stored, _ := d.Record(); stored.Spec.Keep {
		running.Go(func() {
			for saved := stored.Counters; life.Err() == nil; {
				select {
				case <-life.Done():
				case <-prompt:
				case <-time.After(saveCountersEvery):
				}
				if now, err := read(); err == nil && !reflect.DeepEqual(now, saved) && d.Update(func(r *Record) { r.Counters = now }) == nil {
					saved = now
				}
			}
		})
	}
	return running.Wait
}

// SetSettings records a sandbox's new labels, annotations and lifetime. d may be nil.
func (d *Disk) SetSettings(to spec.Settings) error {
	to.Lifetime.EndsWithClient = false // It belongs to one run.
	return d.Update(func(r *Record) { r.Spec.SetSettings(to) })
}

// EndsWhileStopped reports whether a sandbox that has stopped for a reason is to be torn down at its end
// time. One that a caller had stopped or paused is not, and a start that failed changes nothing about that.
func (d *Disk) EndsWhileStopped(why events.Reason) bool {
	r, _ := d.Record()
	return r.Spec.Lifetime.EndAction == spec.EndByTeardown && !r.Paused && why != events.StopAsked && why != events.LaunchFailed
}

// Begin takes the spec of a launch that goes on from the record, once that has been admitted. It
// takes back the rules that the spec's secrets imply, if the record has all of its own.
func (r *Record) Begin(sp *spec.Spec) {
	if n := &sp.Network; r.OwnRules {
		n.Request.Allow = n.Request.Allow[:len(n.Allow)]
	}
	if sp.HasDisk() {
		r.Spec = clone(*sp)
	}
}

// SetRules records the caller's own rules. Temporary grants end with the run.
func (r *Record) SetRules(rules egress.Rules) {
	if rules.Mode == policy.None {
		return
	}
	n := &r.Spec.Network
	n.Mode, n.Allow, n.Deny, n.AllowPrivate, r.OwnRules = &rules.Mode, nil, nil, rules.AllowPrivate, true
	for _, rule := range rules.Allow {
		if !rule.Operator && rule.Expires.IsZero() {
			n.Allow = append(n.Allow, rule.Rule)
		}
	}
	for _, rule := range rules.Deny {
		if !rule.Operator {
			n.Deny = append(n.Deny, rule.Rule)
		}
	}
}

// A SecretsChange is what a caller has just done to a sandbox's secrets.
type SecretsChange struct {
	// Asked have been added, or given new sources. GitPush has the patterns added.
	Asked   []spec.Route
	GitPush []string
	// Replace says that Asked take the place of those with the same names.
	Replace bool
}

// SetSecrets records the secrets as they stand in current, after a change.
//
// A placeholder stays the same from run to run, since the sandbox's files may have it. A variable
// that holds one of the secrets is left out.
func (r *Record) SetSecrets(current []route.Route, change SecretsChange) {
	*r = clone(*r)
	sp := &r.Spec
	sp.Secrets = slices.DeleteFunc(sp.Secrets, func(old spec.Route) bool {
		return change.Replace && old.Git == nil && !slices.ContainsFunc(current, func(r route.Route) bool { return r.Name == old.Name })
	})
	for _, added := range change.Asked {
		found := false
		for _, old := range sp.Credentials() {
			if old.Name == added.Name || old.Variable != "" && old.Variable == added.Variable {
				if added.Secret == (spec.Secret{Value: routes.KeptToken}) {
					added.Secret = old.Secret
				}
				if found, old.Secret = true, added.Secret; added.Git != nil || len(added.Headers) > 0 || change.Replace {
					*old = added
				}
			}
		}
		if !found {
			sp.Secrets = append(sp.Secrets, added)
		}
	}
	for i := range sp.Secrets {
		secret := &sp.Secrets[i]
		at := slices.IndexFunc(current, func(r route.Route) bool { return r.Name == secret.Name })
		if at < 0 || secret.Login != nil || secret.Git != nil {
			continue
		}
		secret.Placeholder = current[at].Placeholder
		if rules := current[at].Rules; !current[at].Operator && !slices.Equal(secret.Rules, rules) {
			secret.Hosts, secret.Scope, secret.Rules = nil, scope.Scope{}, rules
			for _, rule := range rules {
				secret.Hosts = append(secret.Hosts, rule.String())
			}
		}
	}
	sp.Network.GitPush = slices.Compact(slices.Sorted(slices.Values(slices.Concat(sp.Network.GitPush, change.GitPush))))
	maps.DeleteFunc(sp.Env, func(_, value string) bool { return routes.Redact(value, current) != value })
	*r = clone(*r)
}

// Given is what a caller adds to a record at a start or a fork.
type Given struct {
	// DiskBytes, unless 0, is the size that the disk is to grow to.
	DiskBytes uint64
	// Secrets replace the sources of the routes and secrets of those names.
	Secrets map[string]spec.Secret
	// Remotes replace the secrets for git remotes that have the same names, or are added.
	Remotes []spec.Route
	Update  spec.Update
	// Network, unless nil, replaces the sandbox's.
	Network *spec.Network
	// FilesOnly leaves out the sandbox's processes.
	FilesOnly bool
}

// SpecWith returns the spec of a start or a fork of the sandbox with an id. running are its secrets, if it still has them.
func (r Record) SpecWith(id string, given Given, running []route.Route) (spec.Spec, error) {
	sp := clone(r.Spec)
	settings, err := given.Update.Apply(sp.Settings())
	if err == nil && given.Update.Lifetime == nil {
		err = sp.Lifetime.CheckNotPassed(time.Now(), id)
	}
	if sp.SetSettings(settings); err != nil {
		return sp, err
	}
	if given.Network != nil {
		sp.Network = *given.Network
	}
	var problems errdefs.Problems
	if given.DiskBytes != 0 {
		if sp.DiskBytes, sp.MaxDiskBytes = given.DiskBytes, 0; sp.DiskBytes < r.Spec.DiskBytes {
			problems.Addf("disk_bytes", "a disk cannot shrink; save a snapshot, and launch from that")
		}
	}
	unused := maps.Clone(given.Secrets)
	for _, asked := range sp.Credentials() {
		source, isGiven := given.Secrets[asked.Name]
		at := slices.IndexFunc(running, func(r route.Route) bool { return r.Name == asked.Name })
		switch delete(unused, asked.Name); {
		case isGiven:
			asked.Secret = source
		case asked.Secret.File != "" || asked.Secret.Operator != "" || asked.Login != nil || len(asked.Headers) > 0:
		case at >= 0:
			asked.Secret.Value = running[at].Secret
		case asked.Git != nil:
			asked.Secret = spec.Secret{}
		default:
			problems.Addf("secrets", "the secret %s came from the client, and is never stored; give it again", asked.Name)
		}
	}
	for name := range unused {
		problems.Addf("secrets", "the sandbox has no route or secret named %.80q", name)
	}
	for _, remote := range given.Remotes {
		if remote.Git == nil {
			problems.Addf("remotes", "the secret %.80q is not for a git remote", remote.Name)
		}
		sp.Secrets = append(slices.DeleteFunc(sp.Secrets, func(old spec.Route) bool { return old.Git != nil && old.Name == remote.Name }), remote)
	}
	return sp, problems.Err()
}

// ForFork returns the record from which a fork of the sandbox starts.
func (r Record) ForFork() Record {
	r = clone(Record{Spec: r.Spec, OwnRules: r.OwnRules})
	r.Spec.Name = ""
	if w := &r.Spec.Workspace; w.Source != "" && !w.ReadOnly {
		if w.CopyOnWrite = true; w.Git == spec.GitShared {
			w.Git = spec.GitSync
		}
	}
	return r
}
