// Package spec says what a caller may ask for, and reports everything that is
// wrong with a request before the first system call. It is pure. The API's
// proto files document each field.
package spec

import (
	"cmp"
	"maps"
	"math"
	"regexp"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Bounds on a request.
const (
	MinMemoryBytes = 4 << 20
	MaxPids        = 1 << 22
	MinCPUs        = 0.01
	MaxCPUs        = 1 << 20
)

var (
	namePattern  = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)
	labelPattern = regexp.MustCompile(`^[A-Za-z0-9._/-]+$`)
)

// Spec is what a sandbox is asked to be.
//
// The JSON names in Spec and its parts are stored in the keeper, and never change. The
// server also copies each field to and from the API's field of that name.
type Spec struct {
	Name      string            `json:"Name"`
	Labels    map[string]string `json:"Labels"`
	Workspace Workspace         `json:"Workspace"`
	Mounts    []Mount           `json:"Mounts"`
	Network   Network           `json:"Network"`
	// Broker is "unix:PATH", "HOST:PORT" or empty.
	Broker   string            `json:"Broker"`
	Limits   Limits            `json:"Limits"`
	Env      map[string]string `json:"Env"`
	User     *User             `json:"User"`
	Lifetime Lifetime          `json:"Lifetime"`
	// FullFilesystem shows all of the host's files, read-only.
	FullFilesystem bool     `json:"FullFilesystem"`
	Hide           []string `json:"Hide"`
	Protect        []string `json:"Protect"`
	Tmpfs          []Tmpfs  `json:"Tmpfs"`
	Layout         Layout   `json:"Layout"`
	Image          *Image   `json:"Image"`
	Routes         []Route  `json:"Routes"`
	// Unguarded lets commands write every file in the writable mounts, with no review.
	Unguarded bool `json:"Unguarded"`
	// Hold has patterns of further files whose changes the guard holds for review.
	Hold []string `json:"Hold"`
	// Secrets are used at their hosts' real addresses. They have Hosts in place of a URL.
	Secrets []Route       `json:"Secrets"`
	Volumes []VolumeMount `json:"Volumes"`
	// Publish is for the client to carry out, and must be empty here.
	Publish []string `json:"Publish,omitempty"`
	// Nested lets commands make namespaces and mounts.
	Nested    bool      `json:"Nested,omitempty"`
	Isolation Isolation `json:"Isolation,omitempty"`

	Keep         bool   `json:"Keep,omitempty"`
	DiskBytes    uint64 `json:"DiskBytes,omitempty"`
	FromSnapshot string `json:"FromSnapshot,omitempty"`
	// FilesOnly leaves out the processes of that snapshot.
	FilesOnly    bool   `json:"FilesOnly,omitempty"`
	MaxDiskBytes uint64 `json:"MaxDiskBytes,omitempty"`
	// Annotations are the client's own. They may hold its secrets.
	Annotations map[string]string `json:"Annotations,omitempty"`
}

// Limits bound a sandbox's commands together. Zero leaves the choice to the operator.
type Limits struct {
	MemoryBytes uint64  `json:"MemoryBytes"`
	Pids        uint32  `json:"Pids"`
	CPUs        float64 `json:"CPUs"`
}

// User is an identity on the host.
type User struct {
	UID uint32  `json:"UID"`
	GID *uint32 `json:"GID"`
}

// Normalize makes s canonical and fills in its fixed defaults. It returns what
// the caller should know about how s was read, and every problem in it.
func (s *Spec) Normalize() (notices []string, err error) {
	var problems errdefs.Problems
	if s.Name != "" {
		CheckName(&problems, "spec.name", s.Name)
	}
	s.Settings().Metadata.Check(&problems, "spec.")
	s.normalizeMounts(&problems)
	s.normalizeImage(&problems)
	s.checkIsolation(&problems)
	s.keepHostUnwritten(&problems)
	if s.DiskBytes != 0 {
		CheckVolumeSize(&problems, "spec.disk_bytes", s.DiskBytes)
	}
	if s.MaxDiskBytes != 0 {
		if CheckVolumeSize(&problems, "spec.max_disk_bytes", s.MaxDiskBytes); !s.Keep || s.DiskBytes != 0 {
			problems.Addf("spec.max_disk_bytes", "it bounds the disk of a kept sandbox that has no disk_bytes; give keep, and only one of the two")
		}
	}
	if s.FromSnapshot != "" {
		CheckName(&problems, "spec.from_snapshot", s.FromSnapshot)
	} else if s.FilesOnly {
		problems.Addf("spec.files_only", "it applies only to a launch from a snapshot")
	}
	notices = s.Network.normalize(&problems, len(s.Secrets) > 0)
	if len(s.Publish) > 0 {
		problems.Addf("spec.publish", "only a client that stays with its sandbox can publish ports; leave this out, and forward them after the launch")
	}
	s.normalizeBroker(&problems)
	s.normalizeRoutes(&problems)
	s.normalizeSecrets(&problems)
	s.Limits.Check(&problems, "spec.limits")
	checkEnv(&problems, "spec.env", s.Env)
	// The kernel reads the largest id as "leave unchanged", which would be root.
	if s.User != nil && (s.User.UID == math.MaxUint32 || s.User.GID != nil && *s.User.GID == math.MaxUint32) {
		problems.Addf("spec.user", "%d is not a valid id", uint32(math.MaxUint32))
	}
	s.Lifetime.check(&problems, "spec.lifetime")
	return notices, problems.Err()
}

// HasDisk reports whether the sandbox's own files are on a disk, and not in memory.
func (s *Spec) HasDisk() bool { return s.Keep || s.DiskBytes != 0 }

// Or returns l with each zero field taken from defaults.
func (l Limits) Or(defaults Limits) Limits {
	return Limits{cmp.Or(l.MemoryBytes, defaults.MemoryBytes), cmp.Or(l.Pids, defaults.Pids), cmp.Or(l.CPUs, defaults.CPUs)}
}

// Check adds a problem for each limit that the kernel could not enforce.
func (l Limits) Check(problems *errdefs.Problems, field string) {
	if l.MemoryBytes != 0 && (l.MemoryBytes < MinMemoryBytes || l.MemoryBytes > maxBytes) {
		problems.Addf(field+".memory_bytes", "%d bytes: give at least 4MiB and at most 4EiB", l.MemoryBytes)
	}
	if l.Pids > MaxPids {
		problems.Addf(field+".pids", "%d: the kernel allows at most %d", l.Pids, MaxPids)
	}
	// Written so that NaN fails too.
	if inRange := l.CPUs >= MinCPUs && l.CPUs <= MaxCPUs; l.CPUs != 0 && !inRange {
		problems.Addf(field+".cpus", "%v: give a number from %v to %d", l.CPUs, MinCPUs, MaxCPUs)
	}
}

// CheckName adds a problem if name is not a valid name for a sandbox, route, skill, schedule or volume.
func CheckName(problems *errdefs.Problems, field, name string) {
	if len(name) > 63 || !namePattern.MatchString(name) {
		problems.Addf(field, "%.80q: use at most 63 letters, digits, '.', '_' or '-', starting with a letter or digit", name)
	}
}

func checkDuration(problems *errdefs.Problems, field string, d time.Duration) {
	if d < 0 {
		problems.Addf(field, "%v is negative", d)
	}
}

// namesOnly returns a copy of variables or headers in which each value is empty.
func namesOnly(values map[string]string) map[string]string {
	names := maps.Clone(values)
	for name := range names {
		names[name] = ""
	}
	return names
}

// ForgetValues drops the values of variables and of header rules, which may be secrets.
func (s *Spec) ForgetValues() {
	s.Env, s.Secrets = namesOnly(s.Env), slices.Clone(s.Secrets)
	for i := range s.Secrets {
		s.Secrets[i].Headers = namesOnly(s.Secrets[i].Headers)
	}
}
