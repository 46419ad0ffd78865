// Package twoway keeps a sandbox's git directory and the host's in step, for the git mode sync. It
// runs in the git helper, as the sandbox's owner, and trusts nothing in the sandbox's directory.
//
// It works in rounds. A round compares each ref, index entry, stash and setting of both sides with
// the value on which they last agreed, and copies what only one side has changed. It writes under
// git's own locks, and only if the value is still the one that it read. Where both sides have changed
// a ref, the host's stands, and the sandbox's is kept beneath refs/cordon/.
//
// The agreed values are in a state file that the workload cannot reach. A round records there
// what it is about to write, so the next one can tell how far it got if it is killed.
package twoway

import (
	"errors"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// How long a round waits for each of git's locks: while a command runs, between commands, and in an export.
const (
	tickPatience     = 20 * time.Millisecond
	boundaryPatience = 500 * time.Millisecond
	exportPatience   = 2 * time.Second
)

// Serve runs a round for each gitmsg.Round that the supervisor sends. It returns nil at one that asks for an export.
func Serve(supervisor *ipc.Conn, jobs []handback.Job) error {
	// Submodules go first, so that a commit of theirs is on the host before one that names it.
	var followers []follower
	for _, job := range slices.Backward(jobs) {
		link, err := handback.Open(job)
		followers = append(followers, follower{job: job, link: link, failure: err, told: map[string]bool{}})
	}
	for synced := (gitmsg.Synced{}); ; {
		if err := supervisor.Send(gitmsg.Reply{Synced: &synced}); err != nil {
			return err
		}
		var round gitmsg.Round
		if _, err := supervisor.Recv(&round); err != nil || round.Export {
			return err
		}
		synced = gitmsg.Synced{}
		for i := range followers {
			if err := followers[i].step(round, &synced); err != nil {
				return err
			}
		}
	}
}

// follower runs the rounds of one repository for Serve.
type follower struct {
	job  handback.Job
	link *handback.Link
	pair *pair
	// failure is the error of the last round, which ended at failed.
	failure error
	failed  time.Time
	// deferred says that the last tick was passed over.
	deferred bool
	told     map[string]bool
}

// step runs a round if one is due, and adds what is new to synced. An error calls for a new helper.
func (f *follower) step(round gitmsg.Round, synced *gitmsg.Synced) error {
	if f.link != nil && f.isDue(round) {
		// An export runs rounds too, in a helper of its own.
		if f.pair == nil || f.pair.state.Stale() {
			f.pair, f.failure = openPair(f.link)
		}
		if f.pair != nil {
			if f.pair.patience = tickPatience; round.Boundary {
				f.pair.patience = boundaryPatience
			}
			f.failure = f.pair.settle()
		}
		f.failed = time.Now()
	}
	if errors.Is(f.failure, errReformatted) {
		return f.failure
	}
	if !round.Report {
		return nil
	}
	var notices []string
	if f.pair != nil {
		notices = f.pair.notices()
	}
	if f.failure != nil {
		notices = append(notices, f.job.Noticef("git is not in step with the sandbox's yet: %v", f.failure))
	}
	for _, text := range notices {
		if !f.told[text] && len(synced.Notices) < gitmsg.MaxSyncNotices {
			f.told[text], synced.Notices = true, append(synced.Notices, text)
			synced.Diverged = synced.Diverged || f.pair != nil && len(f.pair.state.Of(keptKind)) > 0
		}
	}
	return nil
}

func (f *follower) isDue(round gitmsg.Round) bool {
	const retryPause = 5 * time.Second
	retry := f.failure != nil && (round.Boundary || gitdir.IsPassing(f.failure) || time.Since(f.failed) > retryPause)
	if !retry && (f.failure != nil && f.pair == nil || f.pair != nil && !f.pair.watch.Changed()) {
		return false
	}
	// A git that holds the index has done half of its work, and so may one that has just written the
	// config, as git remote remove does. It gets one more tick to finish.
	const justNow = 100 * time.Millisecond
	f.deferred = !f.deferred && !round.Boundary && f.pair != nil &&
		(f.pair.sandbox.Own.Stamp("index.lock").Exists() || f.pair.host.Own.Stamp("index.lock").Exists() || f.pair.sandbox.Own.Stamp("config").Age() < justNow)
	return !f.deferred
}

// Run carries out a task on a repository that is kept in step. An export runs a round, and then hands
// back beneath refs/cordon/ whatever that could not carry.
func Run(job handback.Job) (*gitmsg.Result, error) {
	link, err := handback.Open(job)
	if err != nil {
		return nil, err
	}
	if job.Action != gitmsg.Export {
		if err := link.Repository().UnlockAll(link.Temporary()); err != nil {
			return nil, err
		}
		// A sandbox that waits for an apply has no rounds while it runs. This one shows it the host's stashes and unfinished rebase.
		var roundErr error
		if job.Action == gitmsg.Pin {
			roundErr = firstRound(link)
		}
		result, err := link.Run(nil)
		if err == nil && roundErr != nil {
			result.Notices = []string{job.Noticef("the sandbox may lack your stashes, or a merge or rebase in progress: %v", roundErr)}
		}
		if err == nil && job.Action == gitmsg.Preview {
			result.Notices = preview(link)
			result.Waiting = len(result.Notices)+len(result.Clones) > 0
		}
		if err == nil && job.Action == gitmsg.Forecast {
			result = &gitmsg.Result{Changes: forecast(link, result.Clones)}
		}
		return result, err
	}
	p, err := openPair(link)
	if err != nil {
		result, runErr := link.Run(nil)
		if runErr == nil {
			result.Notices = []string{job.Noticef("git could not be kept in step with the sandbox's to the end: %v", err)}
		}
		return result, runErr
	}
	p.patience = exportPatience
	result, roundErr := &gitmsg.Result{}, p.settle()
	// After a lock, all can still arrive in its proper place.
	if !gitdir.IsPassing(roundErr) {
		synced := &handback.Synced{Agreed: p.base, Stash: p.stashAgreed, Checkout: p.checkoutAgreed, Worktrees: p.agreedWorktrees()}
		if roundErr == nil && !job.Ended {
			synced.Seen = p.sandbox.refs
		}
		if result, err = link.Run(synced); err != nil {
			return nil, err
		}
	}
	if roundErr != nil && result.Problem == "" {
		result.Problem = gitmsg.OneLine(roundErr.Error())
	}
	result.Hooks = slices.DeleteFunc(result.Hooks, p.isHostsHook)
	result.Notices = slices.Concat(p.summary(), p.leftBehind(), p.notices())
	result.Notices = result.Notices[:min(len(result.Notices), gitmsg.MaxSyncNotices)]
	return result, nil
}

func firstRound(link *handback.Link) error {
	p, err := openPair(link)
	if err != nil {
		return err
	}
	return p.settle()
}
