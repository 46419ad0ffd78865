package control

import (
	"context"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/cordon/cordon/internal/remote/network"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// identity is in every answer about a sandbox.
type identity struct {
	SandboxID  string `json:"sandboxID"`
	TemplateID string `json:"templateID"`
	Alias      string `json:"alias,omitzero"`
	// ClientID is required by the protocol, and no client uses it.
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	Domain      string `json:"domain,omitzero"`
}

// access is what a client needs to use a sandbox.
type access struct {
	identity
	EnvdAccessToken    string `json:"envdAccessToken"`
	TrafficAccessToken string `json:"trafficAccessToken"`
}

// summary is a sandbox in a list.
type summary struct {
	identity
	State        string             `json:"state"`
	StartedAt    time.Time          `json:"startedAt"`
	EndAt        time.Time          `json:"endAt"`
	CPUCount     int                `json:"cpuCount"`
	MemoryMB     uint64             `json:"memoryMB"`
	DiskSizeMB   uint64             `json:"diskSizeMB"`
	Metadata     map[string]string  `json:"metadata,omitzero"`
	VolumeMounts []node.VolumeMount `json:"volumeMounts,omitzero"`
}

type lifecycle struct {
	OnTimeout  node.OnTimeout `json:"onTimeout"`
	AutoResume bool           `json:"autoResume"`
}

func (s *Service) identityOf(sandbox *node.Sandbox) identity {
	return identity{
		SandboxID: sandbox.ID, TemplateID: sandbox.Record.TemplateID, Alias: sandbox.Record.Alias,
		EnvdVersion: node.EnvdVersion, Domain: s.Node.Domain,
	}
}

func (s *Service) accessTo(sandbox *node.Sandbox) access {
	return access{s.identityOf(sandbox), sandbox.AccessToken, sandbox.TrafficToken}
}

func cpuCount(sandbox *node.Sandbox) int {
	return int(math.Ceil(sandbox.Info.GetSpec().GetLimits().GetCpus()))
}

func (s *Service) summaryOf(sandbox *node.Sandbox) summary {
	spec := sandbox.Info.GetSpec()
	return summary{
		identity: s.identityOf(sandbox), State: sandbox.State(), StartedAt: sandbox.Info.GetCreateTime().AsTime(), EndAt: sandbox.EndTime(),
		CPUCount: cpuCount(sandbox), MemoryMB: spec.GetLimits().GetMemoryBytes() >> 20, DiskSizeMB: spec.GetMaxDiskBytes() >> 20,
		Metadata: sandbox.Record.Metadata, VolumeMounts: sandbox.Record.Volumes,
	}
}

func (s *Service) info(_ context.Context, c call) error {
	record := c.sandbox.Record
	life := lifecycle{record.OnTimeout, record.AutoResume}
	if life.OnTimeout == node.PauseFiles {
		life.OnTimeout = node.Pause
	}
	return web.Reply(c.w, http.StatusOK, struct {
		summary
		EnvdAccessToken string          `json:"envdAccessToken"`
		Internet        *bool           `json:"allowInternetAccess,omitzero"`
		Network         network.Options `json:"network"`
		Lifecycle       lifecycle       `json:"lifecycle"`
	}{s.summaryOf(c.sandbox), c.sandbox.AccessToken, record.Internet, record.Network, life})
}

type metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       uint64    `json:"memUsed"`
	MemTotal      uint64    `json:"memTotal"`
	MemCache      uint64    `json:"memCache"`
	DiskUsed      uint64    `json:"diskUsed"`
	DiskTotal     uint64    `json:"diskTotal"`
}

func metrics(ctx context.Context, c call) error {
	if err := web.OnlyParameters(c.r, "start", "end"); err != nil {
		return err
	}
	bounds := map[string]int64{"start": 0, "end": math.MaxInt64}
	for name, values := range c.r.URL.Query() {
		var err error
		if bounds[name], err = strconv.ParseInt(values[0], 10, 64); err != nil {
			return web.Invalid("%s must be a number of seconds since 1970", name)
		}
	}
	samples, err := c.sandbox.Usage(ctx)
	if err != nil {
		return err
	}
	answer := []metric{}
	for _, s := range samples {
		// The SDK rounds its bounds to the nearest second.
		if at := s.Time.Round(time.Second).Unix(); bounds["start"] <= at && at <= bounds["end"] {
			answer = append(answer, metric{
				Timestamp: s.Time.UTC(), TimestampUnix: at, CPUCount: cpuCount(c.sandbox), CPUUsedPct: s.CPUPercent,
				MemUsed: s.Memory - min(s.Memory, s.PageCache), MemCache: s.PageCache, MemTotal: c.sandbox.Info.GetSpec().GetLimits().GetMemoryBytes(),
				DiskUsed: s.DiskUsed, DiskTotal: s.DiskTotal,
			})
		}
	}
	return web.Reply(c.w, http.StatusOK, answer)
}
