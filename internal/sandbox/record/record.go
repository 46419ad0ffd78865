// Package record is the format of a sandbox's own entries in the keeper, and their
// migration from earlier releases. It needs no privilege.
package record

import (
	"fmt"
	"maps"
	"net/netip"
	"path"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
)

// The sandbox's own records in its bucket. The version of the first covers the bucket
// as a whole: see Migrate.
var (
	Requests = keeper.Record[Request]{Name: "launch", Version: 2}
	Statuses = keeper.Record[Status]{Name: "status", Version: 1}
	// Updates has the settings that have replaced those of the request's spec, if any have.
	Updates = keeper.Record[spec.Settings]{Name: "updated", Version: 1}
	// Launches is the last that a launch writes, so it says that the launch succeeded.
	Launches = keeper.Record[Launched]{Name: "launched", Version: 1}
)

// The other entries, and the parts of the bucket that others fill.
const (
	// SocketEntry has only a descriptor: the directory of the broker's socket.
	SocketEntry = "socket"
	// CursorEntries is followed by the name of a Watch, and has the last sequence that it has seen.
	CursorEntries = "cursor/"

	CommandsBucket = "commands"
	EventsBucket   = "events"
	NetworkBucket  = "network"
	RoutesBucket   = "routes"
)

// Request is what was asked for.
type Request struct {
	Owner   caller.Identity `json:"owner"`
	Spec    spec.Spec       `json:"spec"`
	Network policy.Request  `json:"request"`
	Created time.Time       `json:"created"`
	// Restarted is when this run of a kept sandbox began, unless it is the first.
	Restarted   time.Time `json:"restarted,omitzero"`
	RequestID   string    `json:"request_id,omitempty"`
	Fingerprint []byte    `json:"fingerprint,omitempty"`
}

// Launched is what the launch has made of the request, beside the instance and the network.
type Launched struct {
	Account backend.Account `json:"account"`
	// Env has variables that commands need in this root.
	Env map[string]string `json:"env,omitempty"`
	// NetnsCookie identifies the sandbox's network namespace.
	NetnsCookie uint64 `json:"netns_cookie"`
	// StandIns is the operator's stand-in range as it was at the launch.
	StandIns netip.Prefix `json:"stand_ins"`
	// Image is the digest of the image that the sandbox holds.
	Image string `json:"image,omitempty"`
	// ImageEnv is the image's environment. ImageDir, unless empty, is its working directory, where commands start.
	ImageEnv map[string]string `json:"image_env,omitempty"`
	ImageDir string            `json:"image_dir,omitempty"`
	// Earlier has the counters of a kept sandbox's earlier runs.
	Earlier egress.Counters `json:"earlier,omitzero"`
	// PlanTime is backend.Plan.Time.
	PlanTime int64 `json:"plan_time,omitempty"`
	// Trees are the host's directories, in the guard's order.
	Trees []HostTree `json:"trees,omitempty"`
	// Hold has the patterns that are added to the guard's list, and Hidden each name of a hidden file.
	Hold   []string `json:"hold,omitempty"`
	Hidden []string `json:"hidden,omitempty"`
}

// Resolve is sp.Inside, but a relative path starts at ImageDir if there is one.
func (l *Launched) Resolve(sp *spec.Spec, name string) string {
	if l.ImageDir != "" && !path.IsAbs(name) {
		return path.Join(l.ImageDir, name)
	}
	return sp.Inside(name)
}

// BaseEnvironment returns the variables that a command has before those that the launch, the spec or the command add.
func (l *Launched) BaseEnvironment(sp *spec.Spec, c spec.Command) map[string]string {
	env := map[string]string{"PATH": spec.DefaultPath, "HOME": l.Account.Home, "USER": l.Account.Name, "LANG": "C.UTF-8"}
	maps.Copy(env, l.ImageEnv)
	if c.User != "" {
		// Init adds that user's.
		delete(env, "HOME")
		delete(env, "USER")
	}
	if c.Terminal != nil {
		env["TERM"] = "xterm-256color"
	}
	if sp.HasBroker() {
		env["CORDON_BROKER_URL"] = fmt.Sprintf("http://127.0.0.1:%d", egress.BrokerPort)
	}
	return env
}

// HostTree is a directory of the host's that the sandbox is shown.
type HostTree struct {
	guardmsg.Tree
	// Named is the source as the spec has it.
	Named     string               `json:"named"`
	Directory changesmsg.Directory `json:"directory"`
}

// Status is what has happened to a sandbox since it was asked for.
type Status struct {
	Notices []string `json:"notices,omitempty"`
	// Advice is the advice in Notices.
	Advice []advice.Advice `json:"advice,omitempty"`
	Paused bool            `json:"paused,omitempty"`
	// IdleSince is zero while the sandbox is busy, or has no idle timeout.
	IdleSince time.Time `json:"idle_since,omitzero"`
	Ending    *Ending   `json:"ending,omitempty"`
	// Counters are the final ones. Once they are here, the network is of no more use.
	Counters *egress.Counters `json:"counters,omitempty"`
	// Ended is when nothing was left but the bucket.
	Ended time.Time `json:"ended,omitzero"`
	// Forgotten says that only the sandbox's events are to be shown.
	Forgotten bool `json:"forgotten,omitempty"`
}

// Ending is why a sandbox ends.
type Ending struct {
	Reason  events.Reason   `json:"reason"`
	Message string          `json:"message"`
	Advice  []advice.Advice `json:"advice,omitempty"`
	// Suspended says that the processes are saved, and will never run again.
	Suspended bool `json:"suspended,omitempty"`
}

func (e *Ending) Error() string { return e.Message }
func (e *Ending) Unwrap() error { return advice.Message{Text: e.Message, Advice: e.Advice} }

// ClearRun deletes what a stopped sandbox's last run has left in its bucket, but for its events and its request.
func ClearRun(b *keeper.Bucket) {
	Launches.Delete(b)
	for _, name := range b.Names("") {
		if name != Requests.Name && !strings.HasPrefix(name, EventsBucket+"/") && !strings.HasPrefix(name, CursorEntries) {
			b.Delete(name)
		}
	}
}
