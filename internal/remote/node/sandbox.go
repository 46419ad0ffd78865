package node

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/network"
	"github.com/cordon/cordon/internal/remote/template/guest"
)

// EnvdVersion is the version of E2B's in-sandbox daemon that cordon-api stands for. The SDK switches features on by it.
const EnvdVersion = "0.6.4"

const (
	recordAnnotation = "cordon-api/record"
	recordVersion    = 1
)

// Record is what cordon-api stores with a sandbox. It is a stored format.
type Record struct {
	Version int `json:"version"`
	// Seed gives the tokens. A fork has its parent's, and tokens of its own.
	Seed       string            `json:"seed"`
	TemplateID string            `json:"template"`
	Alias      string            `json:"alias,omitzero"`
	Metadata   map[string]string `json:"metadata,omitzero"`
	// User and Workdir are for the commands and files of a request that names none. An empty Workdir is the user's home.
	User    string         `json:"user"`
	Workdir string         `json:"workdir,omitzero"`
	Start   *guest.Startup `json:"start,omitzero"`
	// Internet is nil if the client did not say, which gives access.
	Internet *bool           `json:"internet,omitzero"`
	Network  network.Options `json:"network"`
	// Ceiling is a digest of the key's ceiling under which Network became the sandbox's policy. It is empty while they may differ.
	Ceiling string `json:"ceiling"`
	// Volumes has the key's own names for them.
	Volumes []VolumeMount `json:"volumes,omitzero"`
	// Timeout is the one that it was made with, and gets again when a request resumes it.
	Timeout   time.Duration `json:"timeout"`
	OnTimeout OnTimeout     `json:"on_timeout"`
	// AutoResume lets a request for its commands, files or ports resume it.
	AutoResume bool `json:"auto_resume,omitzero"`
	// Idempotency is a digest of the Idempotency-Key that it was made with, and Request one of that request.
	Idempotency string `json:"idempotency,omitzero"`
	Request     string `json:"request,omitzero"`
	// Unread has, for each command whose client has left or been cut off, where in stdout and stderr that was.
	Unread map[string][2]uint64 `json:"unread,omitzero"`
	// Unlisted marks one that works for the key, as in a build. It counts against the quota, and no request can name it.
	Unlisted bool `json:"unlisted,omitzero"`
}

// VolumeMount is a volume in a sandbox.
type VolumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

// OnTimeout is what happens to a sandbox when its time is up.
type OnTimeout string

// The values of OnTimeout.
const (
	Kill       OnTimeout = "kill"
	Pause      OnTimeout = "pause"
	PauseFiles OnTimeout = "pause-files"
)

func (r *Record) hasInternet() bool { return r.Internet == nil || *r.Internet }

func (r *Record) annotations() map[string]string {
	text, _ := json.Marshal(r) // It has only plain values.
	return map[string]string{recordAnnotation: string(text)}
}

// Sandbox is a sandbox at one moment. It is not to be changed.
type Sandbox struct {
	// ID is the one that clients know.
	ID string
	// Owner is its key's id.
	Owner  string
	Box    *client.Sandbox
	Info   *cordonv1.Sandbox
	Record Record
	// AccessToken opens its commands, files and ports, and TrafficToken only its ports.
	AccessToken, TrafficToken string

	entry *entry
}

// decode returns nil for a sandbox that has ended, or is not cordon-api's.
func (n *Node) decode(info *cordonv1.Sandbox) *Sandbox {
	switch info.GetState() {
	case cordonv1.SandboxState_SANDBOX_STATE_UNSPECIFIED, cordonv1.SandboxState_SANDBOX_STATE_ENDED, cordonv1.SandboxState_SANDBOX_STATE_FAILED:
		return nil
	}
	s := &Sandbox{ID: info.GetId() + n.Tag, Owner: info.GetLabels()[OwnerLabel], Box: n.Client.Sandbox(info.GetId()), Info: info}
	if s.Owner == "" {
		return nil
	}
	if err := json.Unmarshal([]byte(info.GetSpec().GetAnnotations()[recordAnnotation]), &s.Record); err != nil || s.Record.Version != recordVersion {
		n.Log.Warn("leaving a sandbox alone, since this release cannot read its record", "sandbox", info.GetId(), "version", s.Record.Version, "error", err)
		return nil
	}
	s.AccessToken, s.TrafficToken = s.token("access"), s.token("traffic")
	return s
}

func (s *Sandbox) token(purpose string) string {
	mac := hmac.New(sha256.New, []byte(s.Record.Seed))
	mac.Write([]byte(purpose + " " + s.Info.GetId()))
	return hex.EncodeToString(mac.Sum(nil))
}

// Paused reports whether it is frozen or stopped.
func (s *Sandbox) Paused() bool { return s.frozen() || s.stopped() }

// State returns E2B's word for its state.
func (s *Sandbox) State() string {
	if s.Paused() {
		return "paused"
	}
	return "running"
}

func (s *Sandbox) frozen() bool {
	return s.Info.GetState() == cordonv1.SandboxState_SANDBOX_STATE_PAUSED
}

func (s *Sandbox) stopped() bool {
	return s.Info.GetState() == cordonv1.SandboxState_SANDBOX_STATE_STOPPED
}

// EndTime is when its time is up.
func (s *Sandbox) EndTime() time.Time { return s.Info.GetSpec().GetLifetime().GetEndTime().AsTime() }

// SavesMemory reports whether its kernel can write its processes to disk, for a stop, a snapshot or a fork.
func (s *Sandbox) SavesMemory() bool { return savesMemory(s.Info.GetSpec()) }
