package record

import (
	"encoding/json"
	"errors"
	"net/netip"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/keeper"
)

// Migrate brings a sandbox's bucket from version 1 to version 2. Version 1 had an entry
// for each field of status, and one, "parts", for both the launch and the instance.
//
// The new version is written last, so a migration that is cut short is done again.
func Migrate(bucket *keeper.Bucket) error {
	var head struct{ Version int }
	if _, err := bucket.Get(Requests.Name, &head); err != nil || head.Version != 1 {
		return err
	}
	asked, _, err := Requests.Load(bucket)
	errs := []error{err}
	old := map[string]bool{}
	read := func(name string, value any) bool {
		_, err := bucket.Get(name, value)
		if old[name] = true; !errors.Is(err, keeper.ErrNotFound) {
			errs = append(errs, err)
		}
		return err == nil
	}

	var instance json.RawMessage
	var parts struct {
		Root     rootplan.Plan `json:"root"`
		Cookie   uint64        `json:"cookie"`
		StandIns netip.Prefix  `json:"stand_ins"`
		Notices  []string      `json:"notices"`
		Image    string        `json:"image"`
	}
	if read("parts", &parts) && read("parts", &instance) {
		errs = append(errs, bucket.Put(backend.RecordName, instance), Launches.Save(bucket, Launched{
			Account: parts.Root.Account, Env: parts.Root.Env, NetnsCookie: parts.Cookie, StandIns: parts.StandIns, Image: parts.Image,
		}))
		// There was no guard then.
		asked.Spec.Unguarded = asked.Spec.Unguarded || asked.Spec.IsGuarded() && !asked.Spec.Workspace.CopyOnWrite
	}
	now := Status{Notices: parts.Notices, Paused: read("paused", nil), Forgotten: read("forgotten", nil)}
	read("notices", &now.Notices)
	read("idle", &now.IdleSince)
	read("ending", &now.Ending)
	read("counters", &now.Counters)
	read("ended", &now.Ended)
	if err := errors.Join(append(errs, Statuses.Save(bucket, now))...); err != nil {
		return err
	}
	if err := Requests.Save(bucket, asked); err != nil {
		return err
	}
	for name := range old {
		bucket.Delete(name)
	}
	return nil
}
