package fleet

import (
	"net/http"
	"strings"

	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// routeForwarded is the route in the metrics of a request that another node has served.
	routeForwarded = "forwarded"
	// maxSearches bounds what clients without a key can make all the nodes do.
	maxSearches = 16
)

// ServeHTTP serves a client's request, on whichever nodes it concerns.
func (f *Fleet) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if id, ok := f.local.SandboxOf(r); ok {
		f.toOwner(w, r, id)
	} else if id := idInPath(r.URL.Path); id != "" {
		f.toOwner(w, r, id)
	} else if serve := f.fleetWide(r); serve != nil {
		serve.ServeHTTP(w, r)
	} else {
		f.serveHere(w, r)
	}
}

// idInPath returns the id of the sandbox, volume or build that a control call is about, or "".
func idInPath(path string) string {
	parts := strings.Split(strings.TrimPrefix(strings.TrimPrefix(path, "/v2"), "/"), "/")
	switch kind := parts[0]; {
	case len(parts) >= 2 && (kind == "sandboxes" || kind == "volumes" || kind == "volumecontent"):
		return parts[1]
	case len(parts) >= 4 && kind == "templates" && parts[2] == "builds":
		return parts[3]
	case len(parts) >= 4 && kind == "templates" && parts[2] == "files":
		return parts[1]
	}
	return ""
}

// fleetWide returns the handler of a call that names no node, or nil if any node can serve it alone.
func (f *Fleet) fleetWide(r *http.Request) web.Handler {
	switch call := r.Method + " " + r.URL.Path; {
	case call == "POST /sandboxes", call == "POST /v2/sandboxes":
		return f.create
	case call == "POST /v3/templates":
		return f.requestBuild
	case call == "GET /v2/sandboxes", call == "GET /snapshots":
		return f.listPage
	case call == "GET /volumes":
		return f.listVolumes
	case call == "POST /volumes":
		return f.createVolume
	case strings.HasPrefix(call, "DELETE /templates/"):
		return f.deleteEverywhere
	case f.local.IsSigned(r):
		return f.serveSigned
	}
	return nil
}

func (f *Fleet) toOwner(w http.ResponseWriter, r *http.Request, id string) {
	if tag := tagOf(id); tag == "" {
		f.serveHere(w, r) // Every node refuses it alike.
	} else if owner := f.member(tag); owner != nil {
		f.forward(w, r, owner)
	} else {
		web.NoteOf(r).Route = routeForwarded
		fail(w, r, unknownNode(id))
	}
}

// serveSigned finds the node of a signed URL, which names no sandbox.
func (f *Fleet) serveSigned(w http.ResponseWriter, r *http.Request) error {
	select {
	case f.searches <- struct{}{}:
	case <-r.Context().Done():
		return r.Context().Err()
	}
	owner, missing := f.claimant(r, askSigned)
	<-f.searches
	switch {
	case owner != nil:
		f.forward(w, r, owner)
	case missing != nil:
		return incomplete("cannot check the URL's signature", missing)
	default:
		f.serveHere(w, r)
	}
	return nil
}

// deleteEverywhere has every node drop its copy of a template or a snapshot. It succeeds if one had it.
func (f *Fleet) deleteEverywhere(w http.ResponseWriter, r *http.Request) error {
	_, body, err := f.admit(w, r)
	if err != nil {
		return err
	}
	best := f.self.call(r, body, "")
	if !best.refused() || best.status == http.StatusNotFound {
		for a := range f.callOthers(r, body, "") {
			if a.ok() {
				best = a
			}
		}
	}
	best.send(w, r)
	return nil
}

// admit checks a control call's key, and reads its body.
func (f *Fleet) admit(w http.ResponseWriter, r *http.Request) (key string, body []byte, err error) {
	if key, err = f.local.Admit(r); err == nil {
		body, err = web.ReadJSON(w, r)
	}
	return key, body, err
}
