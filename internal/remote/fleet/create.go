package fleet

import (
	"encoding/json"
	"iter"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	idempotencyHeader = "Idempotency-Key"
	// refusalMemory is how long a node that had no room is tried after the others.
	refusalMemory = 5 * time.Second
)

// create makes a sandbox here, or on the first other node that has room.
func (f *Fleet) create(w http.ResponseWriter, r *http.Request) error {
	key, body, err := f.admit(w, r)
	if err != nil {
		return err
	}
	candidates, err := f.candidates(r, key, body)
	if err != nil {
		return err
	}
	return f.offer(w, r, body, candidates, "start a sandbox")
}

// offer gives a request to one node after another. Only a 503 sends it on: any other
// refusal, such as a key's quota, is the answer. what is for the error if all are full.
func (f *Fleet) offer(w http.ResponseWriter, r *http.Request, body []byte, candidates iter.Seq[*member], what string) error {
	var first *reply
	tried := 0
	for m := range candidates {
		a := m.call(r, body, "")
		if a.status != http.StatusServiceUnavailable {
			a.send(w, r)
			return nil
		}
		m.noteRefusal()
		if tried++; first == nil {
			first = a
		}
	}
	var failure web.Error
	if tried == 1 || json.Unmarshal(first.body.Bytes(), &failure) != nil {
		first.send(w, r)
		return nil
	}
	return web.Errorf(http.StatusServiceUnavailable, "none of %d nodes can %s now; %s says: %s", tried, what, first.from.name, failure.Message)
}

// candidates yields the nodes to offer a create to, in order. There is at least one.
func (f *Fleet) candidates(r *http.Request, key string, body []byte) (iter.Seq[*member], error) {
	var request struct{ VolumeMounts []struct{ Name string } }
	if json.Unmarshal(body, &request) == nil && len(request.VolumeMounts) > 0 {
		holder, err := f.holderOf(r, request.VolumeMounts[0].Name)
		return slices.Values([]*member{holder}), err
	}
	if repeat := r.Header.Get(idempotencyHeader); repeat != "" {
		// An earlier try may have gone to any node. One that does not answer is passed over, or its loss would stop every such create.
		if maker, _ := f.claimant(r, askMade); maker != nil {
			return slices.Values([]*member{maker}), nil
		}
		// Tries that come at the same time meet on one node, whichever nodes they came to.
		return slices.Values(slices.DeleteFunc(f.ranked(key+repeat), isUnwilling)), nil
	}
	return f.hereFirst, nil
}

func (f *Fleet) hereFirst(yield func(*member) bool) {
	if yield(f.self) {
		slices.Values(f.byRoom())(yield)
	}
}

// requestBuild starts a template's build on a node that is not draining.
func (f *Fleet) requestBuild(w http.ResponseWriter, r *http.Request) error {
	_, body, err := f.admit(w, r)
	if err != nil {
		return err
	}
	return f.offer(w, r, body, f.hereFirst, "start a build")
}

func isUnwilling(m *member) bool {
	willing, _ := m.willing()
	return !willing
}

// byRoom returns the other nodes that take sandboxes, shuffled, with those that have just refused one last.
func (f *Fleet) byRoom() []*member {
	var likely, unlikely []*member
	others := f.others()
	for _, i := range rand.Perm(len(others)) { //nolint:gosec // It only spreads the load.
		if willing, refused := others[i].willing(); willing && time.Since(refused) > refusalMemory {
			likely = append(likely, others[i])
		} else if willing {
			unlikely = append(unlikely, others[i])
		}
	}
	return append(likely, unlikely...)
}

// serveHere has this node serve a request. It notes a create for as long as it lasts, since a
// client may repeat one that is still pulling its image.
func (f *Fleet) serveHere(w http.ResponseWriter, r *http.Request) {
	if _, forSandbox := f.local.SandboxOf(r); !forSandbox && r.Method == http.MethodPost &&
		(r.URL.Path == "/v3/templates" || r.URL.Path == "/volumes") && f.local.Draining() {
		web.Fail(w, r, web.Errorf(http.StatusServiceUnavailable, "the node %s is draining, and takes no new build or volume", f.self.name))
		return
	}
	if r.Header.Get(idempotencyHeader) != "" {
		f.countCreating(r, 1)
		defer f.countCreating(r, -1)
	}
	f.local.ServeHTTP(w, r)
}

func (f *Fleet) isCreating(r *http.Request) bool { return f.countCreating(r, 0) > 0 }

func (f *Fleet) countCreating(r *http.Request, change int) int {
	name := r.Header.Get(keys.Header) + "\n" + r.Header.Get(idempotencyHeader)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.creating[name] += change; f.creating[name] == 0 {
		delete(f.creating, name)
	}
	return f.creating[name]
}
