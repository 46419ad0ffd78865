package record

import (
	"errors"

	"github.com/cordon/cordon/internal/process/keeper"
)

// Stored is what a bucket says of its sandbox. The request's spec has the latest settings.
type Stored struct {
	Request  Request
	Launched Launched
	Status   Status
	// WasLaunched says that the launch succeeded.
	WasLaunched bool
}

// Load reads a bucket that this release or an earlier one has written.
func Load(bucket *keeper.Bucket) (Stored, error) {
	if err := Migrate(bucket); err != nil {
		return Stored{}, err
	}
	asked, _, requestErr := Requests.Load(bucket)
	made, _, launchedErr := Launches.Load(bucket)
	now, _, statusErr := Statuses.Load(bucket)
	updated, _, updatedErr := Updates.Load(bucket)
	wasLaunched := launchedErr == nil
	if err := errors.Join(requestErr, unlessNotFound(launchedErr), unlessNotFound(statusErr), unlessNotFound(updatedErr)); err != nil {
		return Stored{}, err
	} else if wasLaunched && len(made.Account.Groups) == 0 {
		return Stored{}, errors.New("its state names no user")
	}

	asked.Spec.Network.Request, asked.Spec.Network.Mode = asked.Network, &asked.Network.Mode
	if updatedErr == nil {
		asked.Spec.SetSettings(updated)
	}
	return Stored{asked, made, now, wasLaunched}, nil
}

func unlessNotFound(err error) error {
	if errors.Is(err, keeper.ErrNotFound) {
		return nil
	}
	return err
}
