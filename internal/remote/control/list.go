package control

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/web"
)

func (s *Service) list(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	if err := web.OnlyParameters(r, "metadata", "state", "startedAfter", "template", "order", "limit", "nextToken"); err != nil {
		return err
	}
	wanted, err := parseFilter(r.URL.Query())
	if err != nil {
		return err
	}
	sandboxes, err := s.Node.List(r.Context(), key)
	if err != nil {
		return err
	}
	var summaries []summary
	for _, sandbox := range sandboxes {
		if summary := s.summaryOf(sandbox); wanted.matches(summary) {
			summaries = append(summaries, summary)
		}
	}
	page, err := web.Page(w, r, summaries, func(s summary) string { return web.Position(s.StartedAt, s.SandboxID) })
	if err != nil {
		return err
	}
	return web.Reply(w, http.StatusOK, page)
}

// filter is what a list asks for. Its zero value matches every sandbox.
type filter struct {
	metadata     map[string]string
	states       []string
	startedAfter time.Time
	template     string
}

func parseFilter(query url.Values) (f filter, err error) {
	f.template = query.Get("template")
	f.states = strings.FieldsFunc(strings.Join(query["state"], ","), func(r rune) bool { return r == ',' })
	for _, state := range f.states {
		if state != "running" && state != "paused" {
			return f, web.Invalid("state must be running or paused, not %.32q", state)
		}
	}
	if query.Has("startedAfter") {
		if f.startedAfter, err = time.Parse(time.RFC3339, query.Get("startedAfter")); err != nil {
			return f, web.Invalid("startedAfter must be a time such as 2030-01-02T15:04:05Z")
		}
	}
	if f.metadata, err = parseMetadata(query.Get("metadata")); err != nil {
		return f, web.Invalid("metadata must be a URL-encoded query: %v", err)
	}
	return f, nil
}

// parseMetadata reads a query whose names and values the SDK has each escaped once more.
func parseMetadata(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	metadata := map[string]string{}
	for escaped, values := range pairs {
		name, nameErr := url.PathUnescape(escaped)
		value, valueErr := url.PathUnescape(values[0])
		metadata[name], err = value, errors.Join(err, nameErr, valueErr)
	}
	return metadata, err
}

func (f filter) matches(s summary) bool {
	for name, value := range f.metadata {
		if has, ok := s.Metadata[name]; !ok || has != value {
			return false
		}
	}
	return (len(f.states) == 0 || slices.Contains(f.states, s.State)) && !s.StartedAt.Before(f.startedAfter) &&
		(f.template == "" || f.template == s.TemplateID || f.template == s.Alias)
}
