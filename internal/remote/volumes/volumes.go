// Package volumes serves E2B's volumes. Each is one of the supervisor's, with its owner, its name and its
// id in labels. It needs no privilege.
package volumes

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template"
	"github.com/cordon/cordon/internal/remote/template/base"
	"github.com/cordon/cordon/internal/remote/web"
	"golang.org/x/sync/singleflight"
)

// A volume's labels, beside its owner's. They are a stored format, whose version is in the first one's name.
const (
	idLabel   = "cordon-api/volume.v1"
	nameLabel = "cordon-api/name"
	// seedLabel gives the token.
	seedLabel = "cordon-api/seed"
)

// maxMounts is the supervisor's limit for one sandbox.
const maxMounts = 16

var nameForm = regexp.MustCompile(`^[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}$`)

// Service is the volumes of one node. Its exported fields are set before its first use.
type Service struct {
	Node *node.Node
	// Catalog has the template base, in whose image a volume's files are reached.
	Catalog *template.Catalog

	// creating is held while a key's volumes are counted, and one is made.
	creating sync.Mutex
	// launching has the helpers that are being launched.
	launching singleflight.Group
}

// Register adds the calls to a mux.
func (s *Service) Register(mux *http.ServeMux) {
	for pattern, handler := range map[string]keys.Handler{
		"POST /volumes":        s.create,
		"GET /volumes":         s.list,
		"GET /volumes/{id}":    s.info,
		"DELETE /volumes/{id}": s.destroy,
	} {
		mux.Handle(pattern, s.Node.Keys.Require(handler))
	}
	s.registerContent(mux)
}

type volume struct{ *cordonv1.Volume }

func (v volume) id() string   { return v.GetLabels()[idLabel] }
func (v volume) name() string { return v.GetLabels()[nameLabel] }

// token opens the volume's files. It ends when its key is rotated.
func (v volume) token(key *keys.Key) string {
	mac := hmac.New(sha256.New, []byte(v.GetLabels()[seedLabel]))
	mac.Write([]byte(key.Hash))
	return hex.EncodeToString(mac.Sum(nil))
}

// mount repeats the size and the labels, since a launch makes a volume that has just been destroyed.
func (v volume) mount(target string) *cordonv1.VolumeMount {
	return &cordonv1.VolumeMount{Name: v.GetName(), Target: target, SizeBytes: v.GetSizeBytes(), Labels: v.GetLabels()}
}

type description struct {
	ID    string `json:"volumeID"`
	Name  string `json:"name"`
	Token string `json:"token,omitzero"`
}

func notFound(id string) error {
	return web.Errorf(http.StatusNotFound, "there is no volume %.200q", id)
}

// find returns the volumes that have all of the labels.
func (s *Service) find(ctx context.Context, labels map[string]string) (found []volume, _ error) {
	all, err := s.Node.Client.Volumes(ctx, &cordonv1.ListVolumesRequest{Labels: labels})
	for _, v := range all {
		if (volume{v}).id() != "" {
			found = append(found, volume{v})
		}
	}
	return found, err
}

func (s *Service) owned(ctx context.Context, key *keys.Key) ([]volume, error) {
	return s.find(ctx, map[string]string{node.OwnerLabel: key.ID})
}

// get returns the key's volume that a request names.
func (s *Service) get(r *http.Request, key *keys.Key) (volume, error) {
	owned, err := s.owned(r.Context(), key)
	for _, v := range owned {
		if v.id() == r.PathValue("id") {
			return v, nil
		}
	}
	if err == nil {
		err = notFound(r.PathValue("id"))
	}
	return volume{}, err
}

// Mounts returns the supervisor's mounts for those that a key names.
func (s *Service) Mounts(ctx context.Context, key *keys.Key, wanted []node.VolumeMount) (mounts []*cordonv1.VolumeMount, _ error) {
	if len(wanted) > maxMounts {
		return nil, web.Invalid("a sandbox can have %d volumeMounts", maxMounts)
	}
	owned, err := s.owned(ctx, key)
	if err != nil {
		return nil, err
	}
	for _, m := range wanted {
		at := slices.IndexFunc(owned, func(v volume) bool { return v.name() == m.Name })
		if at < 0 {
			return nil, notFound(m.Name)
		}
		if !path.IsAbs(m.Path) {
			return nil, web.Invalid("volumeMounts: the path %.200q is not absolute", m.Path)
		}
		mounts = append(mounts, owned[at].mount(m.Path))
	}
	return mounts, nil
}

func (s *Service) create(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	var body struct {
		Name string `json:"name"`
	}
	if err := web.Decode(w, r, &body); err != nil {
		return err
	}
	if !nameForm.MatchString(body.Name) {
		return web.Invalid("%.200q is not a volume's name: use at most 128 letters, digits, '.', '_' or '-'", body.Name)
	}
	ctx := context.WithoutCancel(r.Context())
	v, err := s.add(ctx, key, body.Name)
	if err != nil {
		return err
	}
	// git refuses a directory that is another's. Anybody may write, since the sandboxes' user has another id in some images.
	box, err := s.open(ctx, key, v)
	if err == nil {
		_, err = box.Chown(ctx, mountPoint, fmt.Sprintf("%[1]d:%[1]d", base.UID))
	}
	if err == nil {
		_, err = box.Chmod(ctx, mountPoint, 0o777)
	}
	if err != nil {
		return errors.Join(err, s.remove(ctx, v))
	}
	return web.Reply(w, http.StatusCreated, description{v.id(), v.name(), v.token(key)})
}

func (s *Service) add(ctx context.Context, key *keys.Key, name string) (volume, error) {
	s.creating.Lock()
	defer s.creating.Unlock()
	owned, err := s.owned(ctx, key)
	switch {
	case err != nil:
		return volume{}, err
	case slices.ContainsFunc(owned, func(v volume) bool { return v.name() == name }):
		return volume{}, web.Errorf(http.StatusConflict, "there is a volume named %s already", name)
	case len(owned) >= key.Volumes:
		return volume{}, web.Errorf(http.StatusTooManyRequests, "this key may have %d volumes (volumes)", key.Volumes)
	}
	id := keys.RandomHex(node.IDLength/2) + s.Node.Tag
	made, err := s.Node.Client.CreateVolume(ctx, &cordonv1.CreateVolumeRequest{
		Name: "volume-" + id, SizeBytes: uint64(key.VolumeSize),
		Labels: map[string]string{node.OwnerLabel: key.ID, node.KeyLabel: key.Name, idLabel: id, nameLabel: name, seedLabel: keys.RandomHex(32)},
	})
	return volume{made}, err
}

func (s *Service) list(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	if err := web.OnlyParameters(r); err != nil {
		return err
	}
	owned, err := s.owned(r.Context(), key)
	if err != nil {
		return err
	}
	all := []description{}
	for _, v := range owned {
		all = append(all, description{ID: v.id(), Name: v.name()})
	}
	slices.SortFunc(all, func(a, b description) int { return strings.Compare(a.Name, b.Name) })
	return web.Reply(w, http.StatusOK, all)
}

func (s *Service) info(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	v, err := s.get(r, key)
	if err != nil {
		return err
	}
	return web.Reply(w, http.StatusOK, description{v.id(), v.name(), v.token(key)})
}

func (s *Service) destroy(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	v, err := s.get(r, key)
	if err != nil {
		return err
	}
	for _, user := range v.GetSandboxes() {
		if user != v.helperName() {
			return web.Errorf(http.StatusConflict, "the volume %s is mounted in the sandbox %s; kill that first", v.name(), user+s.Node.Tag)
		}
	}
	if err := s.remove(context.WithoutCancel(r.Context()), v); err != nil {
		return err
	}
	return web.Reply(w, http.StatusNoContent, nil)
}

func (s *Service) remove(ctx context.Context, v volume) error {
	if _, err := s.Node.Client.Sandbox(v.helperName()).Teardown(ctx); err != nil && !errors.Is(err, client.ErrSandboxNotFound) {
		return fmt.Errorf("closing the volume: %w", err)
	}
	return s.Node.Client.RemoveVolume(ctx, v.GetName())
}
